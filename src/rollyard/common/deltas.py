"""Steps as what they add to the attempt's earlier steps.

A model call's lists and long strings are cut into pieces: a message, a tool, a block of ids or of text. Each prefix
of pieces is named by a hash of its content. An entry names the longest prefix that is stored already and holds only
the pieces after it. The writer needs nothing but those names, so any replica can write the next step.

An entry is one or two zstd frames. Each holds some fields of every step, as: the length of a JSON header, the header
`[steps, runs]`, and the new pieces' bytes. The first has all that a trainer reads, which is a small part of a call.
A run is `[step, path, form, base prefix, piece layouts]`, and fills the null at `path` in that step.
`pieces.py` describes a layout. Reading a frame takes the dictionary in `entry_dictionary.py`.
"""

import struct
import sys
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from io import BytesIO
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import zstandard

from rollyard.common import jsontext
from rollyard.common.entry_dictionary import DICTIONARY
from rollyard.common.ids import TokenIds
from rollyard.common.pieces import HASH_BYTES as HASH_BYTES
from rollyard.common.pieces import Layout, Names, read_pieces, write_piece
from rollyard.common.prefixes import Fingerprint

_BLOCK_BYTES = 512
# These forms are type codes of `struct` and `array`.
_NUMBER_FORMS = {int: "I", float: "d"}
_NUMBER_BYTES = {"I": 4, "d": 8}
# Fewer bytes than this are hashed again, and leave no bookmark to be kept.
_BOOKMARKED_BYTES = 2048
_HEADER_LENGTH = struct.Struct("<I")
# Short matches among token ids save 4% of the bytes, and cost a quarter of the time to write and to read.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, write_content_size=1, min_match=7)
_COMPRESSOR = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
# With the dictionary, compressing takes half as long again, and a longer frame gains nothing.
_SHORT_FRAME_BYTES = 16_384
_SHORT_FRAME_COMPRESSOR = zstandard.ZstdCompressor(compression_params=_PARAMETERS, dict_data=DICTIONARY)
_FORMAT_1_COMPRESSOR = zstandard.ZstdCompressor(level=1)
_MAY_REPEAT = {dict, list, str, TokenIds}
_SECOND_FRAME = {"request", "response", "sampling", "completion_token_texts", "dropped_fields"}

JsonObject = dict[str, Any]
Path = tuple[str | int, ...]


class _Bookmark(NamedTuple):
    """A prefix of an earlier run. A run that begins with the same bytes is cut and hashed only from there on."""

    form: str
    fingerprint: Fingerprint
    pieces: int
    name: bytes


Bookmarks = dict[Path, _Bookmark]


def encode(steps: list[JsonObject], known: bytes, bookmarks: Bookmarks | None = None) -> tuple[bytes, bytes]:
    """The entry for `steps`, given the hashes of earlier entries; and the hashes that it adds to them.

    It fills `bookmarks`, which make the attempt's next entry quicker to write. They never change what is written.
    """
    writer = _Writer(Names(known), {} if bookmarks is None else bookmarks)
    if all(step["kind"] == "model_call" for step in steps):
        large = [{name: value for name, value in step.items() if name in _SECOND_FRAME} for step in steps]
        # The nulls keep the fields' order.
        small = [step | dict.fromkeys(moved) for step, moved in zip(steps, large, strict=True)]
        entry = writer.frame(small) + writer.frame(large)
    else:
        entry = writer.frame(steps)
    return entry, writer.stored.added()


def encode_whole(steps: list[JsonObject]) -> bytes:
    """An entry that shares no pieces, which the first release can read too. Its bytes must never change."""
    header = jsontext.dumps([steps, []])
    return _FORMAT_1_COMPRESSOR.compress(_HEADER_LENGTH.pack(len(header)) + header)


class _Writer(NamedTuple):
    stored: Names
    bookmarks: Bookmarks

    def frame(self, steps: list[JsonObject]) -> bytes:
        outlines = []
        runs = []
        new_bytes: list[bytes] = []
        for index, step in enumerate(steps):
            lifted: list[tuple[Path, Any]] = []
            outlines.append(step if step.get("kind") in ("env_step", "event") else _outline(step, (), lifted))
            for path, value in lifted:
                runs.append((index, path, *self._run(path, value, new_bytes)))
        header = jsontext.dumps([outlines, runs])
        frame = b"".join([_HEADER_LENGTH.pack(len(header)), header, *new_bytes])
        compressor = _SHORT_FRAME_COMPRESSOR if len(frame) < _SHORT_FRAME_BYTES else _COMPRESSOR
        return compressor.compress(frame)

    def _run(self, path: Path, value: Any, new_bytes: list[bytes]) -> tuple[str, str, list[Layout]]:
        """Its form, its base prefix, and the layouts of the pieces that it adds to `new_bytes`."""
        form, data = _serialized(value)
        skipped, start = self._stored_start(path, form, data)
        if form == "items":
            pieces = [jsontext.dumps(item) for item in value[skipped:]]
        else:
            pieces = [data[at : at + _BLOCK_BYTES] for at in range(skipped * _BLOCK_BYTES, len(data), _BLOCK_BYTES)]
        # `names[n]` is that of the prefix which ends with n of these pieces.
        names = [start, *_prefix_hashes(start, pieces)]
        shared = 0
        if pieces and names[1] in self.stored:
            # Each prefix of a stored one is stored.
            shared = bisect_left(names, True, lo=2, key=lambda name: name not in self.stored) - 1
        layouts = [write_piece(piece, self.stored, new_bytes) for piece in pieces[shared:]]
        self.stored.add(names[shared + 1 :])

        if len(data) >= _BOOKMARKED_BYTES:
            if form == "items":
                count, fingerprint = len(value), Fingerprint.of_items(data)
            else:
                count = len(data) // _BLOCK_BYTES  # A last block that is not full is no prefix of a longer run.
                fingerprint = Fingerprint.of(memoryview(data)[: count * _BLOCK_BYTES])
            self.bookmarks[path] = _Bookmark(form, fingerprint, count, names[count - skipped])
        return form, names[shared].hex(), layouts

    def _stored_start(self, path: Path, form: str, data: bytes) -> tuple[int, bytes]:
        """How many of the run's first pieces a bookmark shows to be stored, and their name."""
        bookmark = self.bookmarks.get(path)
        if bookmark and bookmark.form == form:
            starts = bookmark.fingerprint.starts_items if form == "items" else bookmark.fingerprint.starts
            # The entry that left the bookmark may have been refused, or may not be written yet.
            if starts(data) and bookmark.name in self.stored:
                return bookmark.pieces, bookmark.name
        return 0, b""


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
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

    def numbers(self) -> "Numbers | None":
        if self.form not in _NUMBER_BYTES:
            return None
        return Numbers(self.form, self.pieces, self.base.pieces if self.base else None, self.shared)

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

    def __deepcopy__(self, _: object) -> Self:
        """It never changes, so copies of its steps can share one unpacking."""
        return self

    def unpack(self) -> Iterator[PackedStep]:
        """Takes time and memory for each distinct piece, and expands no step."""
        return (PackedStep(jsontext.dumps(outline), runs) for outline, runs in self.outlines())

    def outlines(self, *, first_frames: bool = False) -> Iterator[tuple[JsonObject, dict[Path, Run]]]:
        """Each step with null in place of its runs, and those runs.

        `first_frames` is faster. It may give null for the fields in `_SECOND_FRAME`, and raises KeyError if another
        field's run begins with one of theirs.
        """
        decompressor = zstandard.ZstdDecompressor(dict_data=DICTIONARY)
        reader = _FrameReader()
        for position, entry in enumerate(self.entries):
            if first_frames:
                steps = reader.read(decompressor.decompress(entry))
            else:
                steps = reader.read(decompressor.decompressobj(read_across_frames=True).decompress(entry))
            if reason := self.untrainable.get(position):
                for outline, _ in steps:
                    outline |= {"trainable": False, "untrainable_reason": outline["untrainable_reason"] or reason}
            yield from steps


class _FrameReader:
    """Reads one attempt's entries, in order."""

    def __init__(self) -> None:
        self._prefixes = _Prefixes()
        self._parts: dict[str, bytes] = {}
        self._steps_before = 0

    def read(self, frames: bytes) -> list[tuple[JsonObject, dict[Path, Run]]]:
        """One entry's frames, decompressed."""
        stream = BytesIO(frames)
        steps: list[tuple[JsonObject, dict[Path, Run]]] = []
        while length := stream.read(_HEADER_LENGTH.size):
            outlines, described = jsontext.loads_stored(stream.read(*_HEADER_LENGTH.unpack(length)))
            if steps:
                for (outline, _), more in zip(steps, outlines, strict=True):
                    outline |= more
            else:
                steps = [(outline, {}) for outline in outlines]
            for index, path_list, form, base_hex, layouts in described:
                path, base_name = tuple(path_list), bytes.fromhex(base_hex)
                base, shared = self._prefixes.find(base_name, path) if base_name else (None, 0)
                pieces = base.pieces[:shared] if base else []
                pieces += read_pieces(layouts, stream, self._parts)
                _, runs = steps[index]
                runs[path] = Run(self._steps_before + index, path, form, pieces, base, shared)
                self._prefixes.add(runs[path], base_name)
        self._steps_before += len(steps)
        return steps


class _Prefixes:
    """Finds a prefix by its name. Most runs are no other's base, so one is hashed only when a search reaches it."""

    def __init__(self) -> None:
        self._named: dict[bytes, tuple[Run, int]] = {}
        self._unhashed: defaultdict[Path, list[tuple[Run, bytes]]] = defaultdict(list)

    def add(self, run: Run, base_name: bytes) -> None:
        self._unhashed[run.path].append((run, base_name))

    def find(self, name: bytes, likely_path: Path) -> tuple[Run, int]:
        """A run, and how many of its pieces the prefix has."""
        if name not in self._named:
            self._hash(likely_path)
        if name not in self._named:
            for path in list(self._unhashed):
                self._hash(path)
        return self._named[name]

    def _hash(self, path: Path) -> None:
        for run, base_name in self._unhashed.pop(path, ()):
            for count, name in enumerate(_prefix_hashes(base_name, run.pieces[run.shared :]), run.shared + 1):
                self._named[name] = (run, count)


class Numbers:
    """A run of token ids or logprobs. A slice reads only its own blocks, and makes no object for each number."""

    __slots__ = ("_base", "_blocks", "_form", "_length", "_per_block", "_shared")

    def __init__(self, form: str, blocks: list[bytes], base: list[bytes] | None = None, shared: int = 0) -> None:
        """Its first `shared` blocks are known to be those of `base`."""
        self._base = base
        self._shared = shared
        self._form = form
        self._blocks = blocks
        size = _NUMBER_BYTES[form]
        self._per_block = _BLOCK_BYTES // size
        self._length = (len(blocks) - 1) * self._per_block + len(blocks[-1]) // size

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, part: slice) -> "array[Any]":
        start, stop, _ = part.indices(self._length)
        first_block, skipped = divmod(start, self._per_block)
        numbers = array(self._form, b"".join(self._blocks[first_block : stop // self._per_block + 1]))
        if len(numbers) > stop - start:
            numbers = numbers[skipped : skipped + stop - start]
        if sys.byteorder == "big":
            numbers.byteswap()
        return numbers

    def same_start(self, earlier: "Numbers") -> int | None:
        """How many numbers `earlier` has before its last block, if this begins with them. None if it does not."""
        count = len(earlier._blocks) - 1
        # Slicing both lists would touch every block, and be most of the cost of merging a long episode.
        if self._base is earlier._blocks and self._shared >= count:
            return count * self._per_block
        return count * self._per_block if self._blocks[:count] == earlier._blocks[:count] else None


def _outline(holder: JsonObject, path: Path, lifted: list[tuple[Path, Any]]) -> JsonObject:
    """A copy of `holder` with null in place of each value that may repeat; those go to `lifted`."""
    outline = dict(holder)
    for name, value in holder.items():
        kind = type(value)
        # Routed experts are large and never repeated. As pieces, their hashes would be sent with every later call.
        if kind not in _MAY_REPEAT or name == "routed_experts":
            continue
        if kind is dict and not path:
            outline[name] = _outline(value, (name,), lifted)
        elif name == "choices" and kind is list and all(type(choice) is dict for choice in value):
            # Some engines put the prompt's ids on each choice.
            outline[name] = [_outline(choice, (*path, name, n), lifted) for n, choice in enumerate(value)]
        elif (kind in (list, TokenIds) and value) or (kind is str and len(value) > _BLOCK_BYTES):
            outline[name] = None
            lifted.append(((*path, name), value))
    return outline


def _serialized(value: Any) -> tuple[str, bytes]:
    """The form and bytes of a string or a list. The pieces of `items` are its items, and those of the others blocks."""
    if isinstance(value, str):
        return "text", value.encode()
    if isinstance(value, TokenIds) and sys.byteorder == "little":
        return "I", value.tobytes()
    kind = type(value[0])
    if kind in (str, int, float) and set(map(type, value)) == {kind}:
        if kind is str:
            # Joined, the texts of a reply's tokens repeat the reply, and so compress to almost nothing.
            return "strings", jsontext.dumps(["".join(value), list(map(len, value))])
        try:
            return _NUMBER_FORMS[kind], struct.pack(f"<{len(value)}{_NUMBER_FORMS[kind]}", *value)
        except struct.error:
            pass  # Integers outside 32 bits are kept as JSON.
    return "items", jsontext.dumps(value)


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


def _prefix_hashes(name: bytes, pieces: list[bytes]) -> Iterator[bytes]:
    for piece in pieces:
        name = blake2b(name.ljust(HASH_BYTES) + piece, digest_size=HASH_BYTES).digest()
        yield name
