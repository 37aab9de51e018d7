"""Counting by cause, in bounded memory, however many causes there are. Pure."""

from collections import Counter
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

Kind = TypeVar("Kind", bound=str)
Example = TypeVar("Example")

OTHER_CAUSES = "other causes"
_SHOWN = 100
_KEPT = 250


class Counted(NamedTuple, Generic[Kind, Example]):
    kind: Kind
    cause: str
    times: int
    example: Example


@dataclass
class _Entry(Generic[Example]):
    example: Example
    times: int
    missed: int
    """At most how often the cause came before it had this entry."""

    @property
    def at_most(self) -> int:
        return self.times + self.missed


class ByCause(Generic[Kind, Example]):
    """Lossy counting: exact below `2 * _KEPT` causes. Past that the rarest half is folded into `OTHER_CAUSES`.

    A new cause is given the benefit of what may have been folded away, so one that is common stays whenever it comes.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[Kind, str], _Entry[Example]] = {}
        self._most_folded = 0
        self._totals: Counter[Kind] = Counter()
        self._folded_examples: dict[Kind, Example] = {}

    def add(self, kind: Kind, cause: str, example: Example) -> None:
        self._totals[kind] += 1
        self._entries.setdefault((kind, cause), _Entry(example, 0, self._most_folded)).times += 1
        if len(self._entries) >= 2 * _KEPT:
            self._fold_rarest()

    def commonest(self) -> list[Counted[Kind, Example]]:
        """The commonest first, and then the rest of each kind as `OTHER_CAUSES`."""
        ranked = [Counted(kind, cause, entry.times, entry.example) for (kind, cause), entry in self._entries.items()]
        ranked.sort(key=lambda counted: -counted.times)
        shown = ranked[:_SHOWN]
        others = self._totals.copy()
        for counted in shown:
            others[counted.kind] -= counted.times
        examples = self._folded_examples | {counted.kind: counted.example for counted in ranked[_SHOWN:]}
        return shown + [Counted(kind, OTHER_CAUSES, times, examples[kind]) for kind, times in others.items() if times]

    def _fold_rarest(self) -> None:
        ranked = sorted(self._entries.items(), key=lambda item: -item[1].at_most)
        self._entries = dict(ranked[:_KEPT])
        for (kind, _), entry in ranked[_KEPT:]:
            self._most_folded = max(self._most_folded, entry.at_most)
            self._folded_examples.setdefault(kind, entry.example)
