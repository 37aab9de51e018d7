"""One real job, written in each format by the command, and read by the library that the format is for."""

import json
import re
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from rollyard import RolloutStore
from tests.cli.conftest import Shell
from tests.support.columns import to_record

STEPS = [
    {"kind": "env_step", "observation": [[n, 0.5]], "action": n, "reward": n / 2, "next_observation": [[n + 1, 0.5]]}
    | {"terminated": n == 2}
    for n in range(3)
]
TASKS = [
    {"kind": "chat", "reward": 1, "big": 10**30 + 1},
    {"kind": "responses", "reward": 1},
    {"kind": "messages", "reward": 0.5},
    {"kind": "completions"},
    {"kind": "episode", "reward": 1.5, "steps": STEPS},
    {"kind": "crash"},
    {"kind": "chat", "reward": 1},
]


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("exports"))
    config = {"command": [sys.executable, str(Path(__file__).with_name("agent.py"))], "maxAttempts": 1}
    shell.write_job(rows=TASKS, config=config, model={"name": "m"})
    with RolloutStore.open(shell.folder / ".rollyard") as store:
        summary = shell.json("run", "job.yaml", "--local-model", "stub", code=1)
        assert summary["counts"]["failed"] == 1, summary
        shell.snapshot = store.get_snapshot("j")
        store.exclude_rollout(list(store.iter_rollouts("j"))[-1].id, "it read the answers")
        shell.rollouts = [rollout.model_dump(mode="json") for rollout in store.iter_rollouts("j")]
        yield shell


def export(shell, name, *flags):
    out = shell.folder / "_".join((name, *flags))
    return out, shell.json("export", "j", "--format", name, "--out", out, *flags)


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_parquet_holds_every_record(shell):
    out, _ = export(shell, "parquet")
    assert [to_record(row) for row in pq.read_table(out).to_pylist()] == shell.rollouts


def test_every_dialect_gives_the_same_conversation(shell):
    out, summary = export(shell, "sft")
    assert summary["rollouts_left_out"] == {"nothing_trainable": 1, "failed": 1, "excluded": 1}
    *with_tools, plain = lines(out)
    assert [line["reward"] for line in lines(out)] == [1, 1, 0.5, None]
    assert [message["role"] for message in plain["messages"]] == ["user", "assistant"]
    for line in with_tools:
        question, call, result, answer = line["messages"]
        assert question == {"role": "user", "content": "What is 2 + 3?"}
        assert call["tool_calls"][0]["function"] == {"name": "calculate", "arguments": {"expression": "2 + 3"}}
        assert result == {"role": "tool", "content": "5", "tool_call_id": call["tool_calls"][0]["id"]}
        assert (call["weight"], answer["weight"], "5" in answer["content"]) == (1, 1, True)
        assert line["tools"] == with_tools[0]["tools"] != []


@pytest.mark.heavy
def test_filters(shell):
    def tasks(*flags):
        return "".join(json.loads(line)["task_id"] for line in shell.run("export", "j", *flags)[0].splitlines())

    assert tasks("--format", "sft", "--min-reward", "1", "--snapshot", shell.snapshot) == "016"
    assert tasks("--max-reward", "1", "--min-policy-version", "0", "--max-policy-version", "0") == "0126"
    assert tasks("--state", "failed", "--split", "train") == "5"
    assert tasks("--task-id", "3") == "3"
    assert "--state: " in shell.run("export", "j", "--state", "done", code=2)[1]


@pytest.mark.heavy
def test_datasets_loads_parquet_and_sft(shell, tmp_path):
    from datasets import Dataset

    out, _ = export(shell, "parquet")
    assert [to_record(row) for row in Dataset.from_parquet(str(out), cache_dir=tmp_path)] == shell.rollouts
    out, _ = export(shell, "sft")
    assert list(Dataset.from_json(str(out), cache_dir=tmp_path)) == lines(out)


@pytest.mark.heavy
def test_rllib_reads_the_step_table(shell):
    from ray.data.block import BlockAccessor
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
    from ray.rllib.offline.offline_prelearner import OfflinePreLearner

    out, summary = export(shell, "rllib")
    assert summary["rollouts_left_out"] == {"no_env_steps": 4, "failed": 1, "excluded": 1}
    # Its constructor builds a network, which reading does not use.
    reader = object.__new__(OfflinePreLearner)
    reader.config = AlgorithmConfig()
    batch = BlockAccessor.for_block(pq.read_table(out)).to_batch_format("numpy")
    assert (batch["obs"].shape, batch["obs"].dtype.kind, batch["actions"].dtype.kind) == ((3, 1, 2), "f", "i")
    for episode, step in zip(reader._map_to_episodes(batch, to_numpy=True)["episodes"], STEPS, strict=True):
        assert episode.id_ == f"{shell.rollouts[4]['id']}-0"
        assert episode.get_observations().tolist() == [step["observation"], step["next_observation"]]
        assert (episode.get_actions(0), episode.get_rewards(0)) == (step["action"], step["reward"])
        assert (episode.is_terminated, episode.is_truncated) == (step["terminated"], False)


@pytest.mark.heavy
def test_lance_context_reads_the_store(shell):
    import lance_context

    out, summary = export(shell, "lance")
    store = lance_context.RolloutStore.open(str(out))
    assert len(store.list()) == summary["records"]
    chat, _, _, unrewarded, episode, crashed, excluded = (store.get_trajectory(r["id"]) for r in shell.rollouts)
    assert [row["role"] for row in chat] == ["user", "assistant", "tool", "assistant", "grade"]
    assert [row["include_in_training"] for row in chat] == [False, True, False, True, False]
    for row, call in zip(chat[1::2], shell.rollouts[0]["steps"], strict=True):
        assert (row["input_tokens"], row["output_tokens"]) == (call["prompt_token_ids"], call["completion_token_ids"])
        assert row["output_logprobs"] == pytest.approx(call["logprobs"])
        assert row["loss_mask"] == [1] * len(call["logprobs"])
        assert (row["reward"], row["policy_version"], row["problem_id"]) == (1, "0", shell.rollouts[0]["group_id"])
    assert {row["metadata"]["split"] for row in chat} == {"train"}
    assert {row.get("reward") for row in unrewarded + crashed} == {None}
    assert [json.loads(row["content"])["action"] for row in episode[:-1]] == [0, 1, 2]
    flags = {(row["include_in_training"], row["exclude_reason"]) for row in crashed + excluded}
    assert flags == {(False, "failed"), (False, "it read the answers")}
    assert len(store.list(filters={"include_in_training": True})) == 7


@pytest.mark.heavy
def test_atif_validates_both_layouts(shell):
    from atif import Trajectory

    out, summary = export(shell, "atif")
    assert summary["rollouts_left_out"] == {"failed": 1, "excluded": 1}
    trajectories = [Trajectory.model_validate(line) for line in lines(out)]
    assert [trajectory.extra["reward"] for trajectory in trajectories] == [1, 1, 0.5, None, 1.5]
    for trajectory, rollout in zip(trajectories[:3], shell.rollouts, strict=False):
        question, call, answer = trajectory.steps
        assert (question.source, call.observation.results[0].content) == ("user", "5")
        for name in ("prompt_token_ids", "completion_token_ids", "logprobs"):
            assert [getattr(step.metrics, name) for step in (call, answer)] == [s[name] for s in rollout["steps"]]
    assert [step.extra["reward"] for step in trajectories[4].steps] == [0, 0.5, 1]

    folder, _ = export(shell, "tunix")
    for trajectory in trajectories:
        assert re.fullmatch(r"[\w-]+", trajectory.trajectory_id)
        metadata, *steps = sorted((folder / f"traj_{trajectory.trajectory_id}").iterdir())
        assert (metadata.name, steps[0].name) == ("metadata.json", "step_000001.json")
        whole = json.loads(metadata.read_text()) | {"steps": [json.loads(step.read_text()) for step in steps]}
        assert Trajectory.model_validate(whole) == trajectory
