"""A kubeconfig's credentials are renewed, here by a real credential plugin."""

import asyncio
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from rollyard.kube import login
from rollyard.kube.api import from_kubeconfig
from rollyard.schemas.errors import ErrorCode, RollyardError


@pytest.fixture
async def cluster(api_server):
    api_server.objects["/thing"] = {"found": True}
    (api_server.folder / "tell").write_text(f"{datetime.now(UTC) + timedelta(seconds=100):%FT%TZ}")
    cluster = await from_kubeconfig(None, None)
    await cluster.get("/thing")
    yield cluster
    await cluster.close()


@pytest.mark.parametrize(("seconds_later", "runs"), [(70, 1), (90, 2)])
async def test_a_token_is_renewed_shortly_before_it_expires(api_server, cluster, monkeypatch, seconds_later, runs):
    monkeypatch.setattr(login, "time", SimpleNamespace(time=lambda: time.time() + seconds_later))
    await cluster.get("/thing")
    assert api_server.runs == len(set(api_server.tokens)) == runs


async def test_callers_whose_token_is_refused_share_one_run_of_the_plugin(api_server, cluster):
    api_server.revoke()
    assert await asyncio.gather(*(cluster.get("/thing") for _ in range(10))) == [{"found": True}] * 10
    assert api_server.runs == 2


async def test_a_plugin_that_fails_is_an_outage_and_nothing_is_sent_without_a_token(api_server, cluster):
    api_server.revoke()
    (api_server.folder / "broken").touch()
    with pytest.raises(RollyardError, match="credential plugin failed") as caught:
        await cluster.get("/thing")
    assert caught.value.code == ErrorCode.UNAVAILABLE
    (api_server.folder / "broken").unlink()
    assert await cluster.get("/thing")
    assert all(api_server.tokens)


async def test_a_token_that_cannot_be_renewed_is_sent_once(api_server):
    api_server.write_kubeconfig({"token": "old-1"})
    cluster = await from_kubeconfig(None, None)
    with pytest.raises(RollyardError, match="log in to the cluster again"):
        await cluster.get("/thing")
    await cluster.close()
    assert api_server.tokens == ["old-1"]


async def test_a_change_of_the_current_context_is_not_followed(api_server, cluster):
    api_server.revoke()
    api_server.write_kubeconfig(current="other")
    await cluster.get("/thing")
    assert api_server.tokens[-1].startswith("2-")


async def test_the_token_of_another_cluster_is_not_sent(api_server, cluster):
    api_server.revoke()
    api_server.write_kubeconfig(url=api_server.url + "/elsewhere")
    with pytest.raises(RollyardError, match="now leads to"):
        await cluster.get("/thing")
    assert len(set(api_server.tokens)) == 1
