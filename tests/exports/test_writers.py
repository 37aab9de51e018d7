import io
import json
import sys
import weakref

import pyarrow.parquet as pq
import pytest

from rollyard import EnvStep, ModelCall, RollyardError
from rollyard.exports import FORMATS, STDOUT, batches, check_writable, export
from tests.support.conversations import rollout_of


def chat(prompt, reply, **fields):
    """Each letter is a message: the assistant's if it is a capital."""
    messages = [{"role": "assistant" if text.isupper() else "user", "content": text} for text in prompt]
    response = {"choices": [{"message": {"role": "assistant", "content": reply, "reasoning": "hm"}}]}
    request = {"messages": messages} | fields.pop("options", {})
    return ModelCall(**{"request": request, "response": response, "trainable": False} | fields)


def episode(*observations, **fields):
    fields = {"action": 0, "reward": 1.0} | fields
    return rollout_of([], steps=[EnvStep(observation=o, next_observation=o, **fields) for o in observations])


def write(name, *rollouts):
    written = FORMATS[name](rollouts, file := io.BytesIO())
    if name in ("rllib", "parquet"):
        return pq.ParquetFile(file), written
    return [json.loads(line) for line in file.getvalue().splitlines()], written


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([chat("a", "B"), chat("x", "Y"), chat("aBc", "D")], ["a B1 c D1", "x Y1"]),
        ([chat("a", "B"), chat("aBc", "D"), chat("aBe", "F")], ["a B1 c D1", "a B0 e F1"]),
        ([chat("a", "B"), chat("a", "C"), chat("aCd", "E")], ["a B1", "a C1 d E1"]),
        ([chat("a", "B"), chat("aBc", "D", options={"tools": [{}]})], ["a B1", "a B0 c D1"]),
        ([chat("aB", "C", options={"continue_final_message": True})], ["a BC1"]),
        ([chat("a", "X", status=400), chat("a", "X", response={}), chat("a", "B")], ["a B1"]),
    ],
    ids=["interleaved", "branch", "sampled-twice", "other-tools", "prefill", "failed"],
)
def test_each_reply_has_weight_in_one_conversation(calls, expected):
    lines, written = write("sft", rollout_of([], steps=calls))
    assert [" ".join(f"{m['content']}{m.get('weight', '')}" for m in line["messages"]) for line in lines] == expected
    assert written.figures["calls_left_out"] == len(calls) - "".join(expected).count("1")

    trajectories, _ = write("atif", rollout_of([], steps=calls))
    steps = [step for trajectory in trajectories for step in trajectory["steps"]]
    assert sum("is_copied_context" in step for step in steps) == "".join(expected).count("0")
    assert not any("metrics" in step for step in steps)


def test_the_step_table_takes_only_what_rllib_can_read(monkeypatch):
    others = [episode("text"), episode([[1], [1, 2]]), episode(1, reward=None)]
    file, written = write("rllib", episode(1, 2, truncated=True), *others, episode(0.5))
    assert file.read()["obs"].to_pylist() == [1, 2, 0.5]
    assert file.read()["eps_id"].to_pylist() == ["r-0", "r-1", "r-0"]
    assert written.figures["rollouts_left_out"] == {"not_numeric": 2, "step_without_reward": 1}
    assert write("rllib")[0].metadata.num_rows == 0
    with pytest.raises(RollyardError, match="shape"):
        write("rllib", episode([1, 2]), episode([1]))

    monkeypatch.setattr(batches, "BATCH_BYTES", 1)
    assert write("rllib", episode([0.5]), episode([1]))[0].read()["obs"].to_pylist() == [[0.5], [1]]
    with pytest.raises(RollyardError, match="record them all as floats"):
        write("rllib", episode([1]), episode([0.5]))


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.heavy] * ("lance" in n)) for n in FORMATS])
def test_rollouts_are_let_go_as_they_are_written(name, tmp_path, monkeypatch):
    def rollouts():
        given = []
        for number in range(6):
            call = chat("a", "B", trainable=True, prompt_token_ids=[1], completion_token_ids=[2], logprobs=[-1])
            rollout = rollout_of([], id=str(number), steps=[call, *episode(1).steps])
            given.append(weakref.ref(rollout))
            yield rollout
            assert sum(ref() is not None for ref in given) <= 2

    monkeypatch.setattr(batches, "BATCH_BYTES", 1)
    assert export(rollouts(), tmp_path / "out", FORMATS[name]).records == (24 if "lance" in name else 6)
    if name in ("parquet", "rllib"):
        assert pq.read_metadata(tmp_path / "out").num_row_groups == 6


def test_a_folder_appears_whole_and_replaces_nothing(tmp_path):
    def cut_off():
        yield episode(1)
        assert not out.exists()
        raise RollyardError("the server went away")

    def overtaken():
        yield episode(1)
        out.mkdir()
        (out / "mine").touch()

    out, tunix = tmp_path / "out", FORMATS["tunix"]
    with pytest.raises(RollyardError, match="went away"):
        export(cut_off(), out, tunix)
    with pytest.raises(RollyardError, match="not empty"):
        export(overtaken(), out, tunix)
    for path, problem in [(out, "in use"), (out / "mine", "it is a file"), (STDOUT, "--out")]:
        with pytest.raises(RollyardError, match=problem):
            check_writable(path, tunix)
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "mine"]

    (out / "mine").unlink()
    out.chmod(0o700)
    export([episode(1)], out, tunix)
    assert ([path.name for path in out.iterdir()], out.stat().st_mode & 0o777) == (["traj_r_0"], 0o700)


def test_a_missing_library_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lance_context", None)
    with pytest.raises(RollyardError, match=r"pip install '\.\[lance\]'"):
        check_writable(tmp_path / "out", FORMATS["lance"])
    assert not any(tmp_path.iterdir())
