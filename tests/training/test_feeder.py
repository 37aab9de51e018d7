import json
from collections import Counter

import pytest

from rollyard import RolloutStore, RollyardError, Task
from rollyard.training import TaskFeeder
from rollyard.training.epochs import feeder as feeder_module
from tests.support.servers import ADMIN_KEY
from tests.training.playing import CRASH, LATER, NO_REWARD, playing, rows

OPEN = {"config": {"command": ["agent"]}, "tasks": {"keepOpen": True}}


@pytest.fixture
def url(shared_server, monkeypatch):
    monkeypatch.setattr(feeder_module, "_TAKE_SECONDS", 0.02)
    return shared_server.url


@pytest.fixture
def store(url):
    with RolloutStore.connect(url, key=ADMIN_KEY) as store:
        yield store


def names(batch):
    return [group.rerun_of or group.group_id for group in batch.groups]


def train(store, feeder, size, **options):
    trained = []
    for batch in feeder.batches(size, timeout=30, **options):
        trained.append(names(batch))
        store.acknowledge(batch)
    return trained


def flat(batches):
    return sorted(name for batch in batches for name in batch)


def every(count, epochs):
    return sorted(f"epoch-{epoch}-row-{row}" for epoch in range(epochs) for row in range(count))


def added(store, job):
    return [rollout for rollout in store.iter_rollouts(job, steps=False) if rollout.sample == 0]


def test_each_row_is_trained_once_an_epoch_with_a_set_number_in_flight(store, url):
    with playing(url) as player:
        feeder = TaskFeeder(store, player.job, "t", rows(7), in_flight=6, epochs=2, samples=1, sampling={"top_p": 0.5})
        trained = []
        for batch in feeder.batches(4, timeout=30):
            assert store.get_job(player.job).counts.total == min(4 * len(trained) + 6, 14)
            trained.append(names(batch))
            store.acknowledge(batch)
    assert ([len(batch) for batch in trained], flat(trained)) == ([4, 4, 4, 2], every(7, 2))
    assert all(rollout.task_id == str(rollout.input["n"]) for rollout in added(store, player.job))
    assert train(store, feeder, 4) == []


def test_the_order_is_the_seeds_and_each_epoch_has_its_own(store):
    def order(seed):
        job = store.create_job("order", OPEN).job_id
        with pytest.raises(RollyardError, match=r"after 0 s, 0 of 2 groups are ready; .* 20 rollouts queued") as raised:
            next(TaskFeeder(store, job, "t", rows(10), in_flight=20, epochs=2, seed=seed).batches(2, timeout=0))
        assert raised.value.code == "timeout"
        return [rollout.input["n"] for rollout in added(store, job)]

    first = order(1)
    assert first == order(1) != order(2)
    assert sorted(first[:10]) == sorted(first[10:]) == list(range(10))
    assert first[:10] != first[10:]


@pytest.mark.parametrize(
    ("good", "sizes"), [(range(0, 12, 2), [4, 2]), ([5], [1]), ([], [])], ids=["half", "one", "none"]
)
def test_dropped_groups_are_replaced_until_the_rows_run_out(store, url, good, sizes, caplog):
    def outcome(row, turn, sample):
        if row in good:
            return sample
        return CRASH if row < 4 else 1

    with playing(url, outcome) as player:
        trained = train(store, TaskFeeder(store, player.job, "t", rows(12), in_flight=4), 4, drop_equal_rewards=True)
    assert ([len(batch) for batch in trained], flat(trained)) == (sizes, sorted(f"epoch-0-row-{n}" for n in good))
    failures = len(set(range(4)) - set(good))
    assert f"failures {failures}" in caplog.text
    assert f"equal_rewards {12 - len(good) - failures}" in caplog.text


@pytest.mark.heavy
def test_it_ends_when_every_group_fails(store, url):
    with playing(url, lambda *_: CRASH) as player:
        feeder = TaskFeeder(store, player.job, "t", rows(3), in_flight=4, epochs=3, skip_unsolved_after=1)
        assert (train(store, feeder, 4), feeder.skipped_rows) == ([], [])
    assert store.get_job(player.job).consumers["t"].dropped == {"failures": 9}


@pytest.mark.heavy
def test_rows_that_are_always_or_never_solved_are_skipped_though_their_groups_were_dropped(store, url):
    rewards = [
        [[0.8, 1]] * 4,
        [[0.7 + 0.1, 0.7 + 0.1]] * 4,  # A little under 0.8, as floats add up.
        [[0, 0], [0, 0.5], [0, 0], [0, 0]],
        [[0, 1]] * 4,
        [[1, 1], [0, 0], [1, 1], [1, 1]],
        [[0, 1], [1, 1], [1, 1], [1, 1]],
        [[0, CRASH]] * 4,
        [[NO_REWARD, NO_REWARD]] * 4,
        [[1, 1], [1, CRASH], [1, 1], [1, 1]],
    ]
    skipping = {"skip_solved_after": 2, "skip_unsolved_after": 3, "solved_reward": 0.8}
    with playing(url, lambda row, turn, sample: rewards[row][turn][sample]) as player:
        feeder = TaskFeeder(store, player.job, "t", rows(9), in_flight=9, epochs=4, **skipping)
        train(store, feeder, 3, drop_equal_rewards=True)
    assert [player.turns[row, 0] for row in range(9)] == [2, 2, 3, 4, 4, 3, 4, 4, 4]
    assert feeder.skipped_rows == [0, 1, 2, 5]


def test_it_ends_when_every_row_is_skipped(store, url):
    with playing(url, lambda *_: 1) as player:
        feeder = TaskFeeder(store, player.job, "t", rows(3), in_flight=8, epochs=10**9, skip_solved_after=1)
        assert [sorted(batch) for batch in train(store, feeder, 8)] == [every(3, 1)]
    assert feeder.skipped_rows == [0, 1, 2]


def test_a_row_waits_for_its_last_group_and_batches_do_not(store, url):
    slow = {0}
    with playing(url, lambda row, *_: LATER if row in slow else 1 - row) as player:
        feeder = TaskFeeder(store, player.job, "t", rows(2), in_flight=4, epochs=2, skip_solved_after=1)
        first = next(feeder.batches(1, timeout=30))
        store.acknowledge(first)
        assert (first.groups[0].task_id, feeder.skipped_rows) == ("1", [])
        slow.clear()
        assert flat([names(first), *train(store, feeder, 1)]) == [*every(2, 1), "epoch-1-row-1"]


@pytest.mark.heavy
def test_a_straggler_holds_up_neither_the_next_epoch_nor_the_end(store, url):
    with playing(url, lambda row, turn, sample: LATER if sample else 0) as player:
        feeder = TaskFeeder(store, player.job, "t", rows(1), in_flight=4, epochs=2, skip_unsolved_after=1)
        assert (train(store, feeder, 4, straggler_seconds=0), feeder.skipped_rows) == ([every(1, 2)], [])


@pytest.mark.heavy
def test_a_resume_trains_on_the_rest_and_skips_the_same_rows(store, url):
    def feeder(**options):
        return TaskFeeder(store, player.job, "t", rows(6), in_flight=3, epochs=3, skip_solved_after=1, **options)

    with playing(url, lambda row, turn, sample: 1 if turn >= row else sample) as player:
        first = feeder()
        trained, checkpoints = [], [first.checkpoint()]
        for batch in first.batches(2, timeout=30):
            trained.append(names(batch))
            store.acknowledge(batch)
            checkpoints.append(first.checkpoint())
        expected = sorted(set(every(6, 3)) - {"epoch-1-row-0", "epoch-2-row-0", "epoch-2-row-1"})
        assert flat(trained) == expected
        for step in (len(trained), 5, 3, 0):
            resumed = feeder(checkpoint=checkpoints[step])
            assert flat(trained[:step] + train(store, resumed, 2)) == expected
            assert resumed.skipped_rows == [0, 1]
    assert len(added(store, player.job)) == len(expected)


@pytest.mark.heavy
def test_a_resume_may_have_more_epochs_and_gets_the_batch_that_was_held(store, url):
    with playing(url) as player:
        next(TaskFeeder(store, player.job, "t", rows(2), in_flight=2).batches(2, timeout=30))
        feeder = TaskFeeder(store, player.job, "t", rows(2), in_flight=2)
        next(feeder.batches(2, timeout=30))
        longer = TaskFeeder(store, player.job, "t", rows(2), in_flight=3, epochs=2, checkpoint=feeder.checkpoint())
        assert flat(train(store, longer, 3)) == every(2, 2)
        with pytest.raises(RollyardError, match="already trained on 4 groups; pass the checkpoint"):
            TaskFeeder(store, player.job, "t", rows(2), in_flight=2)


@pytest.mark.heavy
def test_a_stale_group_is_run_again_even_at_the_very_end(store, url):
    with playing(url, calls_model=True, samplesPerTask=1) as player:
        feeder = TaskFeeder(store, player.job, "t", rows(3), in_flight=3)
        trained = []
        for version, batch in enumerate(feeder.batches(2, max_staleness=0, timeout=30), 1):
            assert {group.rollouts[0].policy_version for group in batch.groups} == {version - 1}
            store.wait_for_rollouts([rollout.id for rollout in added(store, player.job)], timeout=30)
            with store.updating_weights(player.model, version=version):
                trained.append(names(batch))
            store.acknowledge(batch)
    assert (flat(trained), player.turns.total()) == (every(3, 1), 4)


@pytest.mark.heavy
def test_a_group_that_was_rolled_back_is_run_again_whatever_rerun_says(store, url):
    with playing(url, calls_model=True, samplesPerTask=1) as player:
        with store.updating_weights(player.model, version=1):
            feeder = TaskFeeder(store, player.job, "t", rows(1), in_flight=1)
        store.release(next(feeder.batches(1, timeout=30)))
        with store.updating_weights(player.model, version=0, rolled_back=True):
            pass
        assert train(store, feeder, 1, rerun=[]) == [every(1, 1)]
    assert store.get_job(player.job).consumers["t"].rerun == {"rolled_back": 1}


def test_a_trainer_that_does_not_acknowledge_is_told_so(store, url):
    with playing(url) as player, pytest.raises(RollyardError, match=r"4 groups are not acknowledged.*in_flight=5"):
        list(TaskFeeder(store, player.job, "t", rows(9), in_flight=5).batches(2, timeout=30))


def test_a_cancelled_job_does_not_pass_for_the_end_of_training(store, url):
    with playing(url) as player:
        batches = TaskFeeder(store, player.job, "t", rows(2), in_flight=2).batches(1, timeout=30)
        store.acknowledge(next(batches))
    store.cancel_job(player.job)
    with pytest.raises(RollyardError, match="has ended as Cancelled"):
        next(batches)


def test_a_task_keeps_its_own_id_or_that_of_its_id_field(store, url):
    with playing(url, tasks={"idField": "n"}) as player:
        feeder = TaskFeeder(store, player.job, "t", (Task(input={"n": 5}, task_id="a"), {"n": 7}), in_flight=2)
        assert sorted(group.task_id for group in next(feeder.batches(2, timeout=30)).groups) == ["7", "a"]
        with pytest.raises(RollyardError, match=r"row 1: field 'n', which tasks\.idField names, is missing"):
            TaskFeeder(store, player.job, "t", [{"n": 1}, {}], in_flight=2)


@pytest.mark.heavy
@pytest.mark.long
def test_a_hugging_face_dataset_is_the_same_as_a_list_of_its_rows(store, url):
    from datasets import Dataset, DatasetDict

    dataset = Dataset.from_list(rows(5))
    with playing(url) as player:
        checkpoint = TaskFeeder(store, player.job, "t", rows(5), in_flight=4, epochs=2).checkpoint()
        feeder = TaskFeeder(store, player.job, "t", dataset, in_flight=4, epochs=2, checkpoint=checkpoint)
        assert flat(train(store, feeder, 4)) == every(5, 2)
    assert Counter(rollout.input["n"] for rollout in added(store, player.job)) == dict.fromkeys(range(5), 2)
    for other in (DatasetDict(train=dataset), dataset.to_iterable_dataset()):
        with pytest.raises(RollyardError, match="one split of a Dataset"):
            TaskFeeder(store, player.job, "t", other, in_flight=4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "made with seed=0, not 1"),
        ({"rows": rows(4)}, "another data set.*rows=3, not 4"),
        ({"rows": rows(3)[::-1]}, "another data set, or its rows in another order"),
        ({"samples": 3}, "samples=1, not 3"),
        ({"skip_solved_after": 2}, "skip_solved_after=None, not 2"),
        ({"consumer": "u"}, "consumer t, not u"),
        ({"checkpoint": ""}, r"the text that TaskFeeder.checkpoint\(\) gave"),
        ({"checkpoint": {}}, r"the text that TaskFeeder.checkpoint\(\) gave"),
        ({"rows": []}, "rows is empty"),
        ({"rows": iter(rows(3))}, "not a list_iterator"),
        ({"rows": [{}, "text"]}, "row 1: input"),
        ({"rows": [{"image": object()}]}, "row 0: "),
        ({"rows": [Task(input={}, group_id="g")]}, "row 0 has a group_id"),
        ({"in_flight": 0}, "in_flight must be a whole number"),
        ({"in_flight": 1}, "in_flight=1 would never let 2 groups be ready"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"seed": -1}, "seed: "),
        ({"skip_unsolved_after": 0}, "skip_unsolved_after: "),
        ({"solved_reward": float("nan")}, "solved_reward: "),
    ],
)
def test_mistakes_are_refused_before_any_task_is_added(store, change, message):
    job = store.create_job("refusals", OPEN).job_id
    options = {"consumer": "t", "rows": rows(3), "in_flight": 2}
    options["checkpoint"] = TaskFeeder(store, job, **options).checkpoint()
    with pytest.raises(RollyardError, match=message):
        next(TaskFeeder(store, job, **options | change).batches(2, timeout=0))
    assert store.get_job(job).counts.total == 0


def test_a_checkpoint_of_another_job_or_a_damaged_one_is_refused(store):
    job, other = (store.create_job("damaged", OPEN).job_id for _ in range(2))
    checkpoint = TaskFeeder(store, job, "t", rows(3), in_flight=2).checkpoint()
    with pytest.raises(RollyardError, match=f"made with job {job}, not {other}"):
        TaskFeeder(store, other, "t", rows(3), in_flight=2, checkpoint=checkpoint)
    for damage in ({"streaks": "AAAA"}, {"streaks": "é"}, {"rows_left": 4}):
        fields = json.loads(checkpoint)
        fields["progress"] |= damage
        with pytest.raises(RollyardError, match="damaged"):
            TaskFeeder(store, job, "t", rows(3), in_flight=2, checkpoint=json.dumps(fields))
