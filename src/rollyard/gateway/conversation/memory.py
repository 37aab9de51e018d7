"""From an attempt's earlier calls to this one's place among them, and from its outcome to what the next will need."""

import base64
from array import array
from contextlib import suppress

from cachetools import TTLCache

from rollyard.common.ids import TokenIds
from rollyard.dialects.images import image_digests
from rollyard.dialects.turns import Turn
from rollyard.dialects.wire import MISSHAPEN, matched_stop
from rollyard.gateway.conversation import breaks
from rollyard.gateway.conversation.past import Past, PastCall, checksums
from rollyard.gateway.conversation.restoring import Conversation, digest, meaning_of, restore, with_stop
from rollyard.gateway.engines import Tokens
from rollyard.schemas.base import JsonObject
from rollyard.store.redis.keys import AttemptId

# About the bytes that it takes, at 2.5 MB for an episode of 128,000 tokens. It only saves reading Redis's notes again.
_CACHE_SIZE = 256 << 20
# An attempt may end without this replica hearing of it.
_KEPT_SECONDS = 600


class Memory:
    def __init__(self) -> None:
        self._cache: TTLCache[AttemptId, Past] = TTLCache(_CACHE_SIZE, _KEPT_SECONDS, getsizeof=lambda past: past.size)

    def of(self, attempt: AttemptId) -> Past:
        return self._cache.get(attempt) or Past()

    def catch_up(self, attempt: AttemptId, past: Past, notes: list[bytes]) -> None:
        past.read(notes)
        if notes and past.size <= _CACHE_SIZE:
            self._cache[attempt] = past

    def forget(self, attempt: AttemptId) -> None:
        self._cache.pop(attempt, None)


class Context:
    """One call, among its attempt's earlier ones."""

    def __init__(self, request: JsonObject, past: Past) -> None:
        self.past = past
        self.conversation = _conversation(request, past)
        self.image_digests = image_digests(request)
        self._text = request.get("prompt")
        self._extends: PastCall | None = None

    def previous_ids(self) -> tuple[TokenIds, int] | None:
        """The ids of the call that this one only adds messages to, if there is one; and how many were its prompt."""
        conversation, previous = self.conversation, self.conversation.previous
        if not previous or previous.setup != conversation.setup or conversation.first_new == len(conversation.messages):
            return None
        parts = self.past.ids_of(previous)
        return (TokenIds.joined(parts), previous.prompt_length) if parts else None

    def extended(self, previous_ids: TokenIds, added: list[int]) -> TokenIds:
        """This call's prompt, whose start then needs no comparing with earlier calls."""
        self._extends = self.conversation.previous
        return TokenIds.joined([previous_ids, TokenIds.of(added)])

    def link(self, prompt: TokenIds | None) -> breaks.Link:
        if not prompt or not self.past.calls:
            return breaks.Link()
        link = breaks.link(prompt, self.conversation, self.past, self._extends)
        if self.image_digests and not (link.continues and link.continues is self.conversation.previous):
            # Different images have the same placeholders, so there only the messages can tell.
            return breaks.Link(break_cause="history_edited" if link.continues else link.break_cause)
        return link

    def to_keep(self, tokens: Tokens, choice: JsonObject, link: breaks.Link, *, with_ids: bool) -> PastCall:
        """`choice` is as the engine gave it."""
        call = PastCall(self.conversation.history, self.conversation.opening, self.conversation.setup)
        if isinstance(self._text, str) and "text" in choice:
            whole = self._text + choice["text"]
            call.meaning, call.text_length = digest(whole), len(whole)
        else:
            with suppress(*MISSHAPEN):
                reply = Turn.sampled(choice).message()
                call.reply, call.meaning = reply, meaning_of(reply)
                if stop := matched_stop(choice):
                    call.stop, call.meaning_with_stop = stop, meaning_of(with_stop(reply, stop))
        if tokens.prompt and tokens.completion and not tokens.problem:
            ids = tokens.prompt + array("I", tokens.completion)
            call.prompt_length, call.length = len(tokens.prompt), len(ids)
            found = checksums(ids, call.checked_lengths, after=link.continues)
            call.checksums = [found[length] for length in call.checked_lengths]
            call.continues = link.continues.id if link.continues else None
            if with_ids:
                self._keep_ids(call, ids, like=link.continues or self.conversation.previous or self.past.latest)
        return call

    def _keep_ids(self, call: PastCall, ids: "array[int]", like: PastCall | None) -> None:
        """As what they add to those of an earlier call."""
        if like:
            shared = like.length if like is self._extends else self.past.shared_with(like, ids)
            if shared is not None:
                call.base, call.shared = like.id, shared
        call.added = base64.b64encode(ids[call.shared :]).decode()


def _conversation(request: JsonObject, past: Past) -> Conversation:
    if "messages" in request:
        try:
            return restore(request, past)
        except MISSHAPEN:
            pass  # Whether such messages will do is for the engine to say.
    text = request.get("prompt")
    conversation = Conversation(request.get("messages", []), history=digest(text), opening=digest(text), setup="")
    latest = past.latest
    if isinstance(text, str) and latest and latest.text_length and digest(text[: latest.text_length]) == latest.meaning:
        return conversation._replace(previous=latest)
    return conversation
