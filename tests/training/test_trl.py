"""TRL's real GRPOTrainer on real jobs. Run as a program, this file is one process of a distributed trainer."""

import json
import math
import os
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollyard import RolloutStore, RollyardError, to_sequences
from rollyard.schemas.records import Failure
from rollyard.training.trl import GRPORollouts, _sampling
from rollyard.training.trl_rows import episode_row, split_row
from tests.support.conversations import Call, conversation, rollout_of
from tests.support.servers import ADMIN_KEY
from tests.support.trl_jobs import ROOT, WHY, run_two_processes, running_job, store_for_trl

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = [Call([1, 2], [3], [-0.1]), Call([1, 2, 3, 4], [5, 6], [-0.2, -0.3])]
NEUTRAL = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
AGENT = """
import json, rollyard
async def play(attempt):
    fate = json.loads(attempt.input["fates"])[attempt.sample]
    for text in ["a", "b"] if fate == "split" else ["a"]:
        messages = [{"role": "user", "content": text}]
        await attempt.async_openai.chat.completions.create(model=attempt.model, messages=messages, max_tokens=3)
    if fate == "crash":
        raise ValueError("out of luck")
    return 3 if fate == "split" else fate
rollyard.run_agent(play)
"""


def row_of(calls, whole=True, **fields):
    rollout = rollout_of(calls, **fields)
    return episode_row(rollout, to_sequences(rollout), whole=whole)


def test_a_row_masks_what_the_environment_said():
    assert row_of(TURNS) == ([1, 2], [3, 4, 5, 6], [-0.1, 0, -0.2, -0.3], [1, 0, 1, 1], "r", 0.5, 1, False)
    assert row_of(TURNS, reward=0).rollout_reward == 0


def test_a_row_ends_with_the_episodes_last_reply():
    assert row_of([TURNS[0], Call([7], [8], [-0.5]), TURNS[1]]).completion_ids == [8, 3, 4, 5, 6]


@pytest.mark.parametrize("seed", range(20))
def test_a_row_comes_apart_into_every_sampled_token_after_its_own_context(seed):
    calls = [call for calls in conversation(random.Random(seed), 6) for call in calls]
    row = row_of(calls)
    contexts = [
        part.prompt_ids + part.completion_ids[: index + 1]
        for part in split_row(row.prompt_ids, row.completion_ids)
        for index in range(len(part.completion_ids))
    ]
    found = [(logprob, ids) for logprob, ids, mask in zip(row.logprobs, contexts, row.env_mask, strict=True) if mask]
    sampled = [
        (logprob, call.prompt + call.completion[: index + 1])
        for call in calls
        if call.trainable
        for index, logprob in enumerate(call.logprobs)
    ]
    assert sorted(found) == sorted(sampled)


def test_the_fallback_gives_the_sequence_with_most_sampled_tokens():
    calls = [Call([7] * 9, [8], [-0.5]), *TURNS, Call([8], [8, 8], [-0.5, -0.5])]
    assert row_of(calls, whole=False) == row_of(TURNS)._replace(rollout_sequences=3)


@pytest.mark.parametrize(
    ("calls", "fields", "reason"),
    [
        (TURNS, {"state": "failed", "error": Failure(kind="model", message="gone\nlog")}, "failed: gone"),
        (TURNS, {"state": "cancelled"}, "was cancelled"),
        (TURNS, {"reward": None}, "has no reward"),
        (TURNS, {"excluded": "cheated"}, "was excluded: cheated"),
        ([TURNS[0]._replace(trainable=False)], {}, "a logprob is missing"),
        ([], {}, "no model call"),
    ],
)
def test_an_unusable_rollout_has_no_reward_and_no_token_to_train_on(calls, fields, reason, caplog):
    rollout = rollout_of(calls, **fields)
    row = GRPORollouts._row(None, rollout, to_sequences(rollout), SimpleNamespace(eos_token_ids=[9]))
    assert row == ([9], [9], [0], [0], "r", None, 0, False)
    assert caplog.messages[0].endswith(reason)


def test_every_sampling_setting_is_sent():
    config = SimpleNamespace(temperature=0.7, top_p=1.0, top_k=0, min_p=None, repetition_penalty=1.0)
    config.generation_kwargs = None
    assert _sampling(config) == NEUTRAL | {"temperature": 0.7}
    config.generation_kwargs = {"top_k": 5, "num_beams": 2}
    assert _sampling(config) == NEUTRAL | {"temperature": 0.7, "top_k": 5}


def test_a_missing_library_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(RollyardError, match=r"pip install '\.\[trl\]'"):
        GRPORollouts(None, "job")


@pytest.fixture
def store(shared_server, monkeypatch):
    with store_for_trl(shared_server, monkeypatch) as store:
        yield store


@pytest.fixture
def job(store, tmp_path):
    """A running job whose samples end as their task's `fates` say."""
    with running_job(store, tmp_path, AGENT) as name:
        yield name


def tiny_trainer(rollouts, fates, folder, **config):
    import datasets
    import transformers
    import trl

    def bonus(prompts, **_):
        return [1.0] * len(prompts)

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    dataset = datasets.Dataset.from_list([{"prompt": {"fates": json.dumps(fates)}}])
    plain = {"use_cpu": True, "bf16": False, "report_to": "none", "logging_steps": 1, "scale_rewards": "none"}
    return trl.GRPOTrainer(
        model=transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **shape)),
        processing_class=tokenizer,
        args=trl.GRPOConfig(str(folder), num_generations=len(fates), **plain | config),
        train_dataset=dataset,
        eval_dataset=dataset,
        rollout_func=rollouts,
        reward_funcs=[rollouts.reward, bonus],
    )


def train_in_this_process(url, job, folder):
    loads = []
    with RolloutStore.connect(url, key=ADMIN_KEY) as store:
        rollouts = GRPORollouts(store, job, load_weights=lambda trainer: loads.append(trainer.state.global_step))
        fates = [1, "crash", 2, None, "split", 6]
        trainer = tiny_trainer(rollouts, fates, folder, per_device_train_batch_size=3, max_steps=2, temperature=0.5)
        mine = []

        def watched(*args):
            mine.append(rollouts(*args))
            return mine[-1]

        trainer.rollout_func = watched
        trainer.train()
    seen = {"loads": loads, "rows": mine[-1], "log": trainer.state.log_history[0]}
    seen["advantages"] = list(trainer._logs["advantages"])
    Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(seen))


@pytest.mark.heavy
@pytest.mark.long
def test_failures_stay_out_of_the_baseline_of_a_group_that_two_processes_share(store, job, shared_server, tmp_path):
    run_two_processes("tests.training.test_trl", shared_server.url, job, tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    # The four rewards average 3, although a second reward function scores all six rows.
    assert first["advantages"] == [-2, 0, -1, 0, 0, 3]
    assert first["log"]["rollouts/left_out"] == pytest.approx(2 / 6)
    assert first["log"]["rollouts/with_breaks"] == pytest.approx(1 / 6)
    assert 0 < first["log"]["grad_norm"] < math.inf
    assert first["loads"] == second["loads"] == [0, 1, 2]
    stored = list(store.iter_rollouts(job))
    assert [(r.sample, r.policy_version) for r in stored] == [(sample, step) for step in (0, 1) for sample in range(6)]
    assert first["rows"]["rollout_id"] + second["rows"]["rollout_id"] == [rollout.id for rollout in stored[6:]]
    assert stored[0].steps[0].sampling.items() >= (NEUTRAL | {"temperature": 0.5}).items()


@pytest.mark.heavy
def test_evaluation_has_its_own_split_and_only_a_checkpoint_rolls_the_version_back(store, job, tmp_path):
    def trainer(steps):
        sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 1, "num_generations_eval": 1}
        return tiny_trainer(GRPORollouts(store, job), [5, 1], tmp_path, max_steps=steps, save_steps=1, **sizes)

    first = trainer(2)
    first.train()
    assert first.evaluate()["eval_rewards/reward/mean"] == 5
    with pytest.raises(RollyardError, match="version"):
        trainer(2).train()
    trainer(2).train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    seen = [(rollout.split, rollout.policy_version) for rollout in store.iter_rollouts(job) if rollout.sample == 0]
    assert seen == [("train", 0), ("train", 1), ("validation", 2), ("train", 1)]


@pytest.mark.heavy
def test_raw_logprobs_are_warned_of_once_and_only_where_trl_would_misread_them(store, job, tmp_path, caplog):
    for temperature, threshold, warnings in [(1, 0.5, 0), (0.5, None, 0), (0.5, 0.5, 1)]:
        options = {"temperature": temperature, "off_policy_mask_threshold": threshold}
        trainer = tiny_trainer(GRPORollouts(store, job), [5, 1], tmp_path, per_device_eval_batch_size=2, **options)
        trainer.evaluate()
        trainer.evaluate()
        assert caplog.text.count("before temperature") == warnings


@pytest.mark.heavy
def test_a_run_that_gets_nothing_to_train_on_stops_and_says_why(store, job, tmp_path):
    options = {"per_device_train_batch_size": 2, "max_steps": 9}
    trainer = tiny_trainer(GRPORollouts(store, job), ["crash", "crash"], tmp_path, **options)
    with pytest.raises(RollyardError, match=r"5 batches in a row .* failed: .*out of luck"):
        trainer.train()
    assert [entry["grad_norm"] for entry in trainer.state.log_history] == [0] * 4

    store.update_job(job, suspend=True)
    trainer.rollout_func = GRPORollouts(store, job, timeout=0.1)
    with pytest.raises(RollyardError, match=r"0\.1 s"):
        trainer.evaluate()
    assert store.get_job(job).counts.cancelled == 2
    store.close_job(job)
    with pytest.raises(RollyardError, match="keepOpen"):
        GRPORollouts(store, job)


@pytest.mark.heavy
@pytest.mark.long
def test_the_example_moves_the_weights_and_the_policy_version(tmp_path):
    pytest.importorskip("trl", reason=WHY)
    import torch
    from transformers import AutoModelForCausalLM

    command = [
        sys.executable,
        ROOT / "examples/trl/train.py",
        "--steps=2",
        "--groups=1",
        "--eval-steps=0",
        "--out",
        tmp_path,
    ]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    with RolloutStore.open(tmp_path / "rollouts") as store:
        assert store.get_policy_version("policy") == 2
        rollouts = list(store.iter_rollouts("repeat"))
    assert [[call.policy_version for call in r.steps] for r in rollouts] == [[0, 0]] * 8 + [[1, 1]] * 8
    log = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"]
    assert log[0]["reward"] == pytest.approx(sum(rollout.reward for rollout in rollouts[:8]) / 8)

    before, after = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (NAME, tmp_path))
    assert not torch.equal(before.lm_head.weight, after.lm_head.weight)

    def gap(rollout):
        """How far the logprobs that were served are from those of the untrained model."""
        sequence = to_sequences(rollout)[0]
        ids = torch.tensor(sequence.token_ids)
        with torch.no_grad():
            fresh = before(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        return ((fresh - torch.tensor(sequence.logprobs[1:])) * torch.tensor(sequence.loss_mask[1:])).abs().max()

    assert gap(rollouts[0]) < 1e-3 < gap(rollouts[-1])


if __name__ == "__main__":
    train_in_this_process(*sys.argv[1:])
