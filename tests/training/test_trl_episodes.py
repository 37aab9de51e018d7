"""The real GRPOTrainer's gradients, against a loss that is written here and scores each model call by itself.

Run as a program, this file is one process of a distributed trainer.
"""

import copy
import functools
import os
import statistics
import sys
from collections import Counter
from pathlib import Path

import pytest

from rollyard import RolloutStore, to_sequences
from rollyard.devmodel.stub import END_OF_TURN
from rollyard.training.trl import GRPORollouts
from tests.support.servers import ADMIN_KEY
from tests.support.trl_jobs import run_two_processes, running_job, store_for_trl

pytestmark = pytest.mark.heavy

# Samples 0 to 3 hold 1 to 4 conversations. The first of them goes on after the others, as after sub-agents.
AGENT = """
import rollyard
async def play(attempt):
    task = int(attempt.input["prompt"])
    async def say(messages, text):
        messages.append({"role": "user", "content": text})
        reply = await attempt.async_openai.chat.completions.create(model=attempt.model, messages=messages)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    main = []
    await say(main, f"{task} + 1")
    for helper in range(attempt.sample):
        await say([], f"{37 ** helper} * {11 ** attempt.sample}")
    await say(main, f"{task} * {9 ** attempt.sample}")
    return (attempt.sample + 1) ** (1.5 + task % 7)
rollyard.run_agent(play)
"""


@pytest.fixture
def store(shared_server, monkeypatch):
    with store_for_trl(shared_server, monkeypatch) as store:
        yield store


@pytest.fixture
def job(store, tmp_path):
    with running_job(store, tmp_path, AGENT) as name:
        yield name


def tiny_model(seed):
    import torch
    import transformers

    torch.manual_seed(seed)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    # Large weights make a token's logprob depend strongly on its context.
    config = transformers.LlamaConfig(vocab_size=259, eos_token_id=END_OF_TURN, initializer_range=0.3, **shape)
    return transformers.LlamaForCausalLM(config)


def tiny_trainer(rollouts, folder, *, tasks=2, kind=None, **config):
    """The policy is `tiny_model(0)`, and the reference is `tiny_model(1)`."""
    import datasets
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{i}": i for i in range(259)}, unk_token="t0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="t257", pad_token="t258")
    reference = folder / f"reference-{os.getpid()}"
    tiny_model(1).save_pretrained(reference)
    model = transformers.AutoModelForCausalLM.from_pretrained(reference)
    model.load_state_dict(tiny_model(0).state_dict())
    dataset = datasets.Dataset.from_dict({"prompt": [str(task) for task in range(tasks)]})
    plain = {"use_cpu": True, "bf16": False, "report_to": "none", "logging_steps": 1, "disable_tqdm": True}
    plain |= {"optim": "sgd", "learning_rate": 0.02, "max_grad_norm": 0, "save_strategy": "no", "num_generations": 4}
    return (kind or trl.GRPOTrainer)(
        model=model,
        processing_class=tokenizer,
        args=trl.GRPOConfig(str(folder), **plain | config),
        train_dataset=dataset,
        eval_dataset=dataset,
        rollout_func=rollouts,
        reward_funcs=rollouts.reward,
    )


def logprobs_of(rollout, weights, temperature):
    import torch

    found = []
    for call in rollout.steps:
        sampled = torch.tensor(call.completion_token_ids)
        logits = weights(torch.tensor([call.prompt_token_ids + call.completion_token_ids])).logits[0]
        found.append((logits[-len(sampled) - 1 : -1] / temperature).log_softmax(-1).gather(1, sampled[:, None])[:, 0])
    return torch.cat(found)


def token_losses(rollout, advantage, policy, old_policy, reference, config):
    import torch

    new = logprobs_of(rollout, policy, config.temperature)
    with torch.no_grad():
        old = logprobs_of(rollout, old_policy, config.temperature)
        ref = logprobs_of(rollout, reference, config.temperature)
    ratio = (new - old).exp()
    if config.importance_sampling_level == "sequence":
        ratio = (new - old).mean().exp().expand_as(new)
    if config.loss_type == "cispo":
        losses = -ratio.clamp(max=config.epsilon_high).detach() * advantage * new
    elif config.loss_type == "sapo":
        heat = config.sapo_temperature_pos if advantage > 0 else config.sapo_temperature_neg
        losses = -torch.sigmoid(heat * (ratio - 1)) * 4 / heat * advantage
    elif config.loss_type == "vespo":
        power = config.vespo_k_pos if advantage >= 0 else config.vespo_k_neg
        decay = config.vespo_lambda_pos if advantage >= 0 else config.vespo_lambda_neg
        whole = (new - old).sum().exp().detach()
        losses = -(whole**power) * (decay * (1 - whole)).exp() * advantage * new
    else:
        losses = -torch.min(ratio * advantage, ratio.clamp(1 - config.epsilon, 1 + config.epsilon) * advantage)
    divergence = (ref - new).exp() - (ref - new) - 1
    if config.use_bias_correction_kl:
        divergence = divergence * (new - old).exp()
    return losses + config.beta * divergence


def batch_loss(episodes, config, mean_tokens):
    """`episodes` has the token losses of one process's batch. `mean_tokens` is the mean size of such a batch."""
    total = sum(losses.sum() for losses in episodes)
    if config.loss_type in ("grpo", "sapo"):
        return sum(losses.mean() for losses in episodes) / len(episodes)
    if config.loss_type == "bnpo":
        return total / sum(len(losses) for losses in episodes)
    if config.loss_type == "dr_grpo":
        return total / (len(episodes) * config.max_completion_length)
    if config.loss_type == "luspo":
        return total / len(episodes)
    return total / mean_tokens


def with_advantages(rollouts):
    pairs = []
    for rollout in rollouts:
        rewards = [other.reward for other in rollouts if other.group_id == rollout.group_id]
        pairs.append((rollout, (rollout.reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)))
    return pairs


def sampled_tokens(rollouts):
    return sum(len(call.completion_token_ids) for rollout in rollouts for call in rollout.steps)


def train_and_watch(trainer):
    """For each optimizer step: the weights before it, its gradient, and each batch's advantages and token count."""
    import transformers
    from accelerate.utils import gather_object

    steps, batches = [], []
    compute_loss = trainer.compute_loss

    @functools.wraps(compute_loss)
    def watched(model, inputs, **options):
        if model.training:
            tokens = int((inputs["completion_mask"] * inputs["tool_mask"]).sum())
            batches.extend(gather_object([(inputs["advantages"].tolist(), tokens)]))
        return compute_loss(model, inputs, **options)

    class Watcher(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradient = [parameter.grad.clone() for parameter in model.parameters()]
            steps.append((copy.deepcopy(model.state_dict()), gradient, batches.copy()))
            batches.clear()

    trainer.compute_loss = watched
    trainer.add_callback(Watcher())
    trainer.train()
    return steps


def check_gradients(store, job, trainer):
    """The run must use up exactly one batch of rollouts."""
    import torch

    config = trainer.args
    steps = train_and_watch(trainer)
    rollouts = list(store.iter_rollouts(job, split="train"))
    assert sorted(len(to_sequences(rollout)) for rollout in rollouts) == [1, 1, 2, 2, 3, 3, 4, 4]
    episodes = with_advantages(rollouts)
    mean_tokens = sampled_tokens(rollouts) / config.steps_per_generation / config.world_size
    policy, old_policy, reference = tiny_model(0), tiny_model(0), tiny_model(1)
    times_trained = Counter()
    for weights, gradient, batches in steps:
        policy.load_state_dict(weights)
        loss = 0
        for advantages, _ in batches:
            # TRL shuffles the episodes into batches. No two have the same advantage, which tells them apart.
            batch = [pair for seen in advantages for pair in episodes if pair[1] == pytest.approx(seen, abs=1e-5)]
            times_trained.update(rollout.id for rollout, _ in batch)
            losses = [token_losses(*pair, policy, old_policy, reference, config) for pair in batch]
            loss += batch_loss(losses, config, mean_tokens) / len(batches)
        expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(policy.parameters()))])
        found = torch.cat([part.flatten() for part in gradient])
        assert (found - expected).norm() < 1e-4 * expected.norm()
    assert times_trained == {rollout.id: config.num_iterations for rollout in rollouts}
    trained = sum(tokens for _, _, batches in steps for _, tokens in batches)
    assert trained == sampled_tokens(rollouts) * config.num_iterations
    log = trainer.state.log_history[0]
    assert log["rollouts/trained_tokens"] == log["rollouts/sampled_tokens"] == sampled_tokens(rollouts)
    assert log["rollouts/tokens_left_out"] == 0


# One batch of 8 rollouts, in 2 optimizer steps of 2 parts each, twice over. All but the first step are off-policy.
REUSED = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "steps_per_generation": 4,
    "num_iterations": 2,
    "max_steps": 4,
    "beta": 0.1,
    "temperature": 0.8,
}


def test_the_gradient_is_that_of_every_sampled_token_in_its_own_context(store, job, tmp_path):
    trainer = tiny_trainer(GRPORollouts(store, job), tmp_path, per_device_train_batch_size=8, max_steps=1)
    check_gradients(store, job, trainer)


@pytest.mark.long
@pytest.mark.parametrize(
    "config",
    [
        {"loss_type": "dapo", "pad_to_multiple_of": 8, "mask_truncated_completions": True},
        {"loss_type": "grpo"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence"},
        {"loss_type": "bnpo"},
        {"loss_type": "dr_grpo"},
        {"loss_type": "sapo"},
        {"loss_type": "cispo", "epsilon_high": 1.05},
        {"loss_type": "vespo"},
        {"loss_type": "luspo", "importance_sampling_level": "sequence", "learning_rate": 0.001},
    ],
    ids=lambda config: "-".join(map(str, config.values())),
)
def test_an_episode_weighs_as_one_sequence_under_each_loss(store, job, tmp_path, config):
    check_gradients(store, job, tiny_trainer(GRPORollouts(store, job), tmp_path, **REUSED | config))


@pytest.mark.long
def test_evaluation_scores_whole_episodes_and_leaves_the_training_batch_alone(store, job, tmp_path):
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 8}
    trainer = tiny_trainer(GRPORollouts(store, job), tmp_path, **REUSED | evaluation)
    check_gradients(store, job, trainer)
    rollouts = list(store.iter_rollouts(job, split="validation", min_policy_version=4))
    policy = tiny_model(0)
    policy.load_state_dict(trainer.model.state_dict())
    losses = [token_losses(*pair, policy, policy, tiny_model(1), trainer.args) for pair in with_advantages(rollouts)]
    expected = batch_loss(losses, trainer.args, sampled_tokens(rollouts)).item()
    assert trainer.state.log_history[-2]["eval_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.long
@pytest.mark.timeout(600)
def test_two_processes_with_unequal_numbers_of_sequences_get_the_gradient_and_resume(job, shared_server, tmp_path):
    run_two_processes("tests.training.test_trl_episodes", shared_server.url, job, tmp_path)


def check_in_this_process(url, job, folder):
    with RolloutStore.connect(url, key=ADMIN_KEY) as store:
        config = REUSED | {"per_device_train_batch_size": 1}
        trainer = tiny_trainer(GRPORollouts(store, job), Path(folder), **config)
        assert trainer.args.world_size == 2
        check_gradients(store, job, trainer)

        trainer.accelerator.wait_for_everyone()
        if trainer.accelerator.is_main_process:
            with store.updating_weights(job, version=0, rolled_back=True):
                pass
        config = {"processes": 2, "shuffle_dataset": False}
        unbroken = tasks_of_run(store, job, Path(folder), **config)
        assert tasks_of_run(store, job, Path(folder), 4, **config) == unbroken[8:]


@pytest.mark.parametrize(
    ("own_loss", "whole_episodes", "cause"),
    [
        (True, None, "OwnLoss overrides _compute_loss"),
        pytest.param(False, False, "whole_episodes=False", marks=pytest.mark.long),
        pytest.param(True, True, None, marks=pytest.mark.long),
    ],
)
def test_the_fallback_says_how_much_it_leaves_out(store, job, tmp_path, caplog, own_loss, whole_episodes, cause):
    import trl

    class OwnLoss(trl.GRPOTrainer):
        def _compute_loss(self, model, inputs):
            if not whole_episodes:
                model(inputs["prompt_ids"])
            return super()._compute_loss(model, inputs)

    rollouts = GRPORollouts(store, job, whole_episodes=whole_episodes)
    trainer = tiny_trainer(
        rollouts, tmp_path, kind=OwnLoss if own_loss else None, per_device_train_batch_size=4, max_steps=1
    )
    [(_, _, [(_, trained)])] = train_and_watch(trainer)
    sampled = sampled_tokens(store.iter_rollouts(job))
    assert trainer.state.log_history[0]["rollouts/tokens_left_out"] == pytest.approx(1 - trained / sampled)
    if cause:
        assert f"{sampled - trained} of this batch's {sampled} sampled tokens" in caplog.text
        assert "3 of its 4 episodes" in caplog.text
        assert cause in caplog.text
    else:
        assert trained == sampled
        assert "left out" not in caplog.text


@pytest.mark.long
def test_an_episode_that_trl_masks_is_counted_and_harms_no_other(store, job, tmp_path):
    config = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "max_steps": 1}
    trainer = tiny_trainer(GRPORollouts(store, job), tmp_path, mask_truncated_completions=True, **config)
    trainer.eos_token_ids = [0]  # No reply ends with it, so each looks cut.
    [(_, gradient, _)] = train_and_watch(trainer)
    assert not any(part.any() for part in gradient)
    assert trainer.state.log_history[0]["rollouts/tokens_left_out"] == 1


def tasks_of_run(store, job, folder, checkpoint=None, processes=1, **config):
    """Two epochs of six tasks, two in each step."""
    config |= {"num_generations": 2, "per_device_train_batch_size": 2 // processes, "gradient_accumulation_steps": 2}
    config |= {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1}
    trainer = tiny_trainer(GRPORollouts(store, job), folder, tasks=6, **config)
    before = store.get_job(job).counts.succeeded
    trainer.train(resume_from_checkpoint=checkpoint and str(folder / f"checkpoint-{checkpoint}"))
    return [rollout.input["prompt"] for rollout in list(store.iter_rollouts(job))[before::2]]


@pytest.mark.long
def test_a_resumed_run_trains_on_the_tasks_of_an_unbroken_one_or_is_warned(store, job, tmp_path, caplog):
    unbroken = tasks_of_run(store, job, tmp_path)
    assert Counter(unbroken) == dict.fromkeys("012345", 2)
    for checkpoint in [1, 3]:
        surviving = unbroken[: 2 * checkpoint] + tasks_of_run(store, job, tmp_path, checkpoint)
        assert Counter(surviving) == Counter(unbroken)
    assert "skip" not in caplog.text

    surviving = unbroken[:8] + tasks_of_run(store, job, tmp_path, 4)
    assert Counter(surviving) != Counter(unbroken), "TRL now keeps the order, so the warning is not needed"
    assert "shuffle_dataset=False" in caplog.text


@pytest.mark.long
def test_a_run_that_trl_does_not_shuffle_resumes_within_a_later_epoch(store, job, tmp_path, caplog):
    unbroken = tasks_of_run(store, job, tmp_path, shuffle_dataset=False)
    assert tasks_of_run(store, job, tmp_path, 4, shuffle_dataset=False) == unbroken[8:]
    assert "skip" not in caplog.text


@pytest.mark.long
@pytest.mark.parametrize(("save_steps", "warnings"), [(1, 1), (2, 0)])
def test_a_checkpoint_within_a_batch_of_rollouts_is_warned_of(store, job, tmp_path, caplog, save_steps, warnings):
    config = {"per_device_train_batch_size": 2, "steps_per_generation": 2, "max_steps": 3, "save_strategy": "steps"}
    tiny_trainer(GRPORollouts(store, job), tmp_path, save_steps=save_steps, **config).train()
    assert caplog.text.count("within a batch of rollouts") == warnings


if __name__ == "__main__":
    check_in_this_process(*sys.argv[1:])
