"""The build script on Harbor tasks, against a stand-in for Docker."""

import os
import subprocess
import sys
from pathlib import Path

from rollyard.schemas.spec import JobSpec
from rollyard.tasks.harbor.reader import read_harbor_tasks
from tests.support.harbor import write_task

SCRIPT = Path(__file__).parents[2] / "scripts/build_images.sh"
DOCKER = '#!/bin/sh\n[ "$1" = build ] || exit 0\necho "$3 $6" >>"$CALLS"\n! grep -q BROKEN "$5"\n'


def test_each_environment_is_built_once_under_the_name_that_a_job_gives_it(tmp_path):
    tasks = tmp_path / "my tasks"
    write_task(tasks / "broken", files={"environment/Dockerfile": "BROKEN"})
    write_task(tasks / "one", files={"Dockerfile": "FROM a\nCOPY tests /tests"})
    write_task(tasks / "prebuilt", 'environment.docker_image = "theirs"', {"environment/Dockerfile": "FROM other"})
    write_task(tasks / "same-as-one")
    docker, calls = tmp_path / "docker", tmp_path / "calls"
    docker.write_text(DOCKER)
    docker.chmod(0o755)

    def build(*arguments):
        calls.write_text("")
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CALLS": str(calls), "PYTHON": sys.executable}
        command = [SCRIPT, "--target=docker", *arguments]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        _platform, *built = calls.read_text().splitlines()
        return done, built

    def expected(names, **options):
        spec = JobSpec.model_validate({"tasks": {"harbor": ".", "oracle": True, "harborOptions": options}})
        images = {task.task_id: task.input["harbor"]["container"]["image"] for task in read_harbor_tasks(tasks, spec)}
        return [f"{images[name]} {tasks.resolve() / name}/environment" for name in names]

    done, built = build("./my tasks", "--repository", "example.com/set", "--force-build")
    assert built == expected(["broken", "one", "prebuilt"], repository="example.com/set", forceBuild=True)
    assert done.returncode == 1
    assert done.stderr.endswith("my tasks/broken/environment\n")

    done, built = build("./my tasks/one")
    assert (done.returncode, built) == (0, expected(["one"]))
