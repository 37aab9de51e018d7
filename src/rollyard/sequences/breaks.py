"""The causes of breaks, in words."""

from collections.abc import Mapping
from typing import NamedTuple


class Explanation(NamedTuple):
    what: str
    cure: str


_EXPLANATIONS = {
    "history_edited": Explanation(
        "the agent changed or removed an earlier message",
        "To avoid it, have the agent only append to its history.",
    ),
    "reasoning_dropped": Explanation(
        "the chat template dropped the reasoning of an earlier reply",
        "To avoid it, register the model with --tokenizer.",
    ),
    "retokenized": Explanation(
        "earlier text became other tokens than those that were sampled",
        "To avoid it, register the model with --tokenizer.",
    ),
    "tools_changed": Explanation(
        "the agent offered other tools than before, or changed the chat template's options",
        "To avoid it, send the same tools, in the same order, with every call.",
    ),
    "new_conversation": Explanation(
        "the agent began another conversation",
        "A sub-agent or a summary needs its own sequence, so there is nothing to cure.",
    ),
    "resampled": Explanation(
        "the same prompt was sampled again",
        "To avoid it, ask once for one choice, and take more samples with samplesPerTask.",
    ),
    "unknown": Explanation(
        "no cause was recorded",
        "The call ran beside another, follows one that is not trainable, or was stored without a cause.",
    ),
}


def explain(cause: str) -> Explanation:
    """A newer server may name a cause that is not known here."""
    return _EXPLANATIONS.get(cause, Explanation(cause, ""))


def describe_counts(counts: Mapping[str, int]) -> list[str]:
    """A line for each cause, the most common first."""
    lines = []
    for cause, count in sorted(counts.items(), key=lambda item: item[1], reverse=True):
        what, cure = explain(cause)
        lines.append(f"{count:,} x {cause}: {what}. {cure}")
    return lines
