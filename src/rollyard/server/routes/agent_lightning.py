"""The routes that Agent Lightning's trainer and agents call, under a base URL that names a job."""

import time
import uuid
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Annotated, Literal, NamedTuple

from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import ValidationError

from rollyard.common import jsontext
from rollyard.schemas.agent_lightning import ATTEMPT_ID, REWARD, ROOT, ModelServer, NewEvent, NewPause, NewRollout
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError, explain
from rollyard.schemas.records import Event, Result
from rollyard.schemas.registry import Model, full_name
from rollyard.schemas.runner import StepBatch
from rollyard.schemas.spec import AgentLightning
from rollyard.server import team_models
from rollyard.server.access import ADMIN, Caller, Shared, Team, find_job, router
from rollyard.server.agent_lightning.views import Episode, episode_events, event_view, rollout_view
from rollyard.server.leases import attempt_input
from rollyard.server.replies import json_reply
from rollyard.store.agent_lightning.rollouts import Named
from rollyard.store.jobs.credentials import Grant
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.redis import keys
from rollyard.store.redis.link import with_retries
from rollyard.store.rollouts.stored import StoredRollout
from rollyard.store.store import Store

trainer = router("agent-lightning", ADMIN, team="train")
# An agent has one key for its model and its events, so the model's serves for both.
trainer_or_agent = router("agent-lightning", ADMIN, "model", team="train")

# The namespace is in the path, as NAMESPACE/JOB, since the trainer's client cannot keep a query in its base URL.
_BASE = ROOT.removeprefix("/v1") + "/{job:path}"
_ROLLOUT = _BASE + "/api/rollouts/{rollout_id}"


class _Target(NamedTuple):
    job: StoredJob
    settings: AgentLightning
    model: str


async def _target(request: Request, job: str, grant: Caller) -> _Target:
    if grant and (job != grant.job.id or grant.attempt.stage != "agent"):
        raise RollyardError("this key is for another job, or for a verifier", ErrorCode.FORBIDDEN)
    namespace, _, name = job.rpartition("/")
    found = grant.job if grant else await with_retries(find_job, request, name, namespace or None)
    spec = found.spec
    if not spec.agent_lightning or not spec.model or spec.rescore_of:
        message = f"job {found.name} runs no agent for Agent Lightning: create one with spec.agentLightning"
        raise RollyardError(message, ErrorCode.CONFLICT)
    return _Target(found, spec.agent_lightning, spec.model.name)


Target = Annotated[_Target, Depends(_target)]


async def _trained_model(target: Target, team: Team, shared: Shared) -> str:
    """The full name of the model that the job's trainer pauses and registers."""
    job, name = target.job, target.model
    bound = await with_retries(shared.store.bindings.bound, job, name)
    if team and bound == name:
        raise team_models.not_yours(name)
    return bound or full_name(name, await team_models.owner_of_entry(shared, name, job.namespace, team, insists=False))


TrainedModel = Annotated[str, Depends(_trained_model)]


@trainer.get(_BASE + "/healthz")
async def health(_: Target) -> JsonObject:
    return {"status": "ok"}


@trainer.post(_BASE + "/api/rollouts")
async def create_rollouts(asked: list[NewRollout], target: Target, shared: Shared) -> Response:
    named = await shared.store.trainer_rollouts.create(target.job, asked)
    return json_reply(await _views(shared.store, target.job, named), 201)


@trainer.get(_BASE + "/api/rollouts/terminal")
async def list_finished(request: Request) -> None:
    """Or `terminal` would be taken for a rollout's id."""
    await not_served(request)


@trainer_or_agent.get(_ROLLOUT)
async def get_rollout(rollout_id: str, target: Target, grant: Caller, shared: Shared) -> Response:
    """An agent gets only its own, without the hidden fields or the trainer's metadata."""
    store, job = shared.store, target.job
    if grant:
        _check_own(grant, rollout_id)
        rollout = await with_retries(store.reader.live, grant.attempt)
        view = rollout_view(job.spec, Named(rollout_id, rollout.number, {}), rollout, attempt_input(job, rollout), None)
    else:
        [view] = await with_retries(_views, store, job, [await _find(store, job, rollout_id)])
    return json_reply({"rollout": view, "attempts": [ATTEMPT_ID] if view["status"]["last_attempt_id"] else []})


@trainer.delete(_ROLLOUT, status_code=204)
async def delete_rollout(rollout_id: str, target: Target, shared: Shared) -> None:
    """Forgets the trainer's id, and cancels the rollout if it has not finished. Its record stays."""
    store, job = shared.store, target.job
    if named := await store.trainer_rollouts.find(job, rollout_id):
        await store.jobs.cancel_rollouts(job, [named.number])
        await store.trainer_rollouts.forget(job, rollout_id)


@trainer_or_agent.post(_ROLLOUT + "/attempt/{attempt_id}/events")
async def post_event(rollout_id: str, event: NewEvent, target: Target, grant: Caller, shared: Shared) -> Response:
    """An agent's become steps, and its reward its result. The trainer's are kept beside the record."""
    store, job = shared.store, target.job
    stamped = event.model_dump() | {"timestamp": time.time()}
    if grant:
        _check_own(grant, rollout_id)
        step = Event(name=event.event_type, data=event.data)
        await store.recorder.post_steps(grant.attempt, StepBatch(steps=[step], id=uuid.uuid4().hex))
        if event.event_type == REWARD:
            await store.recorder.post_result(grant.attempt, Result(reward=event.data["value"]))
    else:
        named = await _find(store, job, rollout_id)
        await with_retries(store.reader.exactly, job, [named.number])
        await with_retries(store.trainer_rollouts.add_event, job, named.number, stamped)
    return json_reply(event_view(rollout_id, stamped))


@trainer.get(_ROLLOUT + "/events")
async def list_events(
    rollout_id: str,
    target: Target,
    shared: Shared,
    event_type: str | None = None,
    format: Literal["triplet"] | None = None,
    include_routed_experts: bool = True,
) -> Response:
    """Those of the last agent attempt, then the verifier's reward, then the trainer's own."""
    store, job = shared.store, target.job
    number = (await _find(store, job, rollout_id)).number
    episode = await with_retries(_episode, store, job, number)
    posted = await with_retries(store.trainer_rollouts.events, job, number)
    events = chain(episode_events(episode, triplets=format == "triplet", with_experts=include_routed_experts), posted)
    wanted = (event_view(rollout_id, event) for event in events if event_type in (None, event["event_type"]))
    # Starlette runs a plain iterator in a thread, so a long episode holds up no model call.
    return StreamingResponse(_json_array(wanted), media_type="application/json")


@trainer.post(_BASE + "/api/models", status_code=201)
async def register_models(
    servers: list[ModelServer], trained: TrainedModel, team: Team, shared: Shared
) -> list[JsonObject]:
    """Makes these the endpoints of the job's model, as a new version of it."""
    namespace, _, name = trained.rpartition("/")
    if len({server.model for server in servers}) != 1:
        raise RollyardError(f"register one model, with all of its endpoints: it becomes the job's {name}")
    try:
        endpoints = list(dict.fromkeys(server.endpoint for server in servers))
        asked = Model(name=name, namespace=namespace or None, endpoints=endpoints)
    except ValidationError as error:
        raise RollyardError(explain(error.errors())) from None
    model = await shared.store.trainer_models.with_old_settings(asked)
    await team_models.check_entry(shared, model, team)
    version = await shared.store.trainer_models.register(model)
    return [server.model_dump() | {"version": version} for server in servers]


@trainer.delete(_BASE + "/api/models")
async def delete_models(_: Target) -> JsonObject:
    """Does nothing. The registration that follows replaces the endpoints, and no call is refused in between."""
    return {"status": "ok"}


@trainer.post(_BASE + "/proxy/pause")
async def pause(asked: NewPause, target: Target, trained: TrainedModel, shared: Shared) -> JsonObject:
    await shared.store.trainer_models.pause(trained, asked.reason or "", target.settings.max_pause_seconds)
    return await get_pause(trained, shared)


@trainer.post(_BASE + "/proxy/resume")
async def resume(trained: TrainedModel, shared: Shared) -> JsonObject:
    await shared.store.trainer_models.resume(trained)
    return await get_pause(trained, shared)


@trainer.get(_BASE + "/proxy/state")
async def get_pause(trained: TrainedModel, shared: Shared) -> JsonObject:
    """Replicas say only whether they have drained, so `inflight` is 1 until all have, and then 0."""
    pause, is_draining = await with_retries(shared.store.trainer_models.drain, trained)
    paused = pause.seconds_left > 0
    reason = pause.reason if paused and pause.reason else None
    return {"paused": paused, "reason": reason, "inflight": int(is_draining), "retry_after_seconds": 0}


@trainer_or_agent.api_route(_BASE, methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
async def not_served(request: Request) -> None:
    raise RollyardError(
        f"{request.method} {request.url.path} is not served. Under {ROOT}/[NAMESPACE/]JOB, Rollyard has the routes of "
        "Agent Lightning's trainer and agents. It starts the agents itself, so do not run that project's controller",
        ErrorCode.NOT_FOUND,
    )


def _check_own(grant: Grant, rollout_id: str) -> None:
    if rollout_id != keys.rollout_id(grant.job.id, grant.attempt.number):
        raise RollyardError("this key is for another rollout", ErrorCode.FORBIDDEN)


async def _find(store: Store, job: StoredJob, rollout_id: str) -> Named:
    if named := await with_retries(store.trainer_rollouts.find, job, rollout_id):
        return named
    advice = "one that the trainer has deleted is still there under Rollyard's own id"
    raise RollyardError(f"job {job.name} has no rollout {rollout_id[:200]!r}; {advice}", ErrorCode.NOT_FOUND)


async def _views(store: Store, job: StoredJob, named: list[Named]) -> list[JsonObject]:
    rollouts = await store.reader.exactly(job, [each.number for each in named])
    errors = await store.reader.errors(job.id, rollouts)
    await store.reader.fill(job.id, rollouts, StoredRollout.summary_fields)
    return [
        rollout_view(job.spec, each, rollout, rollout.row, errors.get(rollout.number))
        for each, rollout in zip(named, rollouts, strict=True)
    ]


async def _episode(store: Store, job: StoredJob, number: int) -> Episode:
    [rollout] = await store.reader.exactly(job, [number])
    errors = await store.reader.errors(job.id, [rollout])
    exclusions = await store.reader.exclusions(job.id, [number])
    await store.reader.fill(job.id, [rollout], lambda _: rollout.step_fields(rollout.last_agent_try))
    return Episode(rollout, errors.get(number), exclusions.get(number), has_verifier=job.spec.verifier is not None)


def _json_array(items: Iterable[JsonObject]) -> Iterator[bytes]:
    yield b"["
    for position, item in enumerate(items):
        yield (b"," if position else b"") + jsontext.dumps(item)
    yield b"]"
