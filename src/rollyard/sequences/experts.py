"""A sequence's routed experts, joined from the parts that its calls hold."""

from collections.abc import Sequence

from rollyard.common.prefixes import shared_length
from rollyard.schemas.deferred import peek
from rollyard.schemas.experts import joined, until
from rollyard.schemas.records import ModelCall, RoutedExperts
from rollyard.sequences.images import digests_of


def join_experts(
    token_ids: Sequence[int], digests: list[str], own: list[ModelCall], others: list[ModelCall]
) -> RoutedExperts | None:
    """A row for each token but the last, which the model never read. None unless every one of them was recorded.

    A sequence that branches from another, or goes on from an untrainable call, finds some of its rows in `others`.
    """
    parts: list[RoutedExperts] = []
    covered = 0
    for experts in filter(None, (peek(call, "routed_experts") for call in own)):
        while covered < experts.start:
            borrowed = _borrow(others, list(token_ids[: experts.start]), digests, covered)
            if borrowed is None:
                return None
            parts.append(borrowed)
            covered = _end(borrowed)
        parts.append(experts)
        covered = max(covered, _end(experts))
    if not parts:
        return None
    wanted = len(token_ids) - 1
    whole = until(joined(parts), wanted)
    return whole if _end(whole) == wanted else None


def _borrow(calls: list[ModelCall], token_ids: list[int], digests: list[str], position: int) -> RoutedExperts | None:
    """Rows that include `position`, from the earliest call that read the same tokens and images."""
    for call in calls:
        experts = None if call.auxiliary else peek(call, "routed_experts")
        if experts is None or not experts.start <= position < _end(experts):
            continue
        theirs = (peek(call, "prompt_token_ids") or []) + (peek(call, "completion_token_ids") or [])
        same_images = all(ours == other for ours, other in zip(digests, digests_of(call), strict=False))
        end = min(_end(experts), shared_length(theirs, token_ids))
        if same_images and end > position:
            return until(experts, end)
    return None


def _end(experts: RoutedExperts) -> int:
    return experts.start + experts.shape[0]
