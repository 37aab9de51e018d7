"""An admitted call: send it on, and record it before anyone sees the reply."""

import time

from rollyard.gateway import engines
from rollyard.gateway.http import error_body
from rollyard.gateway.upstream import ModelFailure, Upstream
from rollyard.schemas import jsontext
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.store.calls import Admission
from rollyard.store.jobs import StoredJob
from rollyard.store.link import patiently
from rollyard.store.store import Store

# The agent's request was at fault; any other error is the model server's.
_AGENT_STATUSES = (400, 413, 422)
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")


class Pipeline:
    def __init__(self, store: Store, upstream: Upstream) -> None:
        self._store = store
        self._upstream = upstream

    async def run(self, job: StoredJob, admission: Admission, request: JsonObject) -> JsonObject:
        use = job.spec.model
        assert use, "a model key is only issued for a job with a model"
        sampling = _overridden(use.sampling, admission.sampling)
        model = await patiently(self._store.registry.get, use.name)
        started = time.monotonic()
        try:
            if model is None:
                raise ModelFailure(f"model {use.name!r} is not registered")
            endpoint = model.endpoints[admission.attempt.number % len(model.endpoints)]
            asked = engines.prepare(model.engine, _overridden(request, sampling))
            status, response = engines.parse(*await self._upstream.complete(model, endpoint, asked))
        except ModelFailure as failure:
            status, response = 502, error_body(str(failure), "model_unavailable")

        fault = None
        if status == 200 and model:
            tokens = engines.extract(model.engine, response)
            engines.strip_unasked(request, response)
        else:
            tokens = engines.Tokens(problem=f"the call failed with status {status}")
            if status not in _AGENT_STATUSES:
                detail = jsontext.dumps(response).decode()[:500]
                fault = f"a call to model {use.name} failed with status {status}: {detail}"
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
        if not await self._store.calls.record(admission, [step], fault, engines.usage(response)):
            raise RollyardError("a retry has taken this call's place", ErrorCode.UNAVAILABLE)
        return step


def _overridden(request: JsonObject, sampling: JsonObject) -> JsonObject:
    """The token limit has two names, and an override of either replaces both."""
    if any(name in sampling for name in _TOKEN_LIMITS):
        request = {name: value for name, value in request.items() if name not in _TOKEN_LIMITS}
    return request | sampling
