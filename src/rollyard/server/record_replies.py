"""Replies that hold records: compact for a client that accepts that, or else JSON, expanded a step at a time."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Annotated

from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse

from rollyard.common import jsontext
from rollyard.schemas import compact
from rollyard.schemas.base import JsonObject
from rollyard.server.replies import json_reply
from rollyard.store.reading.reader import PAGE_BYTES
from rollyard.store.reading.records import Record

Closing = Callable[[int], bytes]
"""The JSON that follows the records, given how many of them were sent."""

_CHUNK_BYTES = 256 << 10
_HEADERS = {"vary": "accept"}


class RecordWriter:
    def __init__(self, request: Request) -> None:
        self._compact = compact.MEDIA_TYPE in request.headers.get("accept", "")

    def one(self, record: Record) -> Response:
        return self._reply(b"", [record], lambda _: b"", is_page=False)

    def array(self, records: list[Record]) -> Response:
        return self._reply(b"[", records, lambda _: b"]", is_page=False)

    def page(self, records: list[Record], members_after: Callable[[int], JsonObject]) -> Response:
        """An object with as many of the `rollouts` as a reply should hold, and the members that follow that many."""

        def closing(sent: int) -> bytes:
            return b"]," + jsontext.dumps(members_after(sent)).removeprefix(b"{")

        return self._reply(b'{"rollouts":[', records, closing, is_page=True)

    def _reply(self, opening: bytes, records: list[Record], closing: Closing, *, is_page: bool) -> Response:
        has_steps = any(record.steps.entries for record in records)
        if has_steps and not self._compact:
            # Starlette makes each chunk of a plain iterator in a thread, once the client has taken the one before.
            chunks = _chunks(_expanded(opening, records, closing, is_page))
            return StreamingResponse(chunks, media_type="application/json", headers=_HEADERS)
        text = opening + b",".join(record.text for record in records) + closing(len(records))
        if has_steps:
            return StreamingResponse(_compact(text, records), media_type=compact.MEDIA_TYPE, headers=_HEADERS)
        return json_reply(text)


async def _writer(request: Request) -> RecordWriter:
    """Async, or FastAPI would make it in a thread."""
    return RecordWriter(request)


Writer = Annotated[RecordWriter, Depends(_writer)]


def _expanded(opening: bytes, records: list[Record], closing: Closing, is_page: bool) -> Iterator[bytes]:
    yield opening
    sent = 0
    size = 0
    for record in records:
        if is_page and size > PAGE_BYTES:
            break
        if sent > 0:
            yield b","
        for part in record.expanded():
            size += len(part)
            yield part
        sent += 1
    yield closing(sent)


async def _compact(text: bytes, records: list[Record]) -> AsyncIterator[bytes]:
    """Async, since it only copies bytes, which costs less than going to a thread."""
    for chunk in _chunks(compact.write_reply(text, [record.steps for record in records])):
        yield chunk


def _chunks(parts: Iterable[bytes]) -> Iterator[bytes]:
    chunk = []
    size = 0
    for part in parts:
        chunk.append(part)
        size += len(part)
        if size >= _CHUNK_BYTES:
            yield b"".join(chunk)
            chunk = []
            size = 0
    yield b"".join(chunk)
