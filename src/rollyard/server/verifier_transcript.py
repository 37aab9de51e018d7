"""The agent's conversations as a verifier gets them, in ROLLYARD_TRANSCRIPT_FILE."""

import asyncio
from itertools import takewhile

from rollyard.common import jsontext
from rollyard.exports.conversations import to_conversations
from rollyard.schemas.base import JsonObject
from rollyard.schemas.compact import attach
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.records import Rollout
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.reading.reader import Reader
from rollyard.store.redis.keys import AttemptId


async def read_verifier_transcript(reader: Reader, job: StoredJob, attempt: AttemptId) -> bytes:
    stored = await reader.live(attempt)
    if stored.state["stage"] != "verifier":
        raise RollyardError("only a verifier can read the transcript", ErrorCode.FORBIDDEN)
    if not job.spec.gets_transcript("verifier"):
        raise RollyardError("this verifier has no transcript: set verifier.transcript to true", ErrorCode.FORBIDDEN)
    [record] = await reader.records(job, [stored], steps=True)

    def arrange() -> bytes:
        rollout = Rollout.model_validate_json(record.text)
        attach(rollout, record.steps)
        return jsontext.dumps(to_transcript(rollout))

    # A long conversation takes a while, which heartbeats and model calls must not wait for.
    return await asyncio.to_thread(arrange)


def to_transcript(rollout: Rollout) -> JsonObject:
    """A `schemas.runner.VerifierTranscript`.

    An agent that edits its history begins a conversation with every call. So that the size stays linear, the history
    that a conversation begins with points to the messages of earlier ones.
    """
    conversations, problems = to_conversations(rollout)
    messages: list[JsonObject] = []
    earlier = _Positions()
    outlines = []
    for conversation in conversations:
        first_prompt = list(takewhile(lambda message: message.call is None, conversation.messages))
        # The last message of a prompt is what it newly asks, even in words that were used before.
        history_length = len(first_prompt) - 1
        first_new = len(messages)
        positions = []
        for number, (chat, _) in enumerate(conversation.messages):
            position = earlier.find(chat) if number < history_length else None
            if position is None:
                position = len(messages)
                messages.append(chat)
            positions.append(position)
        for position in range(first_new, len(messages)):
            earlier.add(messages[position], position)
        outlines.append({"positions": positions, "tools": conversation.tools})
    return {"messages": messages, "conversations": outlines, "left_out": problems}


class _Positions:
    """Finds a message by what it says. Stored calls share the objects that they repeat, so each is read once."""

    def __init__(self) -> None:
        self._by_text: dict[bytes, int] = {}
        self._texts: dict[int, bytes] = {}

    def add(self, chat: JsonObject, position: int) -> None:
        self._by_text[self._text(chat)] = position

    def find(self, chat: JsonObject) -> int | None:
        return self._by_text.get(self._text(chat))

    def _text(self, chat: JsonObject) -> bytes:
        if id(chat) not in self._texts:
            # Most agents send a reply back without its reasoning.
            said = {name: value for name, value in chat.items() if name != "reasoning_content"}
            self._texts[id(chat)] = jsontext.dumps(said)
        return self._texts[id(chat)]
