"""The gateway's routes: from an HTTP request's key to what it asks for."""

import hashlib
from contextlib import ExitStack

from starlette.types import Message, Receive, Scope, Send

from rollyard.common import jsontext
from rollyard.dialects import DIALECTS, Dialect, model_card, model_list
from rollyard.dialects.wire import MISSHAPEN
from rollyard.gateway.http import Reply, parse_body, read_body, send_reply
from rollyard.gateway.pipeline import Ask, Pipeline
from rollyard.gateway.rendering import Renderers
from rollyard.gateway.upstream import Upstream
from rollyard.gateway.visit import Visit, caller_of
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import HTTP_STATUS, ErrorCode, RollyardError
from rollyard.schemas.spec import ModelUse
from rollyard.store.jobs import credentials
from rollyard.store.redis.keys import AttemptId
from rollyard.store.redis.link import with_retries
from rollyard.store.store import Store

_DIALECT_AT = {dialect.path: dialect for dialect in DIALECTS.values()}
_MODELS = "/v1/models"
# Below the dialects are routes such as /v1/messages/count_tokens, which are refused by name.
_OTHER_PATHS = (_MODELS, *(f"{path}/" for path in _DIALECT_AT))


class Gateway:
    def __init__(self, store: Store, upstream: Upstream, renderers: Renderers) -> None:
        self._store = store
        self._pipeline = Pipeline(store, upstream, renderers)

    @staticmethod
    def serves(path: str) -> bool:
        return path in _DIALECT_AT or path.startswith(_OTHER_PATHS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers = scope["path"], dict(scope["headers"])
        dialect = _DIALECT_AT.get(path) or DIALECTS["messages" if b"anthropic-version" in headers else "chat"]
        try:
            if scope["method"] == "POST":
                await self._call(path, dialect, headers, receive, send)
            else:
                await send_reply(send, await self._look_up(scope["method"], path, _key(headers)))
        except RollyardError as error:
            status = HTTP_STATUS[error.code]
            await send_reply(send, Reply(status, jsontext.dumps(dialect.error(status, error.code, str(error)))))

    async def _identify(self, key: str) -> tuple[AttemptId, ModelUse]:
        grant = await credentials.verify(self._store.jobs, key)
        if grant.scope != "model" or not grant.job.spec.model:
            raise RollyardError("model calls need the attempt's OPENAI_API_KEY", ErrorCode.FORBIDDEN)
        return grant.attempt, grant.job.spec.model

    async def _look_up(self, method: str, path: str, key: str) -> Reply:
        attempt, use = await self._identify(key)
        if method != "GET" or not path.startswith(_MODELS):
            raise _unsupported(method, path)
        await with_retries(self._store.reader.live, attempt)
        return Reply(200, jsontext.dumps(model_list(use.name) if path == _MODELS else model_card(use.name)))

    async def _call(
        self, path: str, dialect: Dialect, headers: dict[bytes, bytes], receive: Receive, send: Send
    ) -> None:
        key, arrivals = _key(headers), self._store.replicas.arrivals
        caller = caller_of(headers, arrivals.earliest_arrival())
        with ExitStack() as arrival:
            arrival.enter_context(arrivals.recording(credentials.claimed_subject(key)))
            # Before any wait for Redis: the body of a caller that has left by then can no longer be read.
            first = await receive()
            attempt, use = await self._identify(key)
            ask, digest = await _read_ask(use, path, dialect, first, receive)
            visit = Visit(self._store, self._pipeline, attempt, ask, digest, caller)
            await visit.serve(receive, send, on_recorded=arrival.close)


def _unsupported(method: str, path: str) -> RollyardError:
    return RollyardError(f"{method} {path} is not supported by the gateway", ErrorCode.NOT_FOUND)


def _key(headers: dict[bytes, bytes]) -> str:
    key = headers.get(b"x-api-key") or headers.get(b"authorization", b"").partition(b" ")[2]
    return key.decode("latin-1")


async def _read_ask(use: ModelUse, path: str, dialect: Dialect, first: Message, receive: Receive) -> tuple[Ask, str]:
    """What the request asks for, or why it is refused; and its digest."""
    body = b""
    request: JsonObject = {}
    try:
        if path != dialect.path:
            raise _unsupported("POST", path)
        body = await read_body(receive, first=first)
        if not isinstance(parsed := parse_body(body), dict):
            raise RollyardError("the body must be a JSON object")
        request = parsed
        ask = Ask(use, dialect, request, dialect.to_upstream(request))
    except RollyardError as refusal:
        ask = Ask(use, dialect, request, {}, refusal)
    except MISSHAPEN as error:
        misshapen = RollyardError(f"this is not a well-formed request for {dialect.path}: {error!r:.200}")
        ask = Ask(use, dialect, request, {}, misshapen)
    return ask, hashlib.blake2b(body, digest_size=8, person=dialect.name.encode()).hexdigest()
