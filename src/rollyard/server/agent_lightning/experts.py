"""Routed experts, as the trainer's router replay reads them. Pure."""

import base64
import struct
from collections.abc import Iterator

from rollyard.schemas.deferred import peek
from rollyard.schemas.records import ModelCall, RoutedExperts
from rollyard.sequences.experts import join_experts
from rollyard.sequences.images import digests_of

_NPY_START = b"\x93NUMPY\x01\x00"


def experts_of_triplets(calls: dict[int, ModelCall], triplets: list[int]) -> Iterator[str | None]:
    """For each triplet in turn. `calls` and `triplets` are by the step's position.

    The trainer merges a triplet into the next if that goes on from it, and then reads only the next one's experts.
    So only the last of such a run has them, for all of its tokens, as on Agent Lightning's own server.
    """
    run: list[ModelCall] = []
    for position, following in zip(triplets, [*triplets[1:], None], strict=False):
        call = calls[position]
        run.append(call)
        token_ids = peek(call, "prompt_token_ids") + peek(call, "completion_token_ids")
        digests = digests_of(call)
        if following is not None and _goes_on(calls[following], token_ids, digests):
            yield None
            continue
        earlier = [each for at, each in calls.items() if at < position]
        experts = join_experts(token_ids, digests, run, earlier)
        run = []
        # The trainer casts them to bytes, and so would replay the wrong experts of a model with more than 256.
        yield _as_npy(experts) if experts and experts.dtype == "uint8" else None


def _goes_on(call: ModelCall, token_ids: list[int], digests: list[str]) -> bool:
    return peek(call, "prompt_token_ids")[: len(token_ids)] == token_ids and digests_of(call)[: len(digests)] == digests


def _as_npy(experts: RoutedExperts) -> str:
    """In base64. Written by hand, since the server does not need numpy."""
    header = f"{{'descr': '|u1', 'fortran_order': False, 'shape': {experts.shape}}}\n".encode()
    file = _NPY_START + struct.pack("<H", len(header)) + header + base64.b64decode(experts.data)
    return base64.b64encode(file).decode()
