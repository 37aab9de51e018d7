"""verl's real trainer on real jobs. test_verl.py runs this file, in verl's environment and with no network."""

import json
import runpy
import shutil
import subprocess
import sys
import uuid
from pathlib import Path
from statistics import mean, stdev
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torch
import transfer_queue as tq
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from transformers import AutoTokenizer, LlamaConfig
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories
from verl.utils.config import omega_conf_to_dataclass, validate_config
from verl.workers.rollout.router import GlobalRequestLoadBalancer

from rollyard import RolloutStore, RollyardError, Task, serve_model, to_sequences
from rollyard.integrations.verl import RolloutManager
from tests.integrations.verl_trainer import cpu
from tests.support.servers import ADMIN_KEY
from tests.support.tokenizers import stub_folder

EXAMPLE = Path(__file__).parents[3] / "examples/verl"
OURS = "actor_rollout_ref.rollout.custom.rollyard"
# Each sample's fate is "crash", or its reward and how many separate conversations it has.
AGENT = """
import json, rollyard
async def play(attempt):
    assert "secret" not in json.dumps(attempt.input)
    fate = json.loads(attempt.input["fates"])[attempt.sample]
    reward, conversations = (None, 1) if fate == "crash" else fate
    for conversation in range(conversations):
        messages = [{"role": "user", "content": f"{conversation} {attempt.input['prompt'][0]['content']}"}]
        for turn in range(2):
            reply = await attempt.async_openai.chat.completions.create(
                model=attempt.model, messages=messages, max_tokens=3, temperature=0.3
            )
            messages += [{"role": "assistant", "content": reply.choices[0].message.content or ""}]
            messages += [{"role": "user", "content": "more"}]
    if fate == "crash":
        raise ValueError("out of luck")
    return {"reward": reward, "metrics": {"acc": reward}}
rollyard.run_agent(play)
"""
MIXED = [[1, 3], [2, 1], "crash", [6, 1]]
ALONE = ["crash", [5, 1], "crash", "crash"]
LOST = ["crash"] * 4


def composed(*overrides):
    with initialize_config_dir(str(EXAMPLE), version_base=None):
        config = compose("grpo", list(overrides))
    OmegaConf.resolve(config)
    return config


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """A tiny model with random weights, served over HTTP and listed in verl's own load balancer."""
    folder = stub_folder(tmp_path_factory.mktemp("model"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model = cpu.Llama(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, **sizes, **ends)).eval()
    model.save_pretrained(folder)
    ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100 << 20, _node_ip_address="127.0.0.1")
    try:
        with serve_model(model, tokenizer) as url:
            address = url.removeprefix("http://").removesuffix("/v1")
            load_balancer = ray.remote(GlobalRequestLoadBalancer).remote(servers={address: None})
            queue = ["transfer_queue.enable=true", "transfer_queue.backend.SimpleStorage.num_data_storage_units=1"]
            tq.init(composed(*queue).transfer_queue)
            yield SimpleNamespace(model=model, folder=folder, url=url, load_balancer=load_balancer)
            tq.close()
    finally:
        ray.shutdown()


@pytest.fixture
def store(shared_server, monkeypatch, tmp_path):
    monkeypatch.setenv("ROLLYARD_URL", shared_server.url)
    monkeypatch.setenv("ROLLYARD_ADMIN_KEY", ADMIN_KEY)
    monkeypatch.chdir(tmp_path)
    with RolloutStore.connect(shared_server.url) as store:
        yield store


@pytest.fixture
def fit(engine):
    """Runs the example's config, made small."""

    def run(*overrides):
        config = composed(
            f"actor_rollout_ref.model.path={engine.folder}",
            "actor_rollout_ref.rollout.n=4",
            "actor_rollout_ref.actor.ppo_mini_batch_size=1",
            "data.train_batch_size=1",
            "data.shuffle=false",
            "data.dataloader_num_workers=0",
            "data.filter_overlong_prompts=false",
            "trainer.val_before_train=false",
            "trainer.test_freq=-1",
            "trainer.total_training_steps=1",
            *overrides,
        )
        return cpu.fit(config, engine.model, engine.load_balancer)

    yield run
    for partition, keys in tq.kv_list().items():
        if keys:
            tq.kv_clear(list(keys), partition)


@pytest.fixture
def job(store, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    name = f"verl-{uuid.uuid4().hex[:8]}"
    spec = {
        "isolation": "Session",
        "config": {"command": ["python", "agent.py"], "maxAttempts": 1},
        "tasks": {"keepOpen": True, "hiddenFields": ["reward_model", "extra_info.tools_kwargs"]},
        "model": {"name": name, "sampling": {"top_k": 2}},
        "parallelism": 8,
    }
    store.create_job(name, spec)
    with store.running_here(name, tmp_path):
        yield name


def write_data(train, validation=(MIXED,)):
    Path("data").mkdir(exist_ok=True)
    for name, fates in [("train", train), ("validation", validation)]:
        rows = [
            {
                "data_source": "fates",
                "prompt": [{"role": "user", "content": f"task {index}"}],
                "fates": json.dumps(each),
                "reward_model": {"ground_truth": "secret"},
                "extra_info": {"index": index, "tools_kwargs": {"answer": "secret"}},
            }
            for index, each in enumerate(fates)
        ]
        pq.write_table(pa.Table.from_pylist(rows), f"data/{name}.parquet")


def advantages(rows):
    """Each row's, by its sample and its sequence."""
    found = {}
    for key, row in rows.items():
        _, sample, sequence = key.split("_")
        values = row["advantages"][row["response_mask"].bool()].tolist()
        assert values == pytest.approx([values[0]] * len(values))
        found[int(sample), int(sequence)] = values[0]
    return found


def assert_logprobs_are_the_models(rows):
    for row in rows.values():
        mask = row["response_mask"].bool()
        assert row["rollout_log_probs"][mask].tolist() == pytest.approx(row["old_log_probs"][mask].tolist(), abs=1e-3)


def test_grpo_trains_every_sequence_and_counts_each_scored_episode_once(store, job, fit, engine, caplog):
    write_data([ALONE, LOST, MIXED], validation=[[[1, 3], [4, 1]], ["crash", "crash"], [[2, 1], "crash"]])
    before = engine.model.lm_head.weight.detach().clone()
    trainer = fit(f"{OURS}.job={job}", "trainer.test_freq=1", "actor_rollout_ref.rollout.val_kwargs.n=2")

    [rows] = trainer.actor_rollout_wg.updates
    of = {reward: (reward - mean([1, 2, 6])) / stdev([1, 2, 6]) for reward in [1, 2, 6]}
    expected = {(0, 0): of[1], (0, 1): of[1], (0, 2): of[1], (1, 0): of[2], (3, 0): of[6]}
    assert advantages(rows) == pytest.approx(expected, abs=1e-4)
    assert_logprobs_are_the_models(rows)
    assert not torch.equal(before, engine.model.lm_head.weight)
    assert trainer.metrics[0]["training/rollout_failure/evicted_samples"] == 2
    assert trainer.metrics[0]["training/off_policy/trajectory_staleness/max"] == 0
    assert "Step 1 leaves out 1 of 4 episodes" in caplog.text
    assert "so it has no baseline" in caplog.text

    trained = list(store.iter_rollouts(job, split="train", state="succeeded"))[1:]
    calls = [step for rollout in trained for step in rollout.steps]
    assert sum(int(row["loss_mask"].sum()) for row in rows.values()) == sum(len(call.logprobs) for call in calls)
    sequences = [sequence.token_ids for rollout in trained for sequence in to_sequences(rollout)]
    assert sorted(row["input_ids"].tolist() for row in rows.values()) == sorted(sequences)
    assert {(call.sampling["temperature"], call.sampling["top_k"], call.policy_version) for call in calls} == {
        (1, -1, 0)
    }
    assert {call.logprobs_kind for call in calls} == {"processed"}

    [scores] = trainer.validations
    assert scores["val-core/fates/reward/mean@2"] == scores["val-aux/fates/rollyard_acc/mean@2"] == 2.5
    assert scores["val-aux/fates/reward/mean@1"] == 2
    calls = [step for rollout in store.iter_rollouts(job, split="validation") for step in rollout.steps]
    assert {(call.sampling["temperature"], call.policy_version) for call in calls} == {(0, 1)}


def test_groups_stay_apart_in_a_batch_that_is_left_short(job, fit):
    write_data([[[0, 1], [4, 2], "crash", "crash"], LOST, [[10, 1], "crash", [12, 1], "crash"]])
    plain = ["algorithm.norm_adv_by_std_in_grpo=false", "trainer.v1.sampler.sync_refill_failed_groups=false"]
    [rows] = fit(f"{OURS}.job={job}", "data.train_batch_size=3", *plain).actor_rollout_wg.updates
    found = sorted((row["rm_scores"].sum().item(), row["advantages"][0].item()) for row in rows.values())
    assert found == [(0, -2), (4, 2), (4, 2), (10, -1), (12, 1)]


def test_verls_filter_replaces_a_group_whose_scored_episodes_are_equal(job, fit):
    write_data([[[1, 1], [1, 2], "crash", [1, 1]], MIXED])
    filtering = ["algorithm.filter_groups.enable=true", "algorithm.filter_groups.metric=reward"]
    trainer = fit(f"{OURS}.job={job}", *[f"++{setting}" for setting in filtering])
    assert trainer.metrics[0]["training/filter_groups/evicted_samples"] == 1
    assert {row["rm_scores"].sum().item() for row in trainer.actor_rollout_wg.updates[0].values()} == {1, 2, 6}


def test_rloo_gets_one_sequence_of_each_episode(job, fit, caplog):
    write_data([MIXED])
    [rows] = fit(f"{OURS}.job={job}", "algorithm.adv_estimator=rloo").actor_rollout_wg.updates
    assert advantages(rows) == pytest.approx({(0, 0): 1 - 4, (1, 0): 2 - 3.5, (3, 0): 6 - 1.5})
    assert "since rloo takes only one sequence of each episode" in caplog.text


def test_reinforce_with_a_baseline_gets_one_sequence_of_each_episode(job, fit):
    write_data([MIXED])
    [rows] = fit(f"{OURS}.job={job}", "algorithm.adv_estimator=reinforce_plus_plus_baseline").actor_rollout_wg.updates
    found = advantages(rows)
    assert set(found) == {(0, 0), (1, 0), (3, 0)}
    # It whitens them over the batch, which keeps only the ratios of their differences.
    assert (found[3, 0] - found[1, 0]) / (found[1, 0] - found[0, 0]) == pytest.approx((6 - 2) / (2 - 1), abs=1e-3)


def test_gae_returns_the_episodes_reward_in_each_sequence_even_if_it_is_cut(job, fit, monkeypatch, caplog):
    def without_a_critic(data, **options):
        data.batch["values"] = torch.zeros_like(data.batch["rm_scores"])
        return compute_advantage_for_multi_trajectories(data, **options)

    monkeypatch.setattr("verl.trainer.ppo.v1.trainer_base.compute_advantage_for_multi_trajectories", without_a_critic)
    write_data([MIXED])
    # The first prompt has 26 tokens, so this limit falls between the two replies.
    lengths = ["data.max_prompt_length=8", "data.max_response_length=28"]
    trainer = fit(f"{OURS}.job={job}", "algorithm.adv_estimator=gae", "critic.enable=false", *lengths)
    [rows] = trainer.actor_rollout_wg.updates
    assert sorted(set(row["returns"].tolist()).pop() for row in rows.values()) == [1, 1, 1, 2, 6]
    assert all(len(row["input_ids"]) <= 36 for row in rows.values())
    assert_logprobs_are_the_models(rows)
    assert "which lie past token 36" in caplog.text


def test_a_resumed_run_is_a_rollback_and_a_new_run_cannot_take_the_model(store, job, fit):
    write_data([MIXED] * 3)
    fit(f"{OURS}.job={job}", "trainer.total_training_steps=3", "trainer.save_freq=1")
    assert store.get_policy_version(job) == 2

    checkpoint = "checkpoints/rollyard/verl-products/global_step_1"
    resume = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={checkpoint}"]
    trainer = fit(f"{OURS}.job={job}", "trainer.total_training_steps=2", *resume)
    assert_logprobs_are_the_models(trainer.actor_rollout_wg.updates[0])
    versions = [rollout.policy_version for rollout in store.iter_rollouts(job) if rollout.sample == 0]
    assert versions == [0, 1, 2, 1]

    store.create_job(f"{job}-other", store.get_job(job).spec)
    with pytest.raises(RollyardError, match="the model is another run's"):
        fit(f"{OURS}.job={job}-other", "trainer.resume_mode=disable")
    # This is the job's own run again, from before its first checkpoint.
    fit(f"{OURS}.job={job}", "trainer.resume_mode=disable")
    assert store.get_policy_version(job) == 0


def test_a_job_whose_episodes_all_fail_stops_the_trainer(job, fit):
    write_data([LOST], validation=[LOST])
    with pytest.raises(RollyardError, match=r"5 groups in a row had no episode to train on; .* out of luck"):
        fit(f"{OURS}.job={job}")
    with pytest.raises(RollyardError, match=r"no episode of a validation batch was scored; .* out of luck"):
        fit(f"{OURS}.job={job}", "trainer.val_before_train=true")


def test_a_timeout_and_a_restart_leave_no_rollout_waiting(store, fit):
    write_data([MIXED])
    spec = {"config": {"command": ["true"]}, "tasks": {"keepOpen": True}, "model": {"name": "idle"}}
    store.create_job("idle", spec)
    store.add_tasks("idle", [Task(input={}, group_id="verl-of-a-killed-run"), Task(input={}, group_id="another")])
    with pytest.raises(RollyardError, match="4 of 4 rollouts have not finished"):
        fit(f"{OURS}.job=idle", f"{OURS}.timeout=0.2")
    assert [rollout.group_id for rollout in store.iter_rollouts("idle", state="queued")] == ["another"]


def test_every_setting_that_would_train_wrongly_is_refused_by_name_at_once():
    overrides = [
        "trainer.use_v1=false",
        "trainer.v1.trainer_mode=colocate_async",
        "algorithm.adv_estimator=remax",
        "actor_rollout_ref.rollout.name=trtllm",
        "actor_rollout_ref.rollout.disaggregation.enabled=true",
        "actor_rollout_ref.rollout.enable_rollout_routing_replay=true",
        "actor_rollout_ref.model.custom_chat_template=text",
        "reward.reward_model.enable=true",
        "distillation.enabled=true",
    ]
    with pytest.raises(RollyardError) as raised:
        RolloutManager(OmegaConf.to_container(composed(*overrides)), [])
    assert [override for override in overrides if override.partition("=")[0] not in str(raised.value)] == []

    with pytest.raises(RollyardError, match="logprobs_mode=processed_logprobs"):
        RolloutManager(OmegaConf.to_container(composed("actor_rollout_ref.rollout.logprobs_mode=raw_logits")), [])

    config = composed("actor_rollout_ref.rollout.name=sglang", "actor_rollout_ref.model.lora_rank=8", f"+{OURS}.jbo=a")
    with pytest.raises(RollyardError, match=r"(?s)skip_tokenizer_init=false.*lora\.merge=true.*jbo"):
        RolloutManager(OmegaConf.to_container(config), [])


def test_the_example(store, fit, engine, tmp_path):
    config = composed()
    validate_config(config, use_reference_policy=False, use_critic=False)
    assert omega_conf_to_dataclass(config.actor_rollout_ref.rollout).custom["rollyard"]["job"] == "verl-products"

    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("data", "checkpoints"))
    runpy.run_path("make_data.py")
    job = "verl-products"
    command = [sys.executable, "-m", "rollyard", "run", "job.yaml"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as runner:
        try:
            assert any("takes more tasks" in line for line in runner.stderr)
            [rows] = fit("actor_rollout_ref.rollout.n=2").actor_rollout_wg.updates
            store.close_job(job)
            assert runner.wait(60) == 0
        finally:
            runner.kill()
    assert len(rows) == 2
    assert_logprobs_are_the_models(rows)
    assert [(rollout.state, len(rollout.steps)) for rollout in store.iter_rollouts(job)] == [("succeeded", 2)] * 2
