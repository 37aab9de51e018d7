"""The cache and the real client, against a scripted API server."""

import asyncio
import json

import pytest
from aiohttp import web
from kubernetes.aio.client import Configuration

from rollyard.kube import api
from rollyard.kube.login import Credentials, Login
from rollyard_operator import pod_cache
from rollyard_operator.pod_cache import PodCache
from rollyard_operator.pod_parts import JOB_ID_LABEL

EXPIRED = {"code": 410, "reason": "Expired", "message": "too old"}


def pod(name, *, uid=None, version="1", phase="Pending"):
    metadata = {"name": name, "namespace": "home", "uid": uid or name, "resourceVersion": version}
    metadata |= {"labels": {JOB_ID_LABEL: "job"}, "annotations": {"rollyard.dev/input": "x" * 200_000}}
    return {"metadata": metadata, "spec": {}, "status": {"phase": phase}}


async def until(check):
    async with asyncio.timeout(20):
        while not check():
            await asyncio.sleep(0.005)


class Scene:
    def __init__(self):
        self.pods, self.version, self.events = [], "1", asyncio.Queue()
        self.pages, self.watched_from, self.expired_pages = 0, [], 0
        self.seen, self.changes = {}, []
        self.before_replying = None

    def follower(self, changed, *, gone):
        name = changed["metadata"]["name"]
        self.changes.append((changed["metadata"]["uid"], gone))
        self.seen[name] = changed
        if gone:
            del self.seen[name]

    async def handle(self, request):
        if "watch" in request.query:
            return await self._watch(request)
        if hook := self.before_replying:
            self.before_replying = None
            await hook()
        if request.method == "POST":
            return web.json_response(await request.json())
        self.pages += 1
        start = int(request.query.get("continue", 0))
        if start and self.expired_pages:
            self.expired_pages -= 1
            return web.json_response(EXPIRED, status=410)
        end = start + int(request.query["limit"])
        metadata = {"resourceVersion": self.version, "continue": str(end) if end < len(self.pods) else ""}
        return web.json_response({"metadata": metadata, "items": self.pods[start:end]})

    async def _watch(self, request):
        self.watched_from.append(request.query["resourceVersion"])
        response = web.StreamResponse()
        await response.prepare(request)
        while event := await self.events.get():
            await response.write(json.dumps({"type": event[0], "object": event[1]}).encode() + b"\n")
            if event[0] == "ERROR":
                break
        return response


@pytest.fixture
async def scene(monkeypatch):
    monkeypatch.setattr(api, "_PAGE_SIZE", 2)
    monkeypatch.setattr(pod_cache, "_RETRY_SECONDS", 0.01)
    scene = Scene()
    server = web.ServerRunner(web.Server(scene.handle, handler_cancellation=True))
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    cluster = api.Cluster(Login(Credentials(Configuration(host=f"http://127.0.0.1:{server.addresses[0][1]}"))), "home")
    scene.cache = PodCache(cluster, ["home"])
    scene.cache.follow(JOB_ID_LABEL, "job", scene.follower)
    tasks = []
    scene.run = lambda: tasks.append(asyncio.create_task(scene.cache.run()))
    yield scene
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await cluster.close()
    await server.cleanup()


async def test_a_list_comes_in_pages_and_starts_again_when_one_has_expired(scene):
    scene.pods, scene.expired_pages = [pod(name) for name in "abcde"], 1
    await scene.cache.ensure_listed("home")
    assert (list(scene.seen), scene.pages) == (list("abcde"), 2 + 3)
    assert len(json.dumps(scene.seen["a"])) < 1000


async def test_a_watch_that_ends_goes_on_from_its_last_version_with_no_list(scene):
    scene.run()
    for event in [("ADDED", pod("a", version="2")), ("BOOKMARK", {"metadata": {"resourceVersion": "7"}}), None]:
        scene.events.put_nowait(event)
    await until(lambda: len(scene.watched_from) == 2)
    assert (scene.watched_from, scene.pages, list(scene.seen)) == (["1", "7"], 1, ["a"])


async def test_an_expired_watch_is_made_up_for_and_only_what_changed_is_told(scene):
    scene.pods = [pod(name) for name in ("same", "ended", "gone", "replaced")]
    scene.run()
    await until(lambda: scene.watched_from)
    scene.pods = [pod("same", version="8"), pod("ended", phase="Failed"), pod("replaced", uid="second")]
    scene.version, scene.changes = "9", []
    scene.events.put_nowait(("ERROR", EXPIRED))
    await until(lambda: scene.watched_from == ["1", "9"])
    assert scene.changes == [("ended", False), ("replaced", True), ("second", False), ("gone", True)]


async def test_a_resync_finds_what_a_watch_missed(scene, monkeypatch):
    monkeypatch.setattr(pod_cache, "RESYNC_SECONDS", 0)
    scene.run()
    await until(lambda: scene.watched_from)
    scene.pods = [pod("missed")]
    scene.events.put_nowait(None)
    await until(lambda: "missed" in scene.seen)


async def test_a_pod_that_is_created_during_a_list_is_kept(scene):
    scene.before_replying = lambda: scene.cache.create(pod("new"))
    await scene.cache.ensure_listed()
    assert list(scene.seen) == ["new"]


async def test_a_late_reply_does_not_bring_back_a_pod_that_has_gone(scene):
    async def come_and_go():
        for kind in ("ADDED", "DELETED"):
            scene.events.put_nowait((kind, pod("brief")))
        await until(lambda: len(scene.changes) == 2)

    scene.run()
    await until(lambda: scene.watched_from)
    scene.before_replying = come_and_go
    await scene.cache.create(pod("brief"))
    assert not scene.seen
