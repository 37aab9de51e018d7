import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rollyard import Model, RolloutStore, RollyardError
from rollyard.exports import export
from rollyard.local.model import local_model
from rollyard.tasks.jobfile import job_tasks, read_job_file
from tests.support.servers import ADMIN_KEY
from tests.support.tokenizers import stub_folder

POLICY = {"model": {"name": "policy"}}


@pytest.mark.parametrize(
    ("spec", "words", "message"),
    [
        ({"samples": 2}, "run job.yaml", "spec.samples: unknown field"),
        ({"tasks": {"file": "gone.jsonl"}}, "run job.yaml", "gone.jsonl does not exist"),
        ({"config": {"command": ["no-such-program"]}}, "run job.yaml", "'no-such-program' was not found"),
        ({}, "run job.yaml --out nowhere/out.jsonl", "there is no folder"),
        ({}, "run job.yaml --out tasks.jsonl", "would replace"),
        (POLICY, "run job.yaml --model-url localhost", "must be a URL"),
        ({}, "run job.yaml --rezume", "--resume"),
        ({}, "list", "no ./.rollyard and no kubeconfig"),
        ({}, "show j --data-dir typo", "no data directory at typo"),
        ({}, "list --data-dir .", "no data directory at ."),
        ({}, "init .", "already holds job.yaml, tasks.jsonl"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing_behind(shell, spec, words, message):
    shell.write_job(**spec)
    out, err = shell.run(*words.split(), code=2)
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert sorted(path.name for path in shell.folder.iterdir()) == ["job.yaml", "tasks.jsonl"]


@pytest.mark.heavy
def test_the_starter_environment_runs_without_a_warning(shell):
    shell.run("init", "My Env")
    words = "run", "My Env/job.yaml", "--local-model", "stub", "--out", "out.jsonl", "--json"
    out, err = shell.run(*words)
    assert "warning" not in err.lower()
    assert json.loads(out)["name"] == "my-env"
    records = shell.records("out.jsonl")
    assert [(record["task_id"], record["sample"]) for record in records[:3]] == [
        ("add-1", 0),
        ("add-1", 1),
        ("add-2", 0),
    ]
    assert {record["reward"] for record in records} == {0, 1}
    assert all(record["steps"][0]["trainable"] for record in records)


@pytest.mark.heavy
@pytest.mark.long
def test_a_job_with_no_tasks_of_its_own_waits_for_its_trainers_model(shell, shared_server):
    shell.env |= {"ROLLYARD_URL": shared_server.url, "ROLLYARD_ADMIN_KEY": ADMIN_KEY}
    model = {"name": "awaited"}
    shell.write_job(model=model, tasks={"file": "tasks.jsonl", "keepOpen": True})
    assert "'awaited' is not registered" in shell.run("run", "job.yaml", code=2)[1]

    shell.write_job(model=model, tasks={"keepOpen": True})
    run = shell.start("run", "job.yaml")
    assert any("until a trainer adds it" in line for line in run.stderr)
    assert any("takes more tasks" in line for line in run.stderr)
    run.terminate()
    run.communicate()
    with RolloutStore.connect(shared_server.url, key=ADMIN_KEY) as store, socket.socket() as silent:
        # As a trainer that was killed leaves it.
        silent.bind(("127.0.0.1", 0))
        store.add_model(Model(**model, endpoints=[f"http://127.0.0.1:{silent.getsockname()[1]}"]), check=False)
        run = shell.start("run", "job.yaml", "--resume")
        assert any("takes more tasks" in line for line in run.stderr)
        run.terminate()
        run.communicate()

        store.add_tasks("j", [{}])
        assert "cannot reach the model" in shell.run("run", "job.yaml", "--resume", code=2)[1]
        store.delete_job("j")
        store.remove_model("awaited")


@pytest.mark.heavy
def test_ctrl_c_stops_the_agent_and_resume_redoes_no_finished_rollout(shell):
    script = """
        echo "$ROLLYARD_INPUT" >> ran
        case "$ROLLYARD_INPUT" in *slow*) test -f go || { echo $$ > pid; sleep 99; };; esac
    """
    rows = [{"n": "quick"}, {"n": "slow"}]
    shell.write_job(script, rows, parallelism=1)
    run = shell.start("run", "job.yaml", "--out", "out.jsonl")
    pid = shell.folder / "pid"
    while not (pid.exists() and pid.read_text()):
        assert run.poll() is None, run.communicate()
        time.sleep(0.05)
    os.killpg(run.pid, signal.SIGINT)
    resume = shlex.split(run.communicate()[1].splitlines()[-1])
    assert (run.returncode, resume[-1]) == (130, "--resume")
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)

    with RolloutStore.open(shell.folder / ".rollyard"):
        shell.write_job(script, rows, samplesPerTask=2)
        assert "spec.samplesPerTask" in shell.run(*resume[1:], code=2)[1]
        shell.write_job(script, rows[::-1])
        assert "tasks have changed" in shell.run(*resume[1:], code=2)[1]
        shell.write_job(script, rows, parallelism=2)
        (shell.folder / "go").touch()
        shell.run(*resume[1:])
    assert [record["state"] for record in shell.records("out.jsonl")] == ["succeeded"] * 2
    assert [row["n"] for row in shell.records("ran")] == ["quick", "slow", "slow"]


def test_resume_finishes_an_upload_and_rows_arrive_unchanged(shell):
    rows = [{"text": "$(HOME) $$ \"'\n🙂", "n": 2**70}, {"text": "x" * 2**20}]
    shell.write_job('{ cat "$ROLLYARD_INPUT_FILE"; echo; } >> seen', rows, parallelism=1)
    spec = read_job_file(shell.folder / "job.yaml").spec
    with RolloutStore.open(shell.folder / ".rollyard") as store:
        store.create_job("j", spec)
        store.add_tasks("j", [next(job_tasks(shell.folder / "job.yaml", spec))])
        shell.run("run", "job.yaml", "--resume", "--out", "out.jsonl")
    assert [record["input"] for record in shell.records("out.jsonl")] == shell.records("seen") == rows


@pytest.mark.heavy
@pytest.mark.long
def test_a_job_from_submit_to_delete_on_a_running_server(shell):
    shell.env["ROLLYARD_ADMIN_KEY"] = "a-key-for-this-test"
    server = shell.start("serve", "--port", "0", "--data-dir", "data", "--json")
    shell.env["ROLLYARD_URL"] = json.loads(server.stdout.readline())["url"]

    shell.write_job(**POLICY)
    assert "'policy' is not registered" in shell.run("run", "job.yaml", code=2)[1]
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/v1"
        assert url in shell.run("run", "job.yaml", "--model-url", url, code=2)[1]
        shell.run("model", "add", "policy", url, "--no-check")
        assert "cannot reach the model" in shell.run("run", "job.yaml", code=2)[1]
    assert [model["endpoints"] for model in shell.json("model", "list")] == [[url]]

    shell.write_job(r'case "$ROLLYARD_INPUT" in *bad*) printf "\033[2J[red]boom"; exit 3;; esac')
    (shell.folder / "other.csv").write_text("kind\ngood\nbad\n")
    out, _ = shell.run("submit", "job.yaml", "--tasks", "other.csv")
    summary = shell.json(*shlex.split(out.splitlines()[-1])[1:], code=1)
    (failure,) = summary["failures"]
    assert (summary["counts"]["succeeded"], failure["kind"], failure["count"]) == (1, "agent", 1)
    assert r"\x1b[2J[red]boom" in shell.run("show", failure["example"])[0]
    assert [json.loads(line)["state"] for line in shell.run("export", "j")[0].splitlines()] == ["succeeded", "failed"]

    shell.run("submit", "job.yaml")
    assert shell.json("cancel", "j")["phase"] == "Cancelled"
    shell.run("delete", "j")
    assert [job["job_id"] for job in shell.json("list")] == [summary["job_id"]]


@pytest.mark.heavy
@pytest.mark.long
def test_a_tokenizer_is_checked_and_its_relative_folder_reaches_the_server(shell):
    folder = stub_folder(shell.folder)
    with local_model("stub", shell.folder) as url, RolloutStore.open(shell.folder / ".rollyard"):
        add = ("model", "add", "policy", url)
        assert "not a folder on the server" in shell.run(*add, "--tokenizer", "./missing", code=2)[1]
        assert "takes token ids" in shell.run(*add, "--tokenizer", folder.name, "--engine", "openai", code=2)[1]
        shell.run(*add, "--adapter", "lora", "--routed-experts", "--no-check")
        assert shell.run("model", "list")[0].splitlines()[1].split() == ["policy", "vllm", "-", "lora", "yes", url]
        shell.run(*add)
        shell.write_job(**POLICY)
        shell.run("run", "job.yaml", "--model-url", url, "--tokenizer", folder.name)
        assert [model["tokenizer"] for model in shell.json("model", "list")] == [str(folder)]


def test_a_failed_export_leaves_the_old_file(tmp_path):
    def write(_, file):
        file.write(b"half")
        raise RollyardError("the server went away")

    (tmp_path / "out").write_text("old")
    with pytest.raises(RollyardError, match="went away"):
        export([], tmp_path / "out", write)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "old")]


@pytest.mark.heavy
@pytest.mark.timeout(600)
@pytest.mark.long
def test_init_and_run_from_a_wheel_in_a_fresh_environment(shell):
    def call(*words):
        subprocess.run(words, cwd=shell.folder, env=shell.env, check=True)

    shell.env.pop("PYTHONPATH", None)
    call(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", Path(__file__).parents[2])
    call(sys.executable, "-m", "venv", "venv")
    call("venv/bin/pip", "install", "--quiet", "--no-compile", *shell.folder.glob("dist/*.whl"))
    call("venv/bin/rollyard", "init", "env")
    call("venv/bin/rollyard", "run", "env/job.yaml", "--local-model", "stub", "--out", "out.jsonl")
    assert [record["state"] for record in shell.records("out.jsonl")] == ["succeeded"] * 8
