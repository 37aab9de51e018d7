import json
import os
import subprocess
import sys

import pytest


class Shell:
    """Runs `rollyard` in a folder of its own, with no cluster in sight."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("ROLLYARD_", "KUBE"))}
        self.env["KUBECONFIG"] = str(folder / "no-kubeconfig")
        self.started = []

    def start(self, *words, stdin=subprocess.DEVNULL):
        command = [sys.executable, "-m", "rollyard", *words]
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.started.append(subprocess.Popen(command, cwd=self.folder, env=self.env, start_new_session=True, **pipes))
        return self.started[-1]

    def run(self, *words, code=0, stdin=subprocess.DEVNULL):
        process = self.start(*words, stdin=stdin)
        out, err = process.communicate()
        assert process.returncode == code, out + err
        assert "Traceback" not in err
        return out, err

    def json(self, *words, code=0):
        return json.loads(self.run(*words, "--json", code=code)[0])

    def write_job(self, script="true", rows=({},), **spec):
        spec = {"config": {"command": ["sh", "-c", script], "maxAttempts": 1}, "tasks": {"file": "tasks.jsonl"}} | spec
        job = {"apiVersion": "rollyard.dev/v1alpha1", "kind": "RolloutJob", "metadata": {"name": "j"}, "spec": spec}
        (self.folder / "job.yaml").write_text(json.dumps(job))
        (self.folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def records(self, name):
        return [json.loads(line) for line in (self.folder / name).read_bytes().splitlines()]


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    for process in shell.started:
        if process.poll() is None:
            process.terminate()
            process.communicate()
