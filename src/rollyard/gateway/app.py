"""The gateway's routes: from an HTTP request's key to what it asks for."""

import hashlib
from contextlib import ExitStack
from typing import NamedTuple

import xxhash
from starlette.types import Message, Receive, Scope, Send

from rollyard.common import jsontext
from rollyard.dialects import Dialect, model_card, model_list
from rollyard.dialects.dropped import Dropped
from rollyard.dialects.wire import MISSHAPEN
from rollyard.gateway import addressee, routes
from rollyard.gateway.addressee import Addressee
from rollyard.gateway.conversation.memory import Memory
from rollyard.gateway.http import Reply, parse_body, read_body, send_reply
from rollyard.gateway.outcomes import Ask
from rollyard.gateway.pipeline import Pipeline
from rollyard.gateway.rendering import Renderers
from rollyard.gateway.routes import Route
from rollyard.gateway.upstream import Upstream
from rollyard.gateway.visit import Visit, caller_of
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import HTTP_STATUS, ErrorCode, RollyardError
from rollyard.store.jobs import credentials
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.redis.keys import AttemptId
from rollyard.store.redis.link import with_retries
from rollyard.store.steps.model_calls import Caller
from rollyard.store.store import Store


class _Identity(NamedTuple):
    attempt: AttemptId
    job: StoredJob
    own_model: Addressee


class _Request(NamedTuple):
    path: str
    headers: dict[bytes, bytes]
    query: bytes
    key: str
    route: Route | None
    dialect: Dialect


class Gateway:
    def __init__(self, store: Store, upstream: Upstream, renderers: Renderers, memory: Memory) -> None:
        self._store = store
        self._pipeline = Pipeline(store, upstream, renderers, memory)

    @staticmethod
    def serves(path: str) -> bool:
        return routes.is_gateways(path)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers, query = scope["path"], dict(scope["headers"]), scope["query_string"]
        route = routes.find_route(path)
        dialect = route.dialect if route else routes.likely_dialect(path, headers)
        request = _Request(path, headers, query, routes.key_in(headers, query), route, dialect)
        try:
            if scope["method"] != "POST":
                await send_reply(send, await self._look_up(scope["method"], request))
            elif route and route.counts_tokens:
                await send_reply(send, await self._count_tokens(request, receive))
            else:
                await self._call(request, receive, send)
        except RollyardError as error:
            status = HTTP_STATUS[error.code]
            await send_reply(send, Reply(status, jsontext.dumps(dialect.error(status, error.code, str(error)))))

    async def _identify(self, key: str) -> _Identity:
        grant = await credentials.verify(self._store.jobs, key)
        if grant.scope == "model" and (own := addressee.own_model(grant.job, grant.attempt.stage)):
            return _Identity(grant.attempt, grant.job, own)
        raise RollyardError("model calls need the attempt's OPENAI_API_KEY", ErrorCode.FORBIDDEN)

    async def _look_up(self, method: str, request: _Request) -> Reply:
        attempt, job, own = await self._identify(request.key)
        if method != "GET" or not request.path.startswith(routes.MODELS):
            raise _unsupported(method, request.path)
        await with_retries(self._store.reader.live, attempt)
        names = list(dict.fromkeys([own.use.name, *(other.name for other in job.spec.auxiliary_models)]))
        if request.path == routes.MODELS:
            return Reply(200, jsontext.dumps(model_list(names)))
        asked = request.path.removeprefix(f"{routes.MODELS}/")
        return Reply(200, jsontext.dumps(model_card(asked if asked in names else own.use.name)))

    async def _count_tokens(self, request: _Request, receive: Receive) -> Reply:
        """Nothing is sampled, so it leaves no step."""
        identity = await self._identify(request.key)
        await with_retries(self._store.reader.live, identity.attempt)
        ask, _ = await self._read_ask(identity, request, await receive(), receive)
        if ask.refusal:
            raise ask.refusal
        outcome = await self._pipeline.count_tokens(identity.attempt, ask)
        return Reply(outcome.status, jsontext.dumps(outcome.response))

    async def _call(self, request: _Request, receive: Receive, send: Send) -> None:
        arrivals = self._store.replicas.arrivals
        caller = caller_of(request.headers, arrivals.caught_up_at)
        with ExitStack() as arrival:
            arrival.enter_context(arrivals.recording(credentials.claimed_subject(request.key)))
            # Before any wait for Redis: the body of a caller that has left by then can no longer be read.
            first = await receive()
            identity = await self._identify(request.key)
            ask, body = await self._read_ask(identity, request, first, receive)
            digest = await self._digest(identity.attempt, request, body, caller)
            # A call can wait for minutes, and `ask` holds all of this.
            del first, body
            visit = Visit(self._store, self._pipeline, identity.attempt, ask, digest, caller)
            await visit.serve(receive, send, on_recorded=arrival.close)

    async def _read_ask(
        self, identity: _Identity, request: _Request, first: Message, receive: Receive
    ) -> tuple[Ask, bytes]:
        """What the request asks for, or why it is refused; and its body."""
        dialect, to = request.dialect, identity.own_model
        body = b""
        sent: JsonObject = {}
        try:
            if not request.route:
                raise _unsupported("POST", request.path)
            body = await read_body(receive, first=first)
            if not isinstance(parsed := parse_body(body), dict):
                raise RollyardError("the body must be a JSON object")
            routes.check_query(request.route, request.query)
            sent = parsed | request.route.fields
            for_compaction = bool(identity.job.spec.auxiliary_models) and routes.is_for_compaction(request.headers)
            to = await addressee.find(self._store.registry, to, sent.get("model"), for_compaction=for_compaction)
            if request.route.returns_token_ids and to.role == "policy":
                sent["return_token_ids"] = True
            dropped = Dropped()
            translated = dialect.to_upstream(sent, dropped)
            ask = Ask(to, dialect, sent, translated, dropped.names)
        except RollyardError as refusal:
            ask = Ask(to, dialect, sent, refusal=refusal)
        except MISSHAPEN as error:
            misshapen = RollyardError(f"this is not a well-formed request for {request.path}: {error!r:.200}")
            ask = Ask(to, dialect, sent, refusal=misshapen)
        return ask, body

    async def _digest(self, attempt: AttemptId, request: _Request, body: bytes, caller: Caller) -> str:
        """Requests that repeat one another have the same."""
        dialect = request.dialect.name.encode()
        path = request.path.encode() if request.route and request.route.fields else b""
        if caller.retry:
            # In a rolling upgrade, the call that it repeats may have gone to the first release, whose hash was slower.
            released = hashlib.blake2b(body + path, digest_size=8, person=dialect).hexdigest()
            if await self._store.calls.of_request(attempt, released):
                return released
        return xxhash.xxh3_64_hexdigest(body, seed=xxhash.xxh3_64_intdigest(dialect + path))


def _unsupported(method: str, path: str) -> RollyardError:
    return RollyardError(f"{method} {path} is not supported by the gateway", ErrorCode.NOT_FOUND)
