"""Steps as what they add to the attempt's earlier steps.

A model call's lists and long strings are cut into pieces: a message, a tool, a block of ids or of text. Each prefix
of pieces is named by a hash of its content. An entry names the longest prefix that is stored already and holds only
the pieces after it. The writer needs nothing but those names, so any replica can write the next step.

An entry is one zstd frame of: the length of a JSON header, the header `[steps, runs]`, and the new pieces' bytes.
A run is `[step, path, form, base prefix, piece layouts]`, and fills the null at `path` in that step.
`pieces.py` describes a layout.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from io import BytesIO
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import zstandard

from rollyard.common import jsontext
from rollyard.common.pieces import HASH_BYTES as HASH_BYTES
from rollyard.common.pieces import read_piece, write_piece

TOKEN_IDS = "I"
"""The form of a list of 32-bit integers."""
_BLOCK_BYTES = 512
_ID_BYTES = 4
_BLOCK_IDS = _BLOCK_BYTES // _ID_BYTES
_NUMBER_FORMS = {int: TOKEN_IDS, float: "d"}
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


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """One list or long string of one step. Runs that begin alike share their pieces, so none is held twice."""

    step: int
    """Counted over the whole attempt."""
    path: Path
    form: str
    pieces: list[bytes]
    base: "Run | None"
    shared: int
    """How many of its pieces are the first of `base`."""

    def value(self) -> Any:
        return _join(self.form, self.pieces)

    def items(self, start: int) -> list[Any]:
        """The items from `start` on, of a run of the form `items`."""
        items: list[Any] = _join(self.form, self.pieces[start:])
        return items


class PackedStep(NamedTuple):
    outline: bytes
    """The step as JSON, with null in place of each run."""
    runs: dict[Path, Run]

    def expand(self) -> JsonObject:
        return self.filled({path: run.value() for path, run in self.runs.items()})

    def field(self, name: str, *, leaving_null: Run | None = None) -> Any:
        if run := self.runs.get((name,)):
            return run.value()
        inside = {path: run.value() for path, run in self.runs.items() if path[0] == name and run is not leaving_null}
        return self.filled(inside)[name]

    def as_json(self) -> bytes:
        return jsontext.dumps(self.expand()) if self.runs else self.outline

    def filled(self, values: dict[Path, Any]) -> JsonObject:
        """The outline, with each value at its path."""
        step: JsonObject = jsontext.loads(self.outline)
        for path, value in values.items():
            holder: Any = step
            for part in path[:-1]:
                holder = holder[part]
            holder[path[-1]] = value
        return step


@dataclass(frozen=True, eq=False, repr=False)
class CompactSteps:
    """An attempt's steps, as they are stored, archived and sent to clients."""

    entries: list[bytes]
    untrainable: dict[int, str]
    """By index in `entries`: why calls that were stored as trainable turned out not to be."""

    def outlines(self) -> Iterator[tuple[JsonObject, set[str]]]:
        """Each step with null in place of its runs, and the names of the fields that have one."""
        for outlines, runs, _ in self._opened():
            incomplete: list[set[str]] = [set() for _ in outlines]
            for index, path, *_ in runs:
                incomplete[index].add(path[0])
            yield from zip(outlines, incomplete, strict=True)

    def unpack(self) -> Iterator[PackedStep]:
        """Takes time and memory for each distinct piece, and expands no step."""
        prefixes: dict[bytes, tuple[Run | None, int]] = {b"": (None, 0)}
        parts: dict[str, bytes] = {}
        steps_before = 0
        for outlines, runs, new_pieces in self._opened():
            steps = [PackedStep(jsontext.dumps(outline), {}) for outline in outlines]
            for index, path, form, base_hex, layouts in runs:
                base_name = bytes.fromhex(base_hex)
                base, shared = prefixes[base_name]
                added = [read_piece(layout, new_pieces, parts) for layout in layouts]
                pieces = base.pieces[:shared] + added if base else added
                run = Run(steps_before + index, tuple(path), form, pieces, base, shared)
                for count, name in enumerate(_prefix_hashes(base_name, added), shared + 1):
                    prefixes[name] = (run, count)
                steps[index].runs[run.path] = run
            steps_before += len(steps)
            yield from steps

    def _opened(self) -> Iterator[tuple[list[JsonObject], list[Any], BytesIO]]:
        """Each entry's outlines, runs and new pieces."""
        for index, compressed in enumerate(self.entries):
            entry = BytesIO(zstandard.decompress(compressed))
            [header_length] = _HEADER_LENGTH.unpack(entry.read(_HEADER_LENGTH.size))
            outlines, runs = jsontext.loads_stored(entry.read(header_length))
            if reason := self.untrainable.get(index):
                for outline in outlines:
                    outline |= {"trainable": False, "untrainable_reason": outline["untrainable_reason"] or reason}
            yield outlines, runs, entry


class TokenIds:
    """The pieces of a run of the form `TOKEN_IDS`, of which only those that are asked for are read."""

    def __init__(self, blocks: list[bytes]) -> None:
        self._blocks = blocks

    def __len__(self) -> int:
        return (len(self._blocks) - 1) * _BLOCK_IDS + len(self._blocks[-1]) // _ID_BYTES

    def __getitem__(self, part: slice) -> list[int]:
        start, stop, _ = part.indices(len(self))
        first_block, skipped = divmod(start, _BLOCK_IDS)
        ids: list[int] = _join(TOKEN_IDS, self._blocks[first_block : math.ceil(stop / _BLOCK_IDS)])
        return ids[skipped : skipped + stop - start]

    def same_start(self, earlier: "TokenIds") -> int | None:
        """How many ids `earlier` has before its last block, if this begins with them. None if it does not."""
        count = len(earlier._blocks) - 1
        return count * _BLOCK_IDS if self._blocks[:count] == earlier._blocks[:count] else None


def _outline(holder: JsonObject, path: Path, lifted: list[tuple[Path, Any]]) -> JsonObject:
    """A copy of `holder` with null in place of each value that may repeat; those go to `lifted`."""
    outline = dict(holder)
    for name, value in holder.items():
        if name == "routed_experts":
            # Large and never repeated. As pieces, its hashes would be sent to the gateway with every later call.
            continue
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
