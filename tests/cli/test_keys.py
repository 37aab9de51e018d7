"""A team at the command line, with its own key and no -n."""

import asyncio
import json
import urllib.request
import uuid

import pytest

from rollyard import RolloutStore, RollyardError
from rollyard.cli.server import Server
from tests.support.jobs import http
from tests.support.servers import ADMIN_KEY


def use_a_new_key(shell, url):
    namespace = f"team-{uuid.uuid4().hex}"
    shell.env |= {"ROLLYARD_URL": url, "ROLLYARD_ADMIN_KEY": ADMIN_KEY}
    key, _ = shell.run("key", "create", "ada", "--role", "admin", "-n", namespace, "--url", url)
    shell.env["ROLLYARD_ADMIN_KEY"] = key.strip()
    return namespace, key.strip()


def test_a_namespace_that_overrules_the_url_says_so(monkeypatch, capsys):
    monkeypatch.setenv("ROLLYARD_URL", "http://127.0.0.1:8000")
    assert Server.choose(namespace="team-a").is_cluster
    assert "add --url" in capsys.readouterr().err


@pytest.mark.heavy
@pytest.mark.long
def test_a_key_is_made_listed_viewed_with_and_revoked(shell, shared_server, tmp_path):
    namespace, key = use_a_new_key(shell, shared_server.url)
    assert shell.run("key", "list")[0].splitlines()[1].split()[:3] == ["ada", namespace, "admin"]
    link = shell.json("ui", "--no-open")["url"]
    assert key.partition(".")[2] not in link
    headers = {"authorization": f"Bearer {link.partition('?key=')[2]}"}
    with urllib.request.urlopen(urllib.request.Request(f"{shared_server.url}/v1/jobs", headers=headers)) as reply:
        assert json.load(reply) == []
    (tmp_path / "key").write_text(key + "\n")
    shell.env |= {"ROLLYARD_ADMIN_KEY": "", "ROLLYARD_KEY_FILE": str(tmp_path / "key")}
    assert shell.json("ui", "--no-open")["url"] == link
    # The server takes this one, as it does a token of Kubernetes', and takes nothing that is derived from it.
    shell.env["ROLLYARD_ADMIN_KEY"] = link.partition("?key=")[2]
    assert "use a team's key" in shell.run("ui", "--no-open", code=2)[1]
    shell.env["ROLLYARD_ADMIN_KEY"] = key
    shell.run("key", "revoke", key)
    assert "revoked" in shell.run("list", code=2)[1]


@pytest.mark.heavy
@pytest.mark.long
def test_every_command_works_with_a_train_key(shell, shared_server):
    namespace, _ = use_a_new_key(shell, shared_server.url)
    shell.env["ROLLYARD_ADMIN_KEY"] = shell.json("key", "create", "trainer", "--role", "train")["key"]
    with RolloutStore.connect(shared_server.url, key=ADMIN_KEY, namespace="another-team") as theirs:
        other = theirs.create_job("j", {"config": {"command": ["agent"]}, "tasks": {"keepOpen": True}})
        verifier = {"command": ["sh", "-c", """echo '{"reward": 1}' > $ROLLYARD_RESULT_FILE"""]}
        script = 'test -z "$ROLLYARD_ADMIN_KEY" && grep -q good $ROLLYARD_INPUT_FILE'
        shell.write_job(script, [{"q": "good"}, {"q": "bad"}], model={"name": "teams-own"}, verifier=verifier)
        shell.run("run", "job.yaml", "--local-model", "stub", code=1)
        assert "teams-own" not in shell.run("model", "list")[0]
        [job] = shell.json("list")
        assert (job["namespace"], job["counts"]["succeeded"]) == (namespace, 1)
        shell.run("show", "j")
        shell.run("show", f"{job['job_id']}.0")
        shell.run("watch", "j", code=1)
        shell.run("logs", "j")
        assert len(shell.run("export", "j")[0].splitlines()) == 2
        shell.run("retry", "j")
        shell.run("run", "job.yaml", "--resume", "--local-model", "stub", code=1)
        shell.run("rescore", job["job_id"], "job.yaml")
        shell.write_job(verifier=verifier)
        shell.run("doctor", "job.yaml")
        shell.run("submit", "job.yaml")
        shell.run("cancel", "j")
        shell.run("delete", "j")
        assert "needs the role admin" in shell.run("key", "list", code=2)[1]
        assert theirs.get_job("j") == other
        theirs.delete_job("j")


@pytest.mark.heavy
@pytest.mark.long
def test_a_data_directorys_sandboxes_are_not_for_a_teams_job(tmp_path):
    spec = {"config": {"command": ["agent"]}, "tasks": {"keepOpen": True}, "sandboxes": {"images": ["a"]}}
    with RolloutStore.open(tmp_path) as admin:
        key = admin.create_key("a", role="train", namespace="team-a").key
        url = admin._store._transport.url
        with RolloutStore.connect(url, key=key) as team, pytest.raises(RollyardError, match="as its own user"):
            team.create_job("j", spec)
        # Each of these leads to an attempt's token, which starts a sandbox.
        job = f"{url}/v1/jobs/{admin.create_job('j', spec, namespace='team-a').job_id}"
        lease = {"id": uuid.uuid4().hex, "limit": 1}
        for method, leaf, body in (
            ("POST", "leases", lease),
            ("GET", "leases", None),
            ("POST", "keys", {"scope": "agent"}),
        ):
            assert asyncio.run(http(method, f"{job}/{leaf}", key, body))[0] == 403
