"""The gateway's route: admit a call, send it on, record it, and only then reply."""

import hashlib
import time

from starlette.types import Receive, Scope, Send

from rollyard.gateway import engines
from rollyard.gateway.http import Reply, parse_body, read_body, send_reply
from rollyard.gateway.upstream import ModelFailure, Upstream
from rollyard.schemas import jsontext
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import HTTP_STATUS, ErrorCode, RollyardError
from rollyard.store import credentials
from rollyard.store.credentials import Grant
from rollyard.store.link import patiently
from rollyard.store.store import Store

# The agent's request was at fault; any other error is the model server's.
_AGENT_STATUSES = (400, 413, 422)


class Gateway:
    paths = frozenset({"/v1/chat/completions"})

    def __init__(self, store: Store, upstream: Upstream) -> None:
        self._store = store
        self._upstream = upstream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            key = dict(scope["headers"]).get(b"authorization", b"").decode("latin-1").partition(" ")[2]
            grant = await credentials.verify(self._store.jobs, key)
            if grant.scope != "model":
                raise RollyardError("model calls need the attempt's OPENAI_API_KEY", ErrorCode.FORBIDDEN)
            reply = await self._call(grant, await read_body(receive))
        except RollyardError as error:
            reply = Reply(HTTP_STATUS[error.code], jsontext.dumps(_error(str(error), error.code)))
        await send_reply(send, reply)

    async def _call(self, grant: Grant, body: bytes) -> Reply:
        request, use = parse_body(body), grant.job.spec.model
        assert use, "a model key is only issued for a job with a model"
        if not isinstance(request, dict):
            raise RollyardError("the body must be a JSON object")
        if request.get("stream") or request.get("n") not in (None, 1):
            raise RollyardError("`stream` and `n` above 1 are not supported")
        admission = await self._store.recorder.admit_call(grant.attempt)
        sampling = use.sampling | admission.sampling
        model = await patiently(lambda: self._store.registry.get(use.name))
        started = time.monotonic()
        try:
            if model is None:
                raise ModelFailure(f"model {use.name!r} is not registered")
            endpoint = model.endpoints[grant.attempt.number % len(model.endpoints)]
            asked = engines.prepare(model.engine, request | sampling)
            status, content = await self._upstream.complete(model, endpoint, asked)
            status, response = engines.parse(status, content)
        except ModelFailure as failure:
            status, response = 502, _error(str(failure), "model_unavailable")

        fault = None
        if status == 200 and model:
            tokens = engines.extract(model.engine, response)
            engines.strip_unasked(request, response)
        else:
            tokens = engines.Tokens(problem=f"the call failed with status {status}")
            if status not in _AGENT_STATUSES:
                fault = (
                    f"a call to model {use.name} failed with status {status}: {jsontext.dumps(response).decode():.500}"
                )
        step = {
            "kind": "model_call",
            "request": request,
            "response": response,
            "status": status,
            "prompt_token_ids": tokens.prompt,
            "completion_token_ids": tokens.completion,
            "logprobs": tokens.logprobs,
            "policy_version": None,
            "trainable": tokens.problem is None,
            "untrainable_reason": tokens.problem,
            "engine": model and model.engine,
            "sampling": sampling,
            "seconds": round(time.monotonic() - started, 4),
        }
        usage = {"model_calls": 1, "untrainable_calls": int(tokens.problem is not None), **engines.usage(response)}
        digest = hashlib.blake2b(body, digest_size=12).digest()
        await self._store.recorder.record_call(admission, [step], digest, fault, usage)
        return Reply(status, jsontext.dumps(response))


def _error(message: str, code: str) -> JsonObject:
    return {"error": {"code": code, "message": message}}
