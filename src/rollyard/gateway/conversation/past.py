"""What is kept of each answered call while its attempt is live. It is in Redis, so any replica can take the next."""

import base64
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

import orjson

from rollyard.common.deltas import Bookmarks
from rollyard.common.ids import TokenIds
from rollyard.common.prefixes import Fingerprint, shared_length
from rollyard.schemas.base import JsonObject

# Enough of a reply to show whether a template has kept the reasoning that it began with.
_FIRST_TOKENS = 4
# The objects that hold one call, and its places in the indexes.
_BYTES_EACH = 2048


@dataclass(slots=True)
class PastCall:
    """One choice of one call. Digests are as `restoring.py` makes them."""

    history: str
    """The digest of the messages that it answered."""
    opening: str
    setup: str
    reply: JsonObject | None = None
    """As it was sampled, in chat format. A text completion has none."""
    meaning: str = ""
    """The reply's digest. For a text completion, that of its prompt and reply, which are `text_length` long."""
    text_length: int = 0
    stop: str = ""
    """The stop string that ended the reply, which is among its tokens and not in its text."""
    meaning_with_stop: str = ""

    prompt_length: int = 0
    length: int = 0
    """Of its prompt and reply together, in tokens; 0 if it cannot be trained on."""
    checksums: list[int] = field(default_factory=list)
    """Of the prefixes that `checked_lengths` names."""
    continues: str | None = None
    """The earlier call whose sequence it goes on with."""

    base: str | None = None
    shared: int = 0
    added: str = ""
    """If the gateway renders: its ids are the first `shared` of the call `base`, and then these, in base64.

    `Past` takes them out as it reads the call.
    """

    id: str = ""
    """Its entry and its choice, as text that sorts. Known once it is stored."""

    @property
    def checked_lengths(self) -> list[int]:
        """Its prompt; that and the first tokens of its reply; and all of it."""
        return [self.prompt_length, min(self.prompt_length + _FIRST_TOKENS, self.length), self.length]


class Scan(NamedTuple):
    """What some messages mean. That of a longer conversation goes on from it, and reads only the new messages."""

    fingerprint: Fingerprint
    length: int
    history: blake2b
    opening: str
    in_opening: bool
    turns: list[tuple[int, str, str]]
    """Of each of the assistant's messages: its position, the digest of those before it, and its meaning."""


class Past:
    """An attempt's answered calls, oldest first, as far as this replica has read them."""

    def __init__(self) -> None:
        self.calls: dict[str, PastCall] = {}
        self.last_entry = 0
        self.size = _BYTES_EACH
        """About the memory that it takes."""

        # So that a new call need not go over all the earlier ones:
        self.by_meaning: defaultdict[str, list[PastCall]] = defaultdict(list)
        self.by_call_id: defaultdict[str | None, list[PastCall]] = defaultdict(list)
        """By the id of a reply's first tool call."""
        self.by_prompt: defaultdict[int, dict[int, list[PastCall]]] = defaultdict(dict)
        """Those that can be trained on, by their prompt's length and then by its checksum."""
        self.longest: PastCall | None = None
        self.continued: set[str | None] = set()
        self.scan: Scan | None = None
        """Of the last request's messages."""
        self.bookmarks: Bookmarks = {}
        self._added_ids: dict[str, TokenIds] = {}

    @property
    def latest(self) -> PastCall | None:
        return next(reversed(self.calls.values()), None)

    def read(self, notes: Iterable[bytes]) -> None:
        for note in notes:
            entry, _, text = note.partition(b"|")
            if int(entry) <= self.last_entry:
                continue  # Another call of the attempt has just brought it.
            self.last_entry = int(entry)
            self.size += 2 * len(note) + _BYTES_EACH
            for choice, fields in enumerate(orjson.loads(text)):
                self._add(PastCall(**fields | {"id": f"{entry.decode()}.{choice:04}"}))

    def _add(self, call: PastCall) -> None:
        self.calls[call.id] = call
        self.by_meaning[call.meaning].append(call)
        if call.stop:
            self.by_meaning[call.meaning_with_stop].append(call)
        if ids := call_ids(call.reply):
            self.by_call_id[ids[0]].append(call)
        if call.length:
            self.by_prompt[call.prompt_length].setdefault(call.checksums[0], []).append(call)
            self.continued.add(call.continues)
            if not self.longest or call.length > self.longest.length:
                self.longest = call
        # A call that repeats `base` exactly adds none.
        if call.added or call.base:
            self._added_ids[call.id] = TokenIds.of(base64.b64decode(call.added))
            call.added = ""

    def ids_of(self, call: PastCall) -> list[TokenIds] | None:
        """Its prompt and its reply, in parts. None if they were not kept."""
        if call.id not in self._added_ids:
            return None
        parts = []
        end = call.length
        while end:
            if end > call.shared:
                added = self._added_ids[call.id]
                parts.append(added if end == call.length else TokenIds.of(added[: end - call.shared]))
                end = call.shared
            if call.base:
                call = self.calls[call.base]
        return parts[::-1]

    def shared_with(self, call: PastCall, ids: "array[int]") -> int | None:
        """How many of its ids these begin with. None if they were not kept."""
        parts = self.ids_of(call)
        return shared_length(array("I", b"".join(parts)), ids) if parts else None


def call_ids(message: JsonObject | None) -> list[str | None]:
    return [call.get("id") for call in (message or {}).get("tool_calls") or ()]


def checksums(ids: "array[int]", lengths: Iterable[int], after: PastCall | None = None) -> dict[int, int]:
    """Of each of those prefixes that `ids` has, in one pass. They all begin with the tokens of `after`."""
    found, view = {}, memoryview(ids)
    position, checksum = (after.length, after.checksums[-1]) if after else (0, 0)
    for length in sorted(set(lengths)):
        if length > len(ids):
            break
        checksum = found[length] = zlib.crc32(view[position:length], checksum)
        position = length
    return found
