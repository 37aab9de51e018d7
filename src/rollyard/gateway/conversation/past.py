"""What is kept of each answered call while its attempt is live. It is in Redis, so any replica can take the next."""

import base64
import zlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

import orjson

from rollyard.common.prefixes import shared_length
from rollyard.schemas.base import JsonObject

# Enough of a reply to show whether a template has kept the reasoning that it began with.
_FIRST_TOKENS = 4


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
    """If the gateway renders: its ids are the first `shared` of the call `base`, and then these, in base64."""

    id: str = ""
    """Its entry and its choice, as text that sorts. Known once it is stored."""

    @property
    def has_ids(self) -> bool:
        """A call that repeats `base` exactly adds none."""
        return bool(self.added or self.base)

    @property
    def checked_lengths(self) -> list[int]:
        """Its prompt; that and the first tokens of its reply; and all of it."""
        return [self.prompt_length, min(self.prompt_length + _FIRST_TOKENS, self.length), self.length]


class Past:
    """An attempt's answered calls, oldest first, as far as this replica has read them."""

    def __init__(self) -> None:
        self.calls: dict[str, PastCall] = {}
        self.last_entry = 0
        self.size = 0

    @property
    def latest(self) -> PastCall | None:
        return next(reversed(self.calls.values()), None)

    def read(self, notes: Iterable[bytes]) -> None:
        for note in notes:
            entry, _, text = note.partition(b"|")
            if int(entry) <= self.last_entry:
                continue  # Another call of the attempt has just brought it.
            self.last_entry = int(entry)
            self.size += len(note)
            for choice, fields in enumerate(orjson.loads(text)):
                call = PastCall(**fields | {"id": f"{entry.decode()}.{choice:04}"})
                self.calls[call.id] = call

    def ids_of(self, call: PastCall) -> "array[int]":
        """Its prompt and its reply."""
        line = [call]
        while base := line[-1].base:
            line.append(self.calls[base])
        ids = array("I")
        for each in reversed(line):
            del ids[each.shared :]
            ids.frombytes(base64.b64decode(each.added))
        return ids

    def keep_ids(self, call: PastCall, ids: "array[int]", like: PastCall | None) -> None:
        """Store them in `call` as what they add to those of an earlier call."""
        if like and like.has_ids:
            call.base, call.shared = like.id, shared_length(self.ids_of(like), ids)
        call.added = base64.b64encode(ids[call.shared :].tobytes()).decode()


def checksums(ids: "array[int]", lengths: Iterable[int]) -> dict[int, int]:
    """Of each of those prefixes that `ids` has, in one pass."""
    found, view = {}, memoryview(ids)
    position = checksum = 0
    for length in sorted(set(lengths)):
        if length > len(ids):
            break
        checksum = found[length] = zlib.crc32(view[position:length], checksum)
        position = length
    return found
