import math
import subprocess
import sys
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

from rollyard import EnvStep, Event, RolloutGroup, RollyardError
from rollyard.training import EpisodePipeline, TokenPipeline
from tests.support.conversations import Call, conversation, rollout_of, trained

CALL = Call([1, 2], [3], [-0.5])
SPACES = {"observation_space": Box(-9, 9, (2,)), "action_space": Discrete(3)}
UNUSABLE = {
    "failed": {"state": "failed"},
    "cancelled": {"state": "cancelled", "reward": None},
    "no_reward": {"reward": None},
    "excluded": {"excluded": ""},
    "nothing_trainable": {"steps": []},
}
seeds = st.integers(0, 2**32)


def group_of(*rollouts, name="g"):
    return RolloutGroup(group_id=name, task_id="t", split="train", rollouts=list(rollouts))


def scored(*rewards):
    return group_of(*(rollout_of([CALL], id=f"r{i}", reward=reward) for i, reward in enumerate(rewards)))


def step(**fields):
    return EnvStep(**{"observation": [0, 1], "action": 1, "reward": 1.0, "next_observation": [1, 2]} | fields)


def episode(*steps, **fields):
    return rollout_of([], steps=list(steps), **fields)


@given(seeds, st.none() | st.integers(1, 12), st.booleans())
def test_random_groups_train_on_what_was_sampled_and_count_the_rest(seed, max_length, scale):
    random = Random(seed)
    groups, calls, advantages, dropped = [], {}, {}, Counter()
    for name in "abc"[: random.randint(0, 3)]:
        rollouts, rewards = [], {}
        for sample in range(random.randint(0, 5)):
            own = [call for made in conversation(random, random.randint(1, 4)) for call in made]
            fields = {"id": f"{name}{sample}", "reward": random.choice([0, 1, random.uniform(-5, 5)])}
            reason = random.choice([*UNUSABLE, *[None] * 10])
            rollouts.append(rollout_of(own, **fields | UNUSABLE.get(reason, {})))
            if reason or not any(call.trainable for call in own):
                dropped[reason or "nothing_trainable"] += 1
            else:
                rewards[fields["id"]], calls[fields["id"]] = fields["reward"], own
        groups.append(group_of(*rollouts, name=name))
        values = list(rewards.values())
        advantages |= {i: (r - np.mean(values)) / (np.std(values) + 1e-6 if scale else 1) for i, r in rewards.items()}
    sampled = [
        (rollout_id, tuple(call.prompt + call.completion[: i + 1]), np.float32(logprob))
        for rollout_id, own in calls.items()
        for call in own
        if call.trainable
        for i, logprob in enumerate(call.logprobs)
    ]
    within = [token for token in sampled if len(token[1]) <= (max_length or math.inf)]
    dropped += Counter(too_long=len(calls.keys() - {token[0] for token in within}))

    batch = TokenPipeline(max_length=max_length, scale_advantages=scale, pad_token_id=99)(groups)

    rows = zip(batch.rollout_ids, batch.token_ids, batch.loss_mask, batch.logprobs, strict=True)
    assert Counter((rollout_id, *token) for rollout_id, *row in rows for token in trained(*row)) == Counter(within)
    assert batch.advantages == pytest.approx([advantages[i] for i in batch.rollout_ids], abs=1e-5)
    assert batch.group_ids == [i[0] for i in batch.rollout_ids]
    assert (batch.attention_mask == (batch.token_ids != 99)).all()
    assert not batch.logprobs[~batch.loss_mask].any()
    assert batch.loss_mask.any(axis=1).all()
    assert batch.token_ids.shape[1] <= (max_length or math.inf)
    assert (batch.dropped, batch.cut_positions) == (dropped, len(sampled) - len(within))
    assert batch.cut_rows == sum(TokenPipeline()(groups).attention_mask.sum(axis=1) > (max_length or math.inf))


def test_a_split_rollout_counts_once_and_an_unscored_one_not_at_all():
    group = scored(0, None)
    group.rollouts.append(rollout_of([CALL] * 3, id="split", reward=1))
    batch = TokenPipeline(scale_advantages=False)([group])
    assert batch.rollout_ids == ["r0", "split", "split", "split"]
    assert (batch.rewards.tolist(), batch.advantages.tolist()) == ([0, 1, 1, 1], [-0.5, 0.5, 0.5, 0.5])


def test_equal_rewards_give_no_signal():
    assert TokenPipeline()([scored(0.1, 0.1, 0.1), scored(7)]).advantages.tolist() == [0] * 4
    assert TokenPipeline()([scored(0.3, 0.1 + 0.2)]).advantages.tolist() == [0, 0]
    assert TokenPipeline()([scored(1e-15, 3e-15)]).advantages == pytest.approx([-1e-9, 1e-9], rel=1e-3)


@given(seeds, st.none() | st.integers(1, 6))
def test_random_episodes_keep_their_steps_and_how_they_ended(seed, max_length):
    random = Random(seed)
    rollouts, episodes = [], []
    for sample in range(random.randint(0, 4)):
        steps = []
        for last in [False] * random.randint(0, 2) + [True]:
            own = [
                step(observation=[i, sample], action=random.randrange(3), reward=i / 2, next_observation=[i + 1, 0.5])
                for i in range(random.randint(1, 6))
            ]
            endings = [(True, False), (False, True), (True, True)] + [(False, False)] * last
            own[-1].terminated, own[-1].truncated = random.choice(endings)
            steps += [*own, Event(name="aside")]
            episodes.append((str(sample), own))
        rollouts.append(episode(*steps, id=str(sample)))

    batch = EpisodePipeline(**SPACES, max_length=max_length)([group_of(*rollouts)])

    assert batch.rollout_ids == [rollout_id for rollout_id, _ in episodes]
    assert (batch.observations.shape[2:], batch.observations.dtype, batch.actions.dtype) == ((2,), "float32", "int64")
    for row, (_, whole) in enumerate(episodes):
        kept = [each.model_copy() for each in whole[:max_length]]
        kept[-1].truncated |= not kept[-1].terminated
        padding = batch.loss_mask.shape[1] - len(kept)
        assert batch.loss_mask[row].tolist() == [True] * len(kept) + [False] * padding
        for array, field, zero in [
            (batch.observations, "observation", [0, 0]),
            (batch.actions, "action", 0),
            (batch.next_observations, "next_observation", [0, 0]),
            (batch.step_rewards, "reward", 0),
            (batch.terminated, "terminated", False),
            (batch.truncated, "truncated", False),
        ]:
            assert array[row].tolist() == [getattr(each, field) for each in kept] + [zero] * padding
    lost = [len(whole) - len(whole[:max_length]) for _, whole in episodes]
    assert (batch.cut_rows, batch.cut_positions) == (np.count_nonzero(lost), sum(lost))


def test_without_spaces_nothing_is_rounded_and_no_reward_is_not_zero():
    batch = EpisodePipeline()([group_of(episode(step()), episode(step(action=0.5, reward=None)))])
    assert batch.actions.tolist() == [[1], [0.5]]
    np.testing.assert_equal(batch.step_rewards, [[1], [np.nan]])
    assert len(EpisodePipeline()([])) == 0


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([step(observation="a room")], "observation must be a number"),
        ([step(), step(observation=[1])], "all of one shape"),
        ([step(next_observation=None)], "next_observation must be a number"),
        ([step(observation=[1])], r"shape \(2,\), not \(1,\)"),
        ([step(action=0.5)], "action must fit its space's int64"),
    ],
)
def test_steps_that_are_not_arrays_are_refused_by_rollout(steps, message):
    with pytest.raises(RollyardError, match=f"rollout odd: .*{message}"):
        EpisodePipeline(**SPACES)([group_of(episode(step()), episode(*steps, id="odd"))])


def test_a_trainers_connectors_run_in_order_before_the_default_ones():
    def rescue(groups):
        groups[0].rollouts[0].reward = 4
        return groups

    def drop_low(groups):
        return (group_of(*(rollout for rollout in group.rollouts if rollout.reward > 1)) for group in groups)

    spaces = []
    pipeline = TokenPipeline(
        learner_connector=lambda *given: spaces.append(given) or [rescue, drop_low], scale_advantages=False, **SPACES
    )
    batch = pipeline([scored(None, 1, 2)])
    assert (batch.rollout_ids, batch.advantages.tolist(), batch.dropped) == (["r0", "r2"], [1, -1], {"connector": 1})
    assert spaces == [(SPACES["observation_space"], SPACES["action_space"])]
    assert TokenPipeline(learner_connector=lambda *_: drop_low)([scored(1, 2)]).rollout_ids == ["r1"]


@pytest.mark.parametrize(
    ("options", "groups", "message"),
    [
        ({"learner_connector": lambda env: []}, [], r"callable of \(observation_space, action_space\)"),
        ({"learner_connector": []}, [], r"callable of \(observation_space, action_space\)"),
        ({"learner_connector": lambda *_: None}, [], r"must return a callable of \(groups\)"),
        ({"learner_connector": lambda *_: lambda groups: None}, [], "returns must be a list of RolloutGroup"),
        ({"max_length": 0}, [], "max_length must be a whole number from 1"),
        ({"pad_token_id": None}, [], "pad_token_id must be a whole number"),
        ({}, scored(1).rollouts, "input must be a list of RolloutGroup"),
        ({}, [scored(1, math.nan)], "rollout r1 has the reward nan"),
    ],
)
def test_mistakes_are_named(options, groups, message):
    with pytest.raises(RollyardError, match=message):
        TokenPipeline(**options)(groups)


def test_without_numpy_the_error_names_the_extra():
    script = "import sys; sys.modules['numpy'] = None; import rollyard.training"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install '.[training]'" in done.stderr.splitlines()[-1]


@pytest.mark.heavy
def test_a_users_type_checker_refuses_a_learner_connector_of_one_argument():
    command = [sys.executable, "-m", "mypy", "tests/training/typed_trainer.py"]
    checked = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
