"""The key of a client that was given none."""

import pytest
from aiohttp import web

from rollyard import AsyncRolloutStore, RollyardError
from rollyard.client import credentials


@pytest.fixture(autouse=True)
def token(tmp_path, monkeypatch):
    file = tmp_path / "token"
    file.write_text("first\n")
    monkeypatch.setattr(credentials, "POD_TOKEN", file)
    monkeypatch.setattr(credentials, "_REREAD_SECONDS", 0)
    monkeypatch.delenv("ROLLYARD_ADMIN_KEY", raising=False)
    monkeypatch.delenv("ROLLYARD_KEY_FILE", raising=False)
    return file


@pytest.mark.parametrize("host", ["rollyard-server.rl.svc:8000", "rollyard-server.rl.svc.cluster.local."])
def test_a_pods_token_is_for_a_service_in_the_cluster(host):
    assert credentials.default_key(f"http://{host}").read() == "first"


@pytest.mark.parametrize("host", ["127.0.0.1", "a.svc.example.com", "a.svc@example.com", "example.com/a.svc", "[a.svc"])
def test_and_for_no_other_host(host):
    assert credentials.default_key(f"http://{host}") is None


async def test_a_key_file_is_read_again(token, monkeypatch):
    seen = []

    async def record(request):
        seen.append(request.headers["authorization"].removeprefix("Bearer "))
        return web.json_response([])

    runner = web.ServerRunner(web.Server(record))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("ROLLYARD_KEY_FILE", str(token))
    async with AsyncRolloutStore.connect(f"http://127.0.0.1:{runner.addresses[0][1]}") as store:
        for text in ("first", "second\n", ""):
            token.write_text(text)
            await store.list_jobs()
    await runner.cleanup()
    assert seen == ["first", "second", "second"]


def test_a_missing_key_file_is_named(tmp_path):
    with pytest.raises(RollyardError, match=r"cannot read a key from .*absent: No such file"):
        credentials.KeyFile(tmp_path / "absent").read()
