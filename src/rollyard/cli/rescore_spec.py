"""A rescoring's RolloutJob: the verifier of a job file, on the episodes of a stored job."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollyard.cli.output import note
from rollyard.client.blocking import RolloutStore
from rollyard.common import jsontext
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import RollyardError, explain
from rollyard.schemas.jobs import Job
from rollyard.schemas.spec import JobSpec, RolloutJob
from rollyard.tasks.jobfile import job_tasks, read_job_file

_FROM_THE_FILE = ["verifier", "parallelism", "isolation", "sandboxes", "suspend", "ttl_seconds_after_finished"]
_FROM_THE_FILE += ["max_failed_rollouts"]
_STAND_ALONE = "write a verifier that needs only the task, the agent's output, its artifacts and its transcript"


def read_rescore_file(path: Path) -> RolloutJob:
    """Unlike other job files, it need not have tasks or an agent."""

    def fill_in(resource: dict[str, Any]) -> None:
        if isinstance(spec := resource.get("spec"), dict):
            if isinstance(tasks := spec.setdefault("tasks", {}), dict):
                tasks["keep_open" if "keep_open" in tasks else "keepOpen"] = True
            if isinstance(config := spec.setdefault("config", {}), dict):
                config.setdefault("command", ["unused"])

    given = read_job_file(path, fill_in)
    if given.spec.tasks.harbor:
        problem = "a Harbor task's tests run in the agent's container, which is gone"
        raise RollyardError(f"{path}: {problem}; remove tasks.harbor, and {_STAND_ALONE}")
    if given.spec.verifier is None:
        raise RollyardError(f"{path} has no spec.verifier, so there is nothing to score the episodes with")
    if given.spec.shares_container:
        problem = "the agents' containers are gone, so no verifier can run in them"
        raise RollyardError(f"{path}: {problem}; remove verifier.sameContainer, and {_STAND_ALONE}")
    return given


def rescoring_of(old: Job, given: RolloutJob, path: Path, *, on_cluster: bool) -> RolloutJob:
    """What describes the episodes is the old job's, and what runs the verifier is the file's."""
    was, spec = old.spec, given.spec
    if never_kept := [name for name in spec.config.artifacts if name not in was.config.artifacts]:
        raise RollyardError(
            f"{path}: config.artifacts names {', '.join(never_kept)}, which job {old.name} did not ask its agents for; "
            "remove that if the verifier can do without, or else run the agents again"
        )
    has_own_image = spec.verifier and spec.verifier.image
    tasks = {
        "keep_open": True,
        "id_field": was.tasks.id_field,
        "hidden_fields": was.tasks.hidden_fields,
        "image_field": was.tasks.image_field if on_cluster and not has_own_image else None,
    }
    for_verifier = {"workspace": spec.config.workspace, "max_lost_attempts": spec.config.max_lost_attempts}
    # A Harbor job's image only held its tasks.
    old_image = None if was.tasks.harbor else was.image
    fields: JsonObject = {
        "rescore_of": old.job_id,
        "image": spec.image or old_image or has_own_image,
        "config": was.config.model_copy(update=for_verifier),
        "tasks": tasks,
        "samples_per_task": was.samples_per_task,
        "model": was.model,
    }
    fields |= {name: getattr(spec, name) for name in _FROM_THE_FILE}
    try:
        return given.model_copy(update={"spec": JobSpec.model_validate(fields)})
    except ValidationError as error:
        raise RollyardError(f"{path}, with job {old.name}'s tasks: {explain(error.errors())}") from None


def check_same_tasks(store: RolloutStore, old: Job, given: RolloutJob, path: Path) -> None:
    """The verifier gets the stored rows. Whoever has corrected an answer in the file must not think that it counts."""
    try:
        in_file = {_digest(task.input): task.task_id for task in job_tasks(path, given.spec)}
    except RollyardError as error:
        note(f"warning: the stored rows are used, and the file's tasks could not be compared with them: {error}")
        return
    if not in_file:
        return
    rollouts = store.iter_rollouts(old.job_id, steps=False)
    stored = {_digest(rollout.input): rollout.task_id for rollout in rollouts if rollout.sample == 0}
    if new := [task_id for digest, task_id in in_file.items() if digest not in stored]:
        problem = f"{len(new):,} of its rows are new or changed, such as task {new[0]}"
    elif missing := [task_id for digest, task_id in stored.items() if digest not in in_file]:
        problem = f"it lacks {len(missing):,} of the job's rows, such as task {missing[0]}"
    else:
        return
    raise RollyardError(
        f"the tasks of {path} are not job {old.name}'s: {problem}. "
        "Every episode is scored with the row that is stored with it; to do that, remove spec.tasks from the file"
    )


def _digest(row: JsonObject) -> bytes:
    as_stored = jsontext.loads(jsontext.dumps(row))
    return hashlib.blake2b(json.dumps(as_stored, sort_keys=True).encode(), digest_size=16).digest()
