"""Two teams whose only rights are Kubernetes' own roles, each in its own namespace."""

import json
import os
import re
import subprocess
import sys
import urllib.error
import urllib.request
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.cluster import CHART, Release, chosen_context, eventually, installed, manifest, remove

pytestmark = [pytest.mark.e2e, pytest.mark.long, pytest.mark.timeout(900)]

# Its tokens end when the Secret `session` is replaced, and it does not say when that will be.
PLUGIN = """#!/bin/sh
token=$({kubectl} create token {account} --bound-object-kind Secret --bound-object-name session) || exit 1
echo '{{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {{"token": "'$token'"}}}}'
"""
TRAINER = """
import sys
from rollyard import RolloutStore, RollyardError

with RolloutStore.connect(sys.argv[1]) as store:
    print(store.create_job("from-a-pod", {"tasks": {"keepOpen": True}, "config": {"command": ["true"]}}).namespace)
with RolloutStore.connect(sys.argv[1], namespace=sys.argv[2]) as store:
    try:
        store.list_jobs()
    except RollyardError as error:
        print(error.code)
"""
WAITER = """
import sys
from rollyard import RolloutStore, cluster_server

context, namespace = sys.argv[1:]
with cluster_server(context, namespace) as (url, key), RolloutStore.connect(url, key=key, namespace=namespace) as store:
    print(store.get_job("slow").phase, flush=True)
    print(store.wait_for_job("slow").phase)
"""


@pytest.fixture(scope="module")
def teams():
    teams = [Release(chosen_context(), f"rollyard-e2e-{uuid.uuid4().hex[:6]}") for _ in range(2)]
    with ExitStack() as held:
        for team in teams:
            team.kubectl("create", "namespace", team.namespace)
            held.callback(remove, team)
            items = [{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "session"}}]
            for role in ("view", "edit", "admin"):
                items += account_with(role, team.namespace)
            team.create(*items)
        yield teams


def account_with(role, namespace):
    binding = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "RoleBinding",
        "metadata": {"name": role},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
        "subjects": [{"kind": "ServiceAccount", "name": role, "namespace": namespace}],
    }
    return [{"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": role}}, binding]


@pytest.fixture(scope="module")
def platform(teams):
    watched = ",".join(team.namespace for team in teams)
    values = "kubernetesIdentity.enabled=true,aggregatedRoles.enabled=true,stubModel.enabled=false"
    with ExitStack() as held:
        # Deleting the release's namespace would leave its cluster-wide objects.
        def remove_afterwards(release):
            held.callback(remove_cluster_wide_objects, release)

        options = ["--set", values, "--set", f"operator.extraNamespaces={{{watched}}}"]
        yield held.enter_context(installed(*options, adjust=remove_afterwards))


def remove_cluster_wide_objects(release):
    def is_own(item):
        return item["metadata"].get("annotations", {}).get("meta.helm.sh/release-namespace") == release.namespace

    kinds = "clusterroles,clusterrolebindings,roles,rolebindings,configmaps"
    public = Release(release.context, "kube-public")
    own = list(filter(is_own, public.get(kinds, "-l", "app.kubernetes.io/name=rollyard")["items"]))
    public.kubectl("delete", "-f", "-", stdin={"apiVersion": "v1", "kind": "List", "items": own})


class Person:
    """Has a kubeconfig with a credential plugin."""

    def __init__(self, team, role, folder):
        self.team = team
        self.folder = folder
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("ROLLYARD_")}
        config = json.loads(team.kubectl("config", "view", "--minify", "--flatten", "-o", "json").stdout)
        plugin = folder / f"{team.namespace}-{role}"
        plugin.write_text(PLUGIN.format(kubectl=f"kubectl --context {team.context} -n {team.namespace}", account=role))
        plugin.chmod(0o755)
        own = [{"name": "KUBECONFIG", "value": os.environ.get("KUBECONFIG", "")}]
        command = {"apiVersion": "client.authentication.k8s.io/v1", "command": str(plugin), "env": own}
        config["users"][0]["user"] = {"exec": command | {"interactiveMode": "Never"}}
        plugin.with_suffix(".json").write_text(json.dumps(config))
        self.env["KUBECONFIG"] = str(plugin.with_suffix(".json"))

    def running(self, *arguments, namespace=None):
        where = ["--context", self.team.context, "-n", namespace or self.team.namespace]
        return self.started(Path(sys.executable).with_name("rollyard"), *arguments, *where)

    @contextmanager
    def started(self, *command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=self.folder, env=self.env, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, *arguments, namespace=None, fails=False):
        with self.running(*arguments, namespace=namespace) as process:
            output = process.communicate()[0]
        assert bool(process.returncode) == fails, output
        return output

    @contextmanager
    def dashboard(self, job):
        """Gives its URL and its key."""
        with self.running("ui", job) as process:
            line = process.stdout.readline()
            link = re.search(r"(http://\S+)/ui/\S*key=(\S+)", line)
            assert link, line
            yield link.groups()


def ask(url, key, method="GET"):
    request = urllib.request.Request(url, method=method, headers={"authorization": f"Bearer {key}"})
    try:
        with urllib.request.urlopen(request, timeout=60) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()
    except OSError as error:
        return None, error


def test_people_have_the_rights_of_their_roles_in_their_own_namespace(platform, teams, tmp_path):
    ours, theirs = teams
    viewer, editor, admin = (Person(ours, role, tmp_path) for role in ("view", "edit", "admin"))
    (tmp_path / "job.yaml").write_text(json.dumps(manifest("eval", suspend=True, tasks={"inline": [{"n": 1}]})))
    editor.run("submit", "job.yaml")
    viewer.run("export", "eval", "--out", "eval.jsonl")
    assert json.loads((tmp_path / "eval.jsonl").read_text())["input"] == {"n": 1}
    assert "needs the role train" in viewer.run("cancel", "eval", fails=True)
    assert "needs the role admin" in editor.run("key", "list", fails=True)
    admin.run("key", "create", "trainer", "--role", "train")
    assert f"system:serviceaccount:{ours.namespace}:admin" in admin.run("key", "list")

    stranger = Person(theirs, "admin", tmp_path)
    assert "may not list rolloutjobs" in stranger.run("list", namespace=ours.namespace, fails=True)
    job_id = ours.status("eval")["jobId"]
    stranger.run("submit", "job.yaml")
    with stranger.dashboard("eval") as (url, key):
        assert [job["namespace"] for job in json.loads(ask(f"{url}/v1/jobs", key)[1])] == [theirs.namespace]
        assert ask(f"{url}/v1/jobs/{job_id}", key)[0] == 404
    with editor.dashboard("eval") as (url, key):
        assert b'src="main.js"' in ask(f"{url}/ui/", "")[1]
        assert ask(f"{url}/v1/jobs/{job_id}", key)[0] == 200
        assert ask(f"{url}/v1/jobs/{job_id}", "wrong")[0] == 401
        assert ask(f"{url}/v1/jobs/{job_id}/cancel", key, "POST")[0] == 403
        for audience, expected in (("rollyard", 200), ("another", 401)):
            token = ours.kubectl("create", "token", "view", "--audience", audience).stdout.strip()
            assert ask(f"{url}/v1/jobs/{job_id}", token)[0] == expected
    editor.run("delete", "eval", "--yes")


def test_a_trainer_in_a_pod_needs_only_the_url(platform, teams):
    ours, theirs = teams
    command = ["python", "-c", TRAINER, f"http://rollyard-server.{platform.namespace}.svc:8000", theirs.namespace]
    container = {"name": "trainer", "image": platform.platform_image(), "command": command}
    spec = {"serviceAccountName": "edit", "restartPolicy": "Never", "containers": [container]}
    ours.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trainer"}, "spec": spec})
    eventually(lambda: ours.get("pod", "trainer")["status"]["phase"] in ("Succeeded", "Failed"), "the trainer to end")
    log = ours.kubectl("logs", "trainer").stdout
    assert log.split() == [ours.namespace, "forbidden"], log


def test_watch_ui_and_a_program_outlive_their_token_and_an_upgrade(platform, teams, tmp_path):
    def server_pods():
        return set(
            platform.kubectl("get", "pods", "-l", "app.kubernetes.io/component=server", "-o", "name").stdout.split()
        )

    team = teams[0]
    team.create(manifest("slow", suspend=True))
    team.wait("slow", progress="0/1")
    # The team's `admin` account may also read the release's Secret from here on, and so forwards a port.
    platform.create(account_with("admin", team.namespace)[1])
    with ExitStack() as held:
        people = [Person(team, role, tmp_path) for role in ("view", "admin")]
        watches = [held.enter_context(person.running("watch", "slow")) for person in people]
        dashboards = [held.enter_context(person.dashboard("slow")) for person in people]
        waiter = [sys.executable, "-c", WAITER, team.context, team.namespace]
        programs = [held.enter_context(person.started(*waiter)) for person in people]
        assert [program.stdout.readline() for program in programs] == ["Suspended\n"] * 2
        keys = [key for _, key in dashboards]
        assert [ask(f"{dashboards[1][0]}/v1/jobs?namespace={teams[1].namespace}", key)[0] for key in keys] == [401, 200]
        for watch in watches:
            assert "0/1 done" in watch.stdout.readline() or "0/1 done" in watch.stdout.readline()

        old_token = team.kubectl("create", "token", "view", "--bound-object-kind=Secret", "--bound-object-name=session")
        team.kubectl("delete", "secret", "session")
        team.kubectl("create", "secret", "generic", "session")
        old_pods = server_pods()
        platform.helm("upgrade", "rollyard", CHART, "--reuse-values", "--set", "server.podAnnotations.new=pod")
        eventually(lambda: not old_pods & server_pods(), "the old server to go", 300)
        eventually(lambda: ask(f"{dashboards[1][0]}/v1/jobs", old_token.stdout.strip())[0] == 401, "old tokens to end")

        for url, key in dashboards:
            eventually(lambda url=url, key=key: ask(f"{url}/v1/jobs/slow", key)[0] == 200, "the dashboard", 30)
        team.patch("slow", suspend=False)
        for watch in watches + programs:
            output = watch.communicate()[0]
            assert watch.returncode == 0, output
            assert "Complete" in output
