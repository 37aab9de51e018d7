"""The rows of verl's batch, as tasks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import orjson

from rollyard.schemas.errors import RollyardError
from rollyard.schemas.jobs import Task
from rollyard.schemas.rows import agent_row
from rollyard.schemas.spec import JobSpec

GROUP_PREFIX = "verl-"
_OF_THE_TRAINER = {"uid", "global_steps", "validate", "dummy_tensor", "raw_prompt", "__rollout_n__", "__do_sample__"}
# verl's dataset copies these out of extra_info. A copy would show the agent what tasks.hiddenFields hides there.
_COPIES = {"index", "tools_kwargs", "interaction_kwargs"}


class Prompt(NamedTuple):
    uid: str
    task: Task
    samples: int
    greedy: bool


def read_prompt(columns: Mapping[str, Any], *, prompt_key: str, samples: int, validate: bool) -> Prompt:
    """The task's row is the dataset's own. `samples` is for a row that does not give its own number."""
    row = {name: value for name, value in columns.items() if name not in _OF_THE_TRAINER}
    row[prompt_key] = columns["raw_prompt"]
    row = {name: _as_json(name, value) for name, value in row.items()}
    extra_info = row.get("extra_info")
    if isinstance(extra_info, dict):
        for name in _COPIES & row.keys():
            if row[name] == extra_info.get(name, 0 if name == "index" else {}):
                del row[name]
    uid = str(columns["uid"])
    return Prompt(
        uid=uid,
        task=Task(input=row, group_id=GROUP_PREFIX + uid),
        samples=int(columns.get("__rollout_n__", samples)),
        greedy=not validate and not columns.get("__do_sample__", True),
    )


def shows_ground_truth(prompt: Prompt, spec: JobSpec) -> bool:
    """An agent with no verifier scores itself, and so needs it."""
    if spec.verifier is None:
        return False
    reward_model = orjson.loads(agent_row(orjson.dumps(prompt.task.input), spec)).get("reward_model")
    return isinstance(reward_model, dict) and reward_model.get("ground_truth") is not None


def _as_json(name: str, value: Any) -> Any:
    try:
        return orjson.loads(orjson.dumps(value, default=_from_array))
    except orjson.JSONEncodeError as error:
        raise RollyardError(
            f"column {name!r} of verl's dataset cannot go into a task, which is JSON: {error}. "
            "Remove it, or store it as text. Images, audio and video are not supported."
        ) from None


def _from_array(value: Any) -> Any:
    """numpy's arrays and scalars, and torch's tensors."""
    if not hasattr(value, "tolist"):
        raise TypeError
    return value.tolist()
