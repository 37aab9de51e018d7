"""A prompt's token ids, with no Python object for each."""

from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

import orjson

if TYPE_CHECKING:
    _Array = array[int]
else:
    _Array = array  # It takes a subscript only from Python 3.12 on.


class TokenIds(_Array):
    """Not to be changed, since it keeps its JSON. `jsontext` and `deltas` take it for a list."""

    @classmethod
    def of(cls, ids: Iterable[int] | bytes) -> Self:
        """Raises TypeError or OverflowError for what is not a whole number of 32 bits."""
        return cls("I", ids)

    @classmethod
    def joined(cls, parts: Sequence["TokenIds"]) -> Self:
        """A part's JSON is written once, however many prompts it is joined into."""
        whole = cls.of(b"".join(parts))
        whole.json_items = b",".join([part.json_items for part in parts if part])
        return whole

    @cached_property
    def json_items(self) -> bytes:
        """Its JSON, without the brackets."""
        return orjson.dumps(self.tolist())[1:-1]
