"""A format for training says when it holds rollouts that were not meant for training."""

import pytest

from rollyard import EnvStep, ModelCall, RolloutStore
from rollyard.exports import FORMATS, export
from tests.cli.conftest import Shell
from tests.support.conversations import rollout_of

STEPS = [
    ModelCall(
        request={"messages": [{"role": "user", "content": "a"}]},
        response={"choices": [{"message": {"role": "assistant", "content": "b"}}]},
        prompt_token_ids=[1],
        completion_token_ids=[2],
        logprobs=[-1.0],
        trainable=True,
    ),
    EnvStep(observation=0, action=0, reward=1, next_observation=0),
]
FOR_TRAINING = [
    pytest.param(name, marks=[pytest.mark.heavy] if name.startswith("lance") else [])
    for name in FORMATS
    if not name.startswith(("jsonl", "parquet"))
]


def write(name, path, splits, failed=()):
    rollouts = [rollout_of([], steps=STEPS, id=f"r{n}", split=split) for n, split in enumerate(splits)]
    rollouts += [rollout_of([], steps=STEPS, id="failed", split=split, state="failed") for split in failed]
    return export(rollouts, path, FORMATS[name])


@pytest.mark.parametrize("name", FOR_TRAINING)
def test_every_format_for_training_counts_the_other_splits_that_it_holds(name, tmp_path):
    written = write(name, tmp_path / "mixed", ["train", "test", "validation", "validation"], failed=["validation"])
    assert written.figures["rollouts_in_other_splits"] == {"validation": 2, "test": 1}
    assert written.remarks[:2] == [
        "Rollouts to train on: 4.",
        "Of those, in splits other than train: 3 ('validation' 2, 'test' 1). Pass --split train to leave them out.",
    ]

    written = write(name, tmp_path / "train", ["train"], failed=["validation"])
    assert written.figures["rollouts_in_other_splits"] == {}
    assert "--split" not in " ".join(written.remarks)


def test_many_splits_are_all_counted_and_few_are_named(tmp_path):
    written = write("sft", tmp_path / "out", [f"step-{n}" for n in range(200)])
    assert len(written.figures["rollouts_in_other_splits"]) == 200
    assert ": 200 ('step-0' 1, " in written.remarks[1]
    assert "'step-4' 1, and 195 more)" in written.remarks[1]


@pytest.mark.heavy
@pytest.mark.long
def test_the_flag_that_the_command_names_leaves_them_out(tmp_path):
    shell = Shell(tmp_path)
    agent = "import rollyard; rollyard.run_agent(lambda attempt: attempt.record(rollyard.Event(name='e')) or 1)"
    with RolloutStore.open(tmp_path / ".rollyard") as store:
        store.create_job("j", {"config": {"command": ["python", "-c", agent]}, "tasks": {"keepOpen": True}})
        store.add_tasks("j", [{}])
        store.add_tasks("j", [{}], split="validation")
        store.close_job("j")
        with store.running_here("j", tmp_path):
            store.wait_for_job("j", timeout=60)
        out, err = shell.run("export", "j", "--format", "atif")
        assert (len(out.splitlines()), "1 ('validation' 1). Pass --split train" in err) == (2, True)
        out, err = shell.run("export", "j", "--format", "atif", "--split", "train")
        assert (len(out.splitlines()), "--split" in err) == (1, False)
