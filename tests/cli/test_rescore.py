import json
import signal

import pytest

from rollyard import RolloutStore, RollyardError
from rollyard.cli.rescore_spec import check_same_tasks, read_rescore_file, rescoring_of
from tests.support.servers import ADMIN_KEY, eventually

AGENT = """
echo ran >> agents; grep -q secret "$ROLLYARD_INPUT_FILE" && exit 9; grep -q broken "$ROLLYARD_INPUT_FILE" && exit 1
echo "$ROLLYARD_SAMPLE" > "$ROLLYARD_ARTIFACTS/work"; echo '{"reward": 1}' > "$ROLLYARD_RESULT_FILE"
"""
SCORE = """
grep -q secret "$ROLLYARD_INPUT_FILE" || exit 9
echo "{\\"reward\\": $(cat "$ROLLYARD_ARTIFACTS/work")}" > "$ROLLYARD_RESULT_FILE"
"""
VERIFIER = {"command": ["grade"]}
ROWS = [{"n": 1, "big": 2**70, "half": 0.5}, {"n": 2}]


def write(folder, name="new", **spec):
    job = {"apiVersion": "rollyard.dev/v1alpha1", "kind": "RolloutJob", "metadata": {"name": name}, "spec": spec}
    (folder / "new.yaml").write_text(json.dumps(job))
    return folder / "new.yaml"


def run_old_job(shell, rows, code=0):
    config = {"command": ["sh", "-c", AGENT], "maxAttempts": 1, "artifacts": ["work"]}
    shell.write_job(rows=rows, config=config, samplesPerTask=3, tasks={"file": "tasks.jsonl", "hiddenFields": ["key"]})
    return shell.json("run", "job.yaml", code=code)["job_id"]


@pytest.mark.heavy
@pytest.mark.long
def test_a_job_is_scored_again_and_compared(shell):
    old = run_old_job(shell, [{"key": "secret"}, {"key": "secret", "broken": True}], code=1)
    write(shell.folder, verifier={"command": ["sh", "-c", SCORE]})
    out, _ = shell.run("rescore", "j", "new.yaml")
    assert "3 rollouts: mean 1 before, 1 now" in out
    assert "1 higher, 1 lower, 1 the same" in out
    assert (shell.folder / "agents").read_text().count("ran") == 6
    assert "runs no agent" in shell.run("retry", "new", code=2)[1]
    shell.run("delete", "j")
    assert old in shell.run("show", "new")[0]
    shell.run("export", "new", "--out", "new.jsonl")
    assert [each["reward"] for each in shell.records("new.jsonl")] == [0, 1, 2, None, None, None]
    assert shell.json("rescore", "j", "new.yaml", "--resume")["comparison"] is None
    script = f'test "$ROLLYARD_SAMPLE" = 2 && exit 1\n{SCORE}'
    write(shell.folder, "faulty", verifier={"command": ["sh", "-c", script], "maxAttempts": 1})
    assert shell.json("rescore", "new", "new.yaml", code=1)["rewarded"] == 2


@pytest.mark.heavy
@pytest.mark.long
@pytest.mark.parametrize("name", ["new", "j"])
def test_an_interrupted_rescoring_goes_on_only_when_asked_to(shell, name):
    old = run_old_job(shell, [{"key": "secret"}])
    script = f'echo >> verifiers; test "$ROLLYARD_SAMPLE" = 0 || test -e go || sleep 100\n{SCORE}'
    write(shell.folder, name, verifier={"command": ["sh", "-c", script]}, parallelism=1)
    assert "no rescoring of j" in shell.run("rescore", "j", "new.yaml", "--resume", code=2)[1]
    process = shell.start("rescore", "j", "new.yaml")
    started = shell.folder / "verifiers"
    eventually(lambda: started.exists() and len(started.read_text()) == 2, seconds=90)
    process.send_signal(signal.SIGINT)
    assert "rollyard rescore j new.yaml --resume" in process.communicate()[1]
    assert process.returncode == 130
    (shell.folder / "go").touch()

    write(shell.folder, name, verifier={"command": ["true"]})
    assert "changed in spec.verifier.command" in shell.run("rescore", "j", "new.yaml", "--resume", code=2)[1]
    write(shell.folder, name, verifier={"command": ["sh", "-c", script]})
    job = shell.json("rescore", "j", "new.yaml", "--resume")
    assert (job["spec"]["rescoreOf"], job["comparison"]["same"], job["rewarded"]) == (old, 1, 3)
    assert (len(started.read_text()), len(shell.json("list"))) == (4, 2)
    assert shell.json("rescore", old, "new.yaml")["job_id"] != job["job_id"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({}, "has no spec.verifier"),
        ({"verifier": VERIFIER | {"sameContainer": True}}, "containers are gone"),
        ({"tasks": {"harbor": "tasks"}}, "remove tasks.harbor"),
        ({"verifier": VERIFIER, "tasks": 3}, "spec.tasks"),
    ],
)
def test_a_file_that_cannot_score_stored_episodes_is_refused(tmp_path, spec, message):
    with pytest.raises(RollyardError, match=message):
        read_rescore_file(write(tmp_path, **spec))


@pytest.fixture
def store(shared_server):
    with RolloutStore.connect(shared_server.url, key=ADMIN_KEY) as store:
        yield store


def test_the_episodes_are_described_by_the_old_job_and_the_verifier_by_the_file(store, tmp_path):
    was = {
        "config": {"command": ["agent"], "artifacts": ["patch"], "workspace": "old"},
        "tasks": {"keepOpen": True, "imageField": "image"},
        "model": {"name": "policy"},
        "samplesPerTask": 4,
    }
    old = store.create_job("described", was)

    def spec_for(on_cluster=True, **spec):
        path = write(tmp_path, **{"verifier": VERIFIER} | spec)
        return rescoring_of(old, read_rescore_file(path), path, on_cluster=on_cluster).spec

    spec = spec_for(model={"name": "other"}, auxiliaryModels=[{"name": "policy"}], config={"workspace": "new"})
    assert (spec.model.name, spec.samples_per_task, spec.config.workspace) == ("policy", 4, "new")
    assert (spec.stages, spec.model_names, spec.tasks.image_field) == (["verifier"], [], "image")
    assert spec_for(on_cluster=False).tasks.image_field is None
    spec = spec_for(verifier=VERIFIER | {"image": "grader"}, isolation="Process")
    assert (spec.image, spec.tasks.image_field) == ("grader", None)
    with pytest.raises(RollyardError, match="names log, which job described did not ask"):
        spec_for(config={"artifacts": ["patch", "log"]})


def test_tasks_that_are_not_the_stored_ones_are_refused(store, tmp_path, capsys):
    old = store.create_job("compared", {"config": {"command": ["agent"]}, "tasks": {"keepOpen": True}})
    store.add_tasks(old.job_id, ROWS)

    def check(**tasks):
        path = write(tmp_path, verifier=VERIFIER, tasks=tasks)
        check_same_tasks(store, old, read_rescore_file(path), path)

    check()
    check(inline=ROWS[::-1])
    with pytest.raises(RollyardError, match="1 of its rows are new or changed, such as task 1"):
        check(inline=[ROWS[0], {"n": 3}])
    with pytest.raises(RollyardError, match="lacks 1 of the job's rows"):
        check(inline=ROWS, limit=1)
    check(file="only-in-the-image.jsonl")
    assert "could not be compared" in capsys.readouterr().err
