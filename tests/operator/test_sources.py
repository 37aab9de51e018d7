"""Loading tasks into a real server, with a cluster that holds one ConfigMap and runs the tasks pod's programs here."""

import io
import shutil
import subprocess
import uuid
from contextlib import redirect_stderr

import pytest

from rollyard import JobSpec, RollyardError
from rollyard.tasks.harbor.reader import read_harbor_tasks
from rollyard_operator.in_pod import upload_tasks
from rollyard_operator.pod_cache import PodCache
from rollyard_operator.pod_parts import FOLDER, Owner
from rollyard_operator.pods import JobPods
from rollyard_operator.problems import CannotRun
from rollyard_operator.settings import Settings
from rollyard_operator.sources import TaskLoader
from tests.support.manual import ROOT
from tests.support.servers import ADMIN_KEY

TABLE = "id,points\na,1\nb,2\nTotal,3\n"
TIME = "2025-01-01T00:00:00+00:00"


class Cluster:
    def __init__(self, folder):
        self._folder = folder
        self._log = io.StringIO()

    async def get(self, path):
        return {"data": {"rows.csv": TABLE}}

    async def create(self, path, body):
        volume = self._folder / "volume"
        volume.mkdir()
        copy, upload = (
            [word.replace("$$", "$").replace(FOLDER, str(volume)) for word in body["spec"][kind][-1]["command"]]
            for kind in ("initContainers", "containers")
        )
        subprocess.run(copy, cwd=self._folder, check=True)
        with redirect_stderr(self._log):
            code = await upload_tasks.main(*upload[3:])
        state = {"terminated": {"exitCode": code, "startedAt": TIME, "finishedAt": TIME}}
        body["metadata"] |= {"uid": "pod", "creationTimestamp": TIME}
        return body | {"status": {"containerStatuses": [{"name": "agent", "state": state}]}}

    async def request(self, *_, **__):
        return self._log.getvalue().encode()


@pytest.fixture
def load(admin, shared_server, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLYARD_URL", shared_server.url)
    monkeypatch.setenv("ROLLYARD_TOKEN", ADMIN_KEY)

    async def load(spec):
        job = await admin.create_job(f"job-{uuid.uuid4().hex[:8]}", spec)
        owner = Owner(job.name, "team", job.job_id)
        cluster = Cluster(tmp_path)
        settings = Settings(url=shared_server.url, admin_key=ADMIN_KEY, platform_image="platform")
        events = []

        async def post(event):
            events.append(event)

        pods = JobPods(cluster, PodCache(cluster, []), owner)
        loader = TaskLoader(owner, settings=settings, cluster=cluster, store=admin, pods=pods, post=post)
        # The first pass over a file only creates the pod.
        await loader.advance(spec)
        assert await loader.advance(spec)
        return [rollout async for rollout in admin.iter_rollouts(job.job_id)], events

    return load


def job(**tasks):
    config = {"command": ["true"], "onFailure": "Verify" if "harbor" in tasks else "Retry"}
    return JobSpec.model_validate({"image": "env", "config": config, "tasks": tasks})


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ({"configMap": {"name": "rows"}}, "ConfigMap rows, rows.csv"),
        ({"file": "data/rows.csv"}, "data/rows.csv"),
        ({"file": "d*/*.csv"}, "d*/*.csv: data/rows.csv"),
    ],
)
async def test_a_warning_about_the_tasks_becomes_an_event(load, tmp_path, source, name):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.csv").write_text(TABLE)
    rollouts, (event,) = await load(job(**source))
    assert len(rollouts) == 3
    assert (event.type, event.reason) == ("Warning", "SuspectTasks")
    assert event.message.startswith(f"{name}: line 4 looks like a row of totals")


@pytest.mark.parametrize("folder", ["tasks", "tasks/write-greeting/tests/.."])
async def test_a_harbor_folder_gives_the_rows_that_it_gives_where_it_lies(load, tmp_path, folder):
    shutil.copytree(ROOT / "examples/harbor/tasks", tmp_path / "tasks")
    environment = tmp_path / "tasks/write-greeting/environment"
    (environment / ".secret").touch(mode=0o700)
    (environment / "link").symlink_to(".secret")
    spec = job(harbor=folder)
    rollouts, _ = await load(spec)
    expected = {task.task_id: task.input for task in read_harbor_tasks((tmp_path / folder).resolve(), spec)}
    assert {rollout.task_id: rollout.input for rollout in rollouts} == expected
    (copy,) = (tmp_path / "volume").rglob(".secret")
    assert copy.stat().st_mode & 0o777 == 0o755


async def test_a_long_list_of_unusable_tasks_keeps_its_head(load, tmp_path):
    for number in range(300):
        (tmp_path / f"tasks/t{number:03}").mkdir(parents=True)
        (tmp_path / f"tasks/t{number:03}/task.toml").write_text("not TOML")
    with pytest.raises(CannotRun, match=r"(?s)tasks: 300 of 300 tasks cannot be run.*t000.*and 294 more"):
        await load(job(harbor="tasks"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "?"}, "not a Harbor task's row: name: is required"),
        ({"name": "a", "instruction": "", "harbor": {"container": {"image": "i"}, "tests": ""}}, "no harbor.solution"),
    ],
)
async def test_the_server_checks_a_harbor_row_that_a_client_sends(admin, row, message):
    made = await admin.create_job(f"job-{uuid.uuid4().hex[:8]}", job(harbor="tasks", oracle=True))
    with pytest.raises(RollyardError, match=message):
        await admin.add_tasks(made.job_id, [row])
