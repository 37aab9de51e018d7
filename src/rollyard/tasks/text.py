"""Bytes to text."""

import io
import json
from collections.abc import Iterator
from typing import IO

from rollyard.common.limits import MAX_ROW_BYTES, over_limit
from rollyard.tasks.rows import SourceError

_PIECE_CHARS = 1 << 20
# CSV spells a quote in two characters.
_LONGEST_LINE_CHARS = 2 * MAX_ROW_BYTES


def text_pieces(file: IO[bytes], *, whole_lines: bool = True) -> Iterator[str]:
    """The lines of UTF-8, UTF-16 or UTF-32 text, with their endings. Without `whole_lines`, long ones come in parts."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    number = 1
    with io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="" if whole_lines else None) as text:
        try:
            while piece := text.readline(_LONGEST_LINE_CHARS if whole_lines else _PIECE_CHARS):
                if len(piece) == _LONGEST_LINE_CHARS:
                    raise SourceError(f"line {number}: {over_limit('the row', MAX_ROW_BYTES)}")
                # Bad bytes were let through as surrogates so that they fail here, where their line is known.
                piece.encode()
                yield piece
                if piece.endswith(("\n", "\r")):
                    number += 1
        except UnicodeError:
            raise SourceError(f"line {number}: this is not {encoding.upper()} text; save the file as UTF-8") from None
