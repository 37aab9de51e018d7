"""What a request asks for that the engine is not told of."""

import re
from collections.abc import Collection
from typing import Any

from rollyard.dialects.wire import expect, refusal
from rollyard.schemas.base import JsonObject

_POSITION = re.compile(r"\[\d+\]")
# In the type or the fields of an item or block, these show that it holds something for the model to read.
_CONTENT = re.compile("content|text|input|output|arguments|call_id|result|source|data|file|url|image|audio|video|tools")
_MOST_NAMES = 64
_NAME_CHARACTERS = 100


class Dropped:
    """A translation notes them here, for the step's `dropped_fields`."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    @property
    def names(self) -> list[str]:
        return sorted(self._names)

    def note(self, where: str) -> None:
        """Positions in lists are left out, or a long history would name the same field for every message."""
        if len(self._names) < _MOST_NAMES:
            self._names.add(_POSITION.sub("[]", where)[:_NAME_CHARACTERS])

    def all_but(self, source: Any, where: str, known: Collection[str]) -> JsonObject:
        """Notes each other field of an object that asks for something. Null, false and empty ones do not."""
        checked: JsonObject = expect(source, dict, where)
        for name, value in checked.items():
            if name not in known and _asks_for_something(value):
                self.note(f"{where}.{name}" if where else name)
        return checked

    def unless_content(self, piece: JsonObject, where: str, noun: str, advice: str) -> None:
        """Notes an item or block of an unknown type. One that the model was meant to read is refused."""
        kind = piece.get("type")
        names = [name for name, value in piece.items() if _asks_for_something(value) and "metadata" not in name]
        if not isinstance(kind, str) or any(_CONTENT.search(name) for name in (kind, *names)):
            raise refusal(f"the `{kind}` {noun} at `{where}`", advice)
        self.note(f"{where}.{kind}")


def _asks_for_something(value: Any) -> bool:
    return value is not False and value not in (None, [], {})
