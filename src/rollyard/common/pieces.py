"""How an entry of `deltas` holds one new piece, so that an image is stored once whatever is changed around it.

A piece's layout is its length. That of a piece with an image is a list of parts: the length of a part that the entry
holds, or the name, in hex, of one that was stored before.
"""

import re
import string
from hashlib import blake2b
from io import BytesIO

HASH_BYTES = 12
_SHORTEST_IMAGE = 1024
# A long JSON string of base64, or the end of a data URL.
_IMAGE = re.compile(rb'(?<=[",])([A-Za-z0-9+/=]{%d,})' % _SHORTEST_IMAGE)
# Translating with this, and looking for a run of ones, rules out other text ten times as fast.
_IS_BASE64 = bytes(chr(byte) in f"{string.ascii_letters}{string.digits}+/=" for byte in range(256))
_BASE64_RUN = bytes([True]) * _SHORTEST_IMAGE

Layout = int | list[int | str]


class Names:
    """Of the prefixes and parts that an attempt has stored. A search of `known` is cheaper than making a set."""

    def __init__(self, known: bytes) -> None:
        self._known = known
        self._added: dict[bytes, None] = {}

    def __contains__(self, name: bytes) -> bool:
        return name in self._added or self._known.rfind(name) >= 0

    def add(self, names: list[bytes]) -> None:
        self._added.update(dict.fromkeys(names))

    def added(self) -> bytes:
        return b"".join(self._added)


def write_piece(piece: bytes, stored: Names, new_bytes: list[bytes]) -> Layout:
    """Adds to the two collections what they lack of the piece."""
    if len(piece) < _SHORTEST_IMAGE or _BASE64_RUN not in piece.translate(_IS_BASE64):
        new_bytes.append(piece)
        return len(piece)
    layout: list[int | str] = []
    for part in _IMAGE.split(piece):
        name = _name(part)
        if name in stored:
            layout.append(name.hex())
        else:
            layout.append(len(part))
            stored.add([name])
            new_bytes.append(part)
    return layout


def read_pieces(layouts: list[Layout], entry: BytesIO, earlier_parts: dict[str, bytes]) -> list[bytes]:
    """Adds the parts that it reads from `entry` to `earlier_parts`."""
    return [entry.read(each) if isinstance(each, int) else _read_parts(each, entry, earlier_parts) for each in layouts]


def _read_parts(layout: list[int | str], entry: BytesIO, earlier_parts: dict[str, bytes]) -> bytes:
    parts = []
    for name_or_length in layout:
        if isinstance(name_or_length, str):
            part = earlier_parts[name_or_length]
        else:
            part = entry.read(name_or_length)
            earlier_parts[_name(part).hex()] = part
        parts.append(part)
    return b"".join(parts)


def _name(part: bytes) -> bytes:
    # `person` keeps these apart from the names of prefixes, which are in the same set.
    return blake2b(part, digest_size=HASH_BYTES, person=b"part").digest()
