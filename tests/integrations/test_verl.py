"""The rules by which episodes reach verl. The last test runs verl's own trainer."""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rollyard import JobSpec, RollyardError, to_sequences
from rollyard.integrations.verl.config import ESTIMATORS, logprobs_kind, sampling
from rollyard.integrations.verl.episodes import Omissions, for_training, for_validation
from rollyard.integrations.verl.prompts import read_prompt, shows_ground_truth
from tests.support.conversations import Call, conversation, rollout_of, trained

ROOT = Path(__file__).parents[2]
VERL_PYTHON = ROOT / ".venv/verl/bin/python"
TURNS = [Call([1, 2], [3], [-0.1]), Call([1, 2, 3, 4], [5, 6], [-0.2, -0.3])]
ASIDE = Call([7] * 9, [8], [-0.5])
MESSAGES = [{"role": "user", "content": "$(HOME) é"}]


def group(*rollouts):
    return [rollout.model_copy(update={"id": f"r{i}", "sample": i}) for i, rollout in enumerate(rollouts)]


def prompt_of(validate=False, **columns):
    columns = {"uid": "u", "raw_prompt": MESSAGES, "global_steps": 1, "dummy_tensor": np.zeros(1)} | columns
    return read_prompt(columns, prompt_key="prompt", samples=4, validate=validate)


def test_a_task_is_the_datasets_row_in_plain_json():
    extra_info = {"index": np.int64(7), "tests": np.array([{"in": np.array([1.5])}], dtype=object), "ok": np.True_}
    prompt = prompt_of(extra_info=extra_info, index=np.int64(7), tools_kwargs={}, gap=np.float32("nan"))
    plain = {"index": 7, "tests": [{"in": [1.5]}], "ok": True}
    assert prompt.task.input == {"prompt": MESSAGES, "extra_info": plain, "gap": None}
    assert (prompt.samples, prompt.greedy) == (4, False)


def test_verls_copy_of_a_field_is_dropped_so_that_the_field_can_be_hidden():
    tools = {"answer": "secret"}
    assert "tools_kwargs" not in prompt_of(extra_info={"tools_kwargs": tools}, tools_kwargs=tools).task.input
    assert prompt_of(extra_info={}, tools_kwargs=tools).task.input["tools_kwargs"] == tools


@pytest.mark.parametrize(
    ("hidden", "has_verifier", "is_shown"),
    [
        ([], True, True),
        ([], False, False),
        (["reward_model"], True, False),
        (["reward_model.ground_truth"], True, False),
    ],
)
def test_ground_truth_that_only_the_verifier_needs_is_noticed(hidden, has_verifier, is_shown):
    program = {"command": ["true"]}
    tasks = {"keepOpen": True, "hiddenFields": hidden}
    spec = JobSpec.model_validate({"config": program, "tasks": tasks, "verifier": program if has_verifier else None})
    assert shows_ground_truth(prompt_of(reward_model={"ground_truth": "4"}), spec) == is_shown


def test_a_row_can_set_its_own_samples_and_be_greedy():
    own = {"__rollout_n__": np.int64(2), "__do_sample__": np.False_}
    assert prompt_of(**own)[2:] == (2, True)
    assert prompt_of(validate=True, **own)[2:] == (2, False)


def test_a_column_that_is_not_json_is_named():
    with pytest.raises(RollyardError, match=r"column 'scan' .* bytes"):
        prompt_of(scan=b"\xff")


def test_sampling_is_verls():
    rollout = {"temperature": 0.7, "top_p": 0.9, "top_k": 0, "val_kwargs": {"temperature": 0.1, "top_p": 1, "top_k": 5}}
    config = {"actor_rollout_ref": {"rollout": rollout}, "data": {"apply_chat_template_kwargs": {"thinking": False}}}
    rest = {"min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    rest["chat_template_kwargs"] = {"thinking": False}
    assert sampling(config, validate=False) == rest | {"temperature": 0.7, "top_p": 0.9, "top_k": -1}
    assert sampling(config, validate=True) == rest | {"temperature": 0.1, "top_p": 1, "top_k": 5}
    assert sampling(config, validate=False, greedy=True) == rest | {"temperature": 0, "top_p": 1, "top_k": -1}


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({}, "processed"),
        ({"logprobs_mode": None}, "raw"),
        ({"engine_kwargs": {"vllm": {"logprobs_mode": "raw_logprobs"}}}, "raw"),
        ({"name": "sglang", "logprobs_mode": "raw_logprobs"}, None),
    ],
)
def test_the_kind_of_logprobs_is_what_verl_starts_vllm_with(settings, kind):
    rollout = {"name": "vllm", "logprobs_mode": "processed_logprobs"} | settings
    assert logprobs_kind({"actor_rollout_ref": {"rollout": rollout}}) == kind


@pytest.mark.parametrize("estimator", ["grpo", "rloo"])
@pytest.mark.parametrize("max_length", [3, 8, 1000])
def test_each_sampled_token_is_trained_after_its_own_context_or_counted_as_left_out(estimator, max_length):
    for seed in range(20):
        rollout = rollout_of([call for calls in conversation(random.Random(seed), 6) for call in calls])
        sampled = [pair for s in to_sequences(rollout) for pair in trained(s.token_ids, s.loss_mask, s.logprobs)]
        omitted = Omissions()
        found = []
        for episode in for_training([rollout], ESTIMATORS[estimator], max_length, omitted):
            for prompt, response, mask, logprobs in episode.trajectories:
                assert mask[0] == mask[-1] == 1
                context = [0] * len(prompt)
                found += trained(prompt + response, context + mask, context + logprobs)
        fitting = [(tokens, logprob) for tokens, logprob in sampled if len(tokens) <= max_length]
        assert found == fitting if estimator == "grpo" else set(found) <= set(fitting)
        assert omitted.sampled_tokens == len(sampled)
        assert omitted.tokens_past_limit == len(sampled) - len(fitting)
        assert omitted.tokens_in_other_sequences == len(fitting) - len(found)


def test_an_estimator_that_takes_one_sequence_gets_that_with_most_sampled_tokens():
    [episode] = for_training([rollout_of([ASIDE, *TURNS])], ESTIMATORS["rloo"], 100, Omissions())
    assert episode.trajectories == [([1, 2], [3, 4, 5, 6], [1, 0, 1, 1], [-0.1, 0, -0.2, -0.3])]


@pytest.mark.parametrize(
    ("calls", "fields", "is_scored"),
    [
        (TURNS, {"state": "failed"}, False),
        (TURNS, {"state": "cancelled"}, False),
        (TURNS, {"reward": None}, False),
        (TURNS, {"excluded": "cheated"}, False),
        ([TURNS[0]._replace(trainable=False)], {}, True),
        ([], {}, True),
        ([ASIDE], {}, True),
    ],
)
def test_an_unusable_episode_is_left_out_of_training_and_of_validation_unless_it_was_scored(calls, fields, is_scored):
    rollouts = group(rollout_of(TURNS, reward=0), rollout_of(calls, **fields), rollout_of(TURNS))
    omitted = Omissions()
    assert [episode.rollout.id for episode in for_training(rollouts, ESTIMATORS["grpo"], 9, omitted)] == ["r0", "r2"]
    assert list(omitted.episodes) == ["r1"]
    validated = for_validation(rollouts, Omissions())
    assert [episode.rollout.id for episode in validated] == (["r0", "r1", "r2"] if is_scored else ["r0", "r2"])
    assert all(episode.trajectories for episode in validated)


@pytest.mark.parametrize(("estimator", "kept"), [("grpo", 0), ("rloo", 0), ("gae", 1)])
def test_a_groups_only_survivor_is_trained_on_only_if_no_baseline_is_needed(estimator, kept):
    rollouts = group(rollout_of(TURNS), rollout_of(TURNS, state="failed"))
    assert len(for_training(rollouts, ESTIMATORS[estimator], 100, Omissions())) == kept


@pytest.mark.heavy
@pytest.mark.long
@pytest.mark.timeout(1200)
def test_verls_own_trainer(tmp_path):
    if not VERL_PYTHON.exists():
        pytest.skip("verl is not installed: run `make verl`")
    # Ray listens on every address, so it gets only loopback, and processes of its own that all end with the test.
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    with_loopback = ["bash", "-c", 'ip link set lo up && "$@"; exit', "bash"]
    # .venv's other plug-ins do not load with verl's older packages.
    cases = ["-m", "pytest", "--disable-plugin-autoload", "-p", "asyncio", "-p", "timeout", "--basetemp", tmp_path]
    # The first case also pays for starting Ray. This test's own limit covers them all.
    cases += ["--timeout", "600"]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    environment = os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1", "RAY_USAGE_STATS_ENABLED": "0"}
    environment["RAY_worker_niceness"] = "0"  # Or Ray's actors starve beside other tests.
    environment["HF_DATASETS_CACHE"] = str(tmp_path / "datasets")
    command = [*unshare, *with_loopback, VERL_PYTHON, *cases, "tests/integrations/verl_trainer/cases.py"]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
