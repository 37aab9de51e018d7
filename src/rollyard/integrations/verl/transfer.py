"""verl's own data structures: the batch that it hands over, and the TransferQueue from which it reads episodes."""

from typing import Any

from rollyard.integrations.verl.episodes import Episode, Trajectory
from rollyard.integrations.verl.prompts import Prompt
from rollyard.schemas.errors import RollyardError


def rows_of(batch: Any) -> list[dict[str, Any]]:
    from tensordict import NonTensorData, NonTensorStack, TensorDict

    if not isinstance(batch, TensorDict):
        raise RollyardError(
            f"this trainer passed a {type(batch).__name__}; RolloutManager works only with verl.trainer.main_ppo"
        )
    rows: list[dict[str, Any]] = [{} for _ in range(len(batch))]
    for name, column in batch.items():
        if isinstance(column, NonTensorData):
            values = [column.data] * len(rows)
        elif isinstance(column, NonTensorStack):
            values = column.tolist()
        else:
            values = column.unbind()
        for row, value in zip(rows, values, strict=True):
            row[name] = value
    return rows


def put_groups(groups: list[tuple[Prompt, list[Episode]]], *, validate: bool, step: int, version: int) -> None:
    """Write the episodes, and then mark their prompts as ended, which is what verl's replay buffer waits for."""
    import transfer_queue
    from verl.utils.tensordict_utils import list_of_dict_to_tensordict

    partition = "val" if validate else "train"
    keys = []
    fields = []
    tags = []
    for prompt, episodes in groups:
        for episode in episodes:
            for index, trajectory in enumerate(episode.trajectories):
                # verl tells from this key which rows are one episode.
                keys.append(f"{prompt.uid}_{episode.rollout.sample}_{index}")
                fields.append(_fields(prompt, episode, trajectory))
                tags.append(_tag(trajectory, step, version))
    if keys:
        transfer_queue.kv_batch_put(keys, partition, fields=list_of_dict_to_tensordict(fields), tags=tags)
    statuses = [{"status": "finished" if episodes else "failure"} for _, episodes in groups]
    transfer_queue.kv_batch_put([prompt.uid for prompt, _ in groups], partition, tags=statuses)


def _fields(prompt: Prompt, episode: Episode, trajectory: Trajectory) -> dict[str, Any]:
    import torch
    from verl.experimental.agent_loop.agent_loop import AgentLoopMetrics, AgentLoopOutput

    rollout = episode.rollout
    # Prefixed, since verl counts a missing `acc` as 0, and gives `reward` and `pred` meanings of its own.
    metrics = {f"rollyard_{name}": value for name, value in rollout.metrics.items()}
    calls = sum(step.kind == "model_call" for step in rollout.steps)
    output = AgentLoopOutput(
        **trajectory._asdict(),
        reward_score=rollout.reward,
        num_turns=2 * calls,  # verl counts both sides' turns.
        metrics=AgentLoopMetrics(),
        extra_fields={"reward_extra_info": metrics | {"rollout_id": rollout.id}},
    )
    fields: dict[str, Any] = output.as_dict()
    input_ids = torch.cat([fields["prompts"], fields["responses"]])
    row = prompt.task.input
    return fields | {
        "input_ids": input_ids,
        "position_ids": torch.arange(len(input_ids)),
        "loss_mask": fields["response_mask"],
        "multi_modal_inputs": {},
        "uid": prompt.uid,
        "session_id": rollout.sample,
        "data_source": row.get("data_source", "unknown"),
        "reward_model": row.get("reward_model") or {},
    }


def _tag(trajectory: Trajectory, step: int, version: int) -> dict[str, Any]:
    return {
        "status": "success",
        "prompt_len": len(trajectory.prompt_ids),
        "response_len": len(trajectory.response_ids),
        "seq_len": len(trajectory.prompt_ids) + len(trajectory.response_ids),
        "global_steps": step,
        "min_global_steps": version,
        "max_global_steps": version,
    }
