"""Reading and answering a plain ASGI request."""

from typing import Any, NamedTuple

from starlette.types import Message, Receive, Send

from rollyard.common import jsontext
from rollyard.common.limits import over_limit
from rollyard.schemas.errors import ErrorCode, RollyardError

MAX_BODY_BYTES = 64 << 20


class Reply(NamedTuple):
    status: int
    body: bytes
    retry_after: str | None = None


async def read_body(
    receive: Receive, what: str = "the request", limit: int = MAX_BODY_BYTES, first: Message | None = None
) -> bytes:
    """`first` is a message that has been received already."""
    parts, size = [], 0
    message = first or await receive()
    while True:
        if message["type"] == "http.disconnect":
            raise RollyardError("the caller left before its request was whole")
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        if size > limit:
            raise RollyardError(over_limit(what, limit), ErrorCode.TOO_LARGE)
        if not message.get("more_body"):
            return b"".join(parts)
        message = await receive()


async def wait_until_caller_leaves(receive: Receive) -> None:
    # The rest of a body that was refused comes first.
    while (await receive())["type"] != "http.disconnect":
        pass


def parse_body(body: bytes) -> Any:
    try:
        return jsontext.loads_untrusted(body)
    except ValueError as error:
        raise RollyardError(f"the body is not JSON that can be kept (no NaN or Infinity): {error}") from None


async def send_reply(send: Send, reply: Reply) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(reply.body))]
    if reply.retry_after and reply.retry_after.isascii():
        headers.append((b"retry-after", reply.retry_after.encode()))
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    await send({"type": "http.response.body", "body": reply.body})


class EventStream:
    """A reply of server-sent events, which is begun by the first thing that is written."""

    def __init__(self, send: Send) -> None:
        self.has_begun = False
        self._send = send

    async def write(self, events: bytes, *, last: bool = False) -> None:
        if not self.has_begun:
            self.has_begun = True
            # The second asks nginx, as in an ingress, to pass each event on at once.
            headers = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": events, "more_body": not last})
