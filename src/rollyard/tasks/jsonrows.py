"""Rows from JSON and JSON Lines, read one at a time however the file is broken into lines."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from rollyard.common.jsontext import too_deep
from rollyard.common.limits import MAX_ROW_BYTES, MAX_ROW_DEPTH, over_limit
from rollyard.tasks.rows import Row, SourceError
from rollyard.tasks.text import text_pieces

# Files joined with `cat` carry their byte-order marks along.
_CONTENT = re.compile(r"[^\s\ufeff]")
_LONGEST_TOKEN = len("-Infinity")
# An escape such as \u0041 spells one byte in six characters.
_LONGEST_ROW_CHARS = 6 * MAX_ROW_BYTES


def json_lines_rows(file: IO[bytes]) -> Iterator[Row]:
    """Objects one after another, or one list of them."""
    return _rows(_Scanner(file), lone_object=True)


def json_rows(file: IO[bytes]) -> Iterator[Row]:
    """The same, but a lone object is refused: it may be one task or a wrapper round them all."""
    return _rows(_Scanner(file), lone_object=False)


def _rows(scanner: "_Scanner", lone_object: bool) -> Iterator[Row]:
    if scanner.take("["):
        yield from _list_items(scanner)
        return
    count = 0
    while scanner.peek():
        yield scanner.row(f"line {scanner.line}")
        count += 1
    if count == 1 and not lone_object:
        raise SourceError("holds one object, not a list of tasks; write [{...}, {...}], or one task a line in .jsonl")


def _list_items(scanner: "_Scanner") -> Iterator[Row]:
    opening_line = scanner.line
    number = 0
    while not scanner.take("]"):
        number += 1
        # In a list that is all on one line, the line says nothing.
        place = f"item {number}" if scanner.line == opening_line else f"item {number} (line {scanner.line})"
        yield scanner.row(place)
        if not scanner.take(",") and scanner.peek() != "]":
            raise SourceError(f"expected ',' or ']' after {place}; is the file cut off?")
    if scanner.peek():
        raise SourceError(f"line {scanner.line}: more text follows the list; a task must be an object, not a list")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        repeated = next(key for key in counts if counts[key] > 1)
        raise ValueError(f"the key {repeated!r} appears twice")
    return fields


class _Scanner:
    def __init__(self, file: IO[bytes]) -> None:
        self._pieces = text_pieces(file, whole_lines=False)
        self._decoder = json.JSONDecoder(object_pairs_hook=_object)
        self._text = ""
        self._at = 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while not (found := _CONTENT.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found.group()

    def take(self, character: str) -> bool:
        if self.peek() != character:
            return False
        self._at += 1
        return True

    def row(self, place: str) -> Row:
        """The value that starts at the character that was last peeked at."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or len(self._text) - error.pos <= _LONGEST_TOKEN
                if cut_off and len(self._text) - self._at > _LONGEST_ROW_CHARS:
                    raise SourceError(f"{place}: {over_limit('the row', MAX_ROW_BYTES)}") from None
                if cut_off and self._read_more():
                    continue
                raise SourceError(f"{place}: {self._explain(error)}") from None
            except RecursionError:
                raise SourceError(f"{place}: {too_deep(MAX_ROW_DEPTH)}") from None
            except ValueError as error:
                raise SourceError(f"{place}: {error}") from None
            self._advance(end)
            return place, value

    def _explain(self, error: json.JSONDecodeError) -> str:
        line = self.line + self._text.count("\n", self._at, error.pos)
        later_line = f" on line {line}" if line != self.line else ""
        what = error.msg.removesuffix(" at").removesuffix(" starting")
        near = self._text[max(self._at, error.pos - 20) : error.pos + 20]
        return f"not valid JSON{later_line}: {what}, near {near!r}"

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """At least doubles the unread text, so that a long row is parsed only a few times over."""
        parts = [self._text[self._at :]]
        wanted = len(parts[0])
        for piece in self._pieces:
            parts.append(piece)
            wanted -= len(piece)
            if wanted <= 0:
                break
        if len(parts) == 1:
            return False
        self._text = "".join(parts)
        self._at = 0
        return True
