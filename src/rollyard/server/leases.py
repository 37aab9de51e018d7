"""What a runner and its attempt are told of a rollout. Hidden fields are kept from the agent here, and only here."""

from rollyard.common import jsontext
from rollyard.schemas.base import JsonObject
from rollyard.schemas.harbor import HarborRow
from rollyard.schemas.rows import agent_row
from rollyard.schemas.sandboxes import Container
from rollyard.server import harbor_tasks
from rollyard.server.agent_lightning import agents
from rollyard.store.jobs import credentials
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.redis import keys
from rollyard.store.redis.keys import AttemptId
from rollyard.store.rollouts.stored import StoredRollout


def identity(job: StoredJob, rollout: StoredRollout) -> JsonObject:
    stage = rollout.state["stage"]
    return {
        "rollout_id": keys.rollout_id(job.id, rollout.number),
        "task_id": rollout.labels["task_id"],
        "sample": rollout.sample,
        "split": rollout.labels["split"],
        "stage": stage,
        "attempt": len(rollout.tries_of(stage)),
        "artifacts": job.spec.config.artifacts if stage == "agent" else sorted(rollout.artifacts("agent")),
    }


def attempt_input(job: StoredJob, rollout: StoredRollout) -> bytes:
    stage, task = rollout.state["stage"], rollout.row
    if job.spec.tasks.harbor:
        task = jsontext.dumps(harbor_tasks.visible_task(HarborRow.model_validate_json(task), stage))
    if stage == "verifier":
        agent = rollout.ending(rollout.tries_of("agent")[-1])
        output = jsontext.dumps(agent.get("result", {}).get("output"))
        stop_reason = agent["stop_reason"].encode()
        return b'{"task":%b,"output":%b,"stop_reason":"%b"}' % (task, output, stop_reason)
    return agent_row(task, job.spec)


def lease(job: StoredJob, rollout: StoredRollout) -> JsonObject:
    """A `schemas.runner.Lease` for the rollout's live attempt."""
    spec = job.spec
    stage = rollout.state["stage"]
    attempt = AttemptId(job.id, rollout.number, rollout.tries[-1]["fence"])
    program = spec.program(stage)
    use = spec.model_of(stage)
    image = rollout.labels.get("image", spec.image)
    command = rollout.labels.get("command", spec.config.command)
    if stage == "verifier" and spec.verifier:
        image = spec.verifier.image or image
        command = spec.verifier.command
    fields = identity(job, rollout) | {
        "id": str(attempt),
        "image": image,
        "command": command,
        "setup": spec.config.setup if stage == "agent" else None,
        "workspace": spec.config.workspace,
        "preload": program.preload,
        "transcript": spec.gets_transcript(stage),
        "env": program.env,
        "input": attempt_input(job, rollout).decode(),
        "timeout_seconds": program.timeout_seconds,
        "token": credentials.issue(job, "attempt", attempt),
        "model": use.name if use else None,
        "model_key": credentials.issue(job, "model", attempt) if use else None,
    }
    if spec.tasks.harbor:
        fields |= harbor_tasks.lease_fields(HarborRow.model_validate_json(rollout.row), spec, stage)
    if spec.agent_lightning and stage == "agent":
        fields |= agents.lease_fields(job.id, spec.agent_lightning, fields)
    return fields


def container_and_template(job: StoredJob, rollout: StoredRollout) -> tuple[Container, JsonObject]:
    """What a rollout whose stages share a container runs in."""
    spec = job.spec
    if spec.tasks.harbor:
        return harbor_tasks.container_and_template(HarborRow.model_validate_json(rollout.row), spec)
    # A job that runs on one machine need not name an image.
    return Container(image=rollout.labels.get("image", spec.image) or "none"), spec.pod_template
