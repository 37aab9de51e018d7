"""Steps as what they add to the attempt's earlier steps.

A model call's lists and long strings are cut into pieces: a message, a tool, a block of ids or of text. Each prefix
of pieces is named by a hash of its content. An entry names the longest prefix that is stored already and holds only
the pieces after it. The writer needs nothing but those names, so any replica can write the next step.

An entry is one zstd frame of: the length of a JSON header, the header `[steps, runs]`, and the new pieces' bytes.
A run is `[step, path, form, base prefix, piece layouts]`, and fills the null at `path` in that step.
`pieces.py` describes a layout.
"""

import struct
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from io import BytesIO
from itertools import accumulate, pairwise
from typing import Any

import zstandard

from rollyard.common import jsontext
from rollyard.common.pieces import HASH_BYTES as HASH_BYTES
from rollyard.common.pieces import read_piece, write_piece

_BLOCK_BYTES = 512
_NUMBER_FORMS = {int: "I", float: "d"}
_HEADER_LENGTH = struct.Struct("<I")
_COMPRESSOR = zstandard.ZstdCompressor(level=1)

JsonObject = dict[str, Any]
Path = tuple[str | int, ...]


def encode(steps: list[JsonObject], known: bytes) -> tuple[bytes, bytes]:
    """The entry for `steps`, given the hashes of earlier entries; and the hashes that it adds to them."""
    stored = {known[at : at + HASH_BYTES] for at in range(0, len(known), HASH_BYTES)}
    outlines = []
    runs = []
    new_pieces: list[bytes] = []
    new_hashes: list[bytes] = []
    for index, step in enumerate(steps):
        lifted: list[tuple[Path, Any]] = []
        outlines.append(_outline(step, (), lifted) if step["kind"] == "model_call" else step)
        for path, value in lifted:
            form, pieces = _cut(value)
            hashes = list(_prefix_hashes(b"", pieces))
            shared = len(hashes)
            while shared > 0 and hashes[shared - 1] not in stored:
                shared -= 1
            base = hashes[shared - 1] if shared else b""
            layouts = [write_piece(piece, stored, new_pieces, new_hashes) for piece in pieces[shared:]]
            runs.append((index, path, form, base.hex(), layouts))
            new_hashes += hashes[shared:]
            stored.update(hashes[shared:])
    header = jsontext.dumps([outlines, runs])
    entry = b"".join([_HEADER_LENGTH.pack(len(header)), header, *new_pieces])
    return _COMPRESSOR.compress(entry), b"".join(new_hashes)


def decode(entries: Iterable[bytes]) -> list[list[JsonObject]]:
    """The steps of each of an attempt's entries, given all of them in order."""
    prefixes: dict[bytes, tuple[list[bytes], int]] = {b"": ([], 0)}
    parts: dict[str, bytes] = {}
    steps = []
    for compressed in entries:
        entry = zstandard.decompress(compressed)
        at = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(entry)[0]
        outlines, runs = jsontext.loads_stored(entry[_HEADER_LENGTH.size : at])
        new_pieces = BytesIO(entry[at:])
        for index, path, form, base_hex, layouts in runs:
            base = bytes.fromhex(base_hex)
            earlier, shared = prefixes[base]
            pieces = earlier[:shared] + [read_piece(layout, new_pieces, parts) for layout in layouts]
            for count, name in enumerate(_prefix_hashes(base, pieces[shared:]), shared + 1):
                prefixes[name] = (pieces, count)
            holder = outlines[index]
            for part in path[:-1]:
                holder = holder[part]
            holder[path[-1]] = _join(form, pieces)
        steps.append(outlines)
    return steps


def _outline(holder: JsonObject, path: Path, lifted: list[tuple[Path, Any]]) -> JsonObject:
    """A copy of `holder` with null in place of each value that may repeat; those go to `lifted`."""
    outline = dict(holder)
    for name, value in holder.items():
        kind = type(value)
        if kind is dict and not path:
            outline[name] = _outline(value, (name,), lifted)
        elif name == "choices" and kind is list and all(type(choice) is dict for choice in value):
            # Some engines put the prompt's ids on each choice.
            outline[name] = [_outline(choice, (*path, name, n), lifted) for n, choice in enumerate(value)]
        elif (kind is list and value) or (kind is str and len(value) > _BLOCK_BYTES):
            outline[name] = None
            lifted.append(((*path, name), value))
    return outline


def _cut(value: str | list[Any]) -> tuple[str, list[bytes]]:
    if isinstance(value, str):
        return "text", _blocks(value.encode())
    form = _NUMBER_FORMS.get(type(value[0]))
    kinds = set(map(type, value))
    if kinds == {str}:
        # Joined, the texts of a reply's tokens repeat the reply, and so compress to almost nothing.
        return "strings", _blocks(jsontext.dumps(["".join(value), list(map(len, value))]))
    if form and len(kinds) == 1:
        try:
            return form, _blocks(struct.pack(f"<{len(value)}{form}", *value))
        except struct.error:
            pass  # Integers outside 32 bits are kept as JSON.
    return "items", [jsontext.dumps(item) for item in value]


def _join(form: str, pieces: list[bytes]) -> Any:
    if form == "items":
        return jsontext.loads_stored(b"[" + b",".join(pieces) + b"]")
    data = b"".join(pieces)
    if form == "text":
        return data.decode()
    if form == "strings":
        text, lengths = jsontext.loads(data)
        return [text[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]
    return list(struct.unpack(f"<{len(data) // struct.calcsize(form)}{form}", data))


def _blocks(data: bytes) -> list[bytes]:
    return [data[at : at + _BLOCK_BYTES] for at in range(0, len(data), _BLOCK_BYTES)]


def _prefix_hashes(name: bytes, pieces: list[bytes]) -> Iterator[bytes]:
    for piece in pieces:
        name = blake2b(name.ljust(HASH_BYTES) + piece, digest_size=HASH_BYTES).digest()
        yield name
