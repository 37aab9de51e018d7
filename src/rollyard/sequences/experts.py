"""A sequence's routed experts, joined from the parts that its calls hold."""

import base64
from collections.abc import Sequence
from typing import NamedTuple

from rollyard.schemas.deferred import peek
from rollyard.schemas.records import ModelCall, RoutedExperts
from rollyard.sequences.images import digests_of

_ITEM_BYTES = {"uint8": 1, "uint16": 2}


class _Part(NamedTuple):
    """The positions from `start` to `end` of one call's experts."""

    experts: RoutedExperts
    start: int
    end: int


def join_experts(
    token_ids: Sequence[int], digests: list[str], own: list[ModelCall], others: list[ModelCall]
) -> RoutedExperts | None:
    """A row for each token but the last, which the model never read. None unless every one of them was recorded.

    A sequence that branches from another, or goes on from an untrainable call, finds some of its rows in `others`.
    """
    wanted = len(token_ids) - 1
    parts: list[_Part] = []
    covered = 0
    for experts in filter(None, (peek(call, "routed_experts") for call in own)):
        while covered < experts.start:
            borrowed = _borrow(others, list(token_ids[: experts.start]), digests, covered)
            if borrowed is None:
                return None
            parts.append(borrowed)
            covered = borrowed.end
        end = min(_end(experts), wanted)
        if end > covered:
            parts.append(_Part(experts, covered, end))
            covered = end
    if covered < wanted or len({part.experts.shape[1:] for part in parts}) != 1:
        return None
    widest = max((part.experts for part in parts), key=lambda experts: _ITEM_BYTES[experts.dtype])
    data = b"".join(_rows(part, widest.dtype) for part in parts)
    return RoutedExperts(
        start=0, shape=(wanted, *widest.shape[1:]), dtype=widest.dtype, data=base64.b64encode(data).decode()
    )


def _borrow(calls: list[ModelCall], token_ids: list[int], digests: list[str], start: int) -> _Part | None:
    """Rows from `start` on, of the earliest call that read the same tokens and images."""
    for call in calls:
        experts = call.routed_experts
        if experts is None or not experts.start <= start < _end(experts):
            continue
        end = min(_end(experts), len(token_ids))
        theirs = (peek(call, "prompt_token_ids") or []) + (peek(call, "completion_token_ids") or [])
        same_images = all(ours == other for ours, other in zip(digests, digests_of(call), strict=False))
        if same_images and theirs[:end] == token_ids[:end]:
            return _Part(experts, start, end)
    return None


def _end(experts: RoutedExperts) -> int:
    return experts.start + experts.shape[0]


def _rows(part: _Part, dtype: str) -> bytes:
    experts = part.experts
    _, layers, per_token = experts.shape
    row_bytes = layers * per_token * _ITEM_BYTES[experts.dtype]
    first = (part.start - experts.start) * row_bytes
    last = (part.end - experts.start) * row_bytes
    data = base64.b64decode(experts.data)[first:last]
    if experts.dtype == dtype:
        return data
    # From uint8 to uint16: in little-endian, each number gains a zero byte after it.
    widened = bytearray(2 * len(data))
    widened[::2] = data
    return bytes(widened)
