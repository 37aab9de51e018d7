"""What a request asks for that the engine is not told of."""

import re
from collections.abc import Collection
from typing import Any

from rollyard.dialects.wire import expect
from rollyard.schemas.base import JsonObject

_POSITION = re.compile(r"\[\d+\]")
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
            if name not in known and value is not False and value not in (None, [], {}):
                self.note(f"{where}.{name}" if where else name)
        return checked
