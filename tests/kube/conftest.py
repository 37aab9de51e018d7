"""A stand-in for the API server, and a kubeconfig that leads to it."""

import json
import time

import pytest
from aiohttp import web
from kubernetes.aio.config import kube_config

# Each token holds the time at which it ends. The plugin tells its caller only if there is a file named `tell`.
PLUGIN = """#!/bin/sh
cd "$(dirname "$0")"
test -e broken && exit 1
echo >> runs
end=$(($(date +%s) + 3600))
test -e tell && expiry=", \\"expirationTimestamp\\": \\"$(cat tell)\\""
echo "{\\"apiVersion\\": \\"client.authentication.k8s.io/v1\\", \\"kind\\": \\"ExecCredential\\",
  \\"status\\": {\\"token\\": \\"$(wc -l < runs | tr -d ' ')-$end\\"$expiry}}"
"""


def status(code, message):
    return web.json_response({"kind": "Status", "message": message}, status=code)


class ApiServer:
    def __init__(self, folder):
        self.folder = folder
        self.url = ""
        self.requests = []
        self.revoked = set()
        self.objects = {}
        self.behind_proxy = None

    def write_kubeconfig(self, user=None, current="here", url=None):
        plugin = {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": str(self.folder / "plugin")}}
        config = {
            "current-context": current,
            "clusters": [{"name": "here", "cluster": {"server": url or self.url}}],
            "users": [
                {"name": "here", "user": plugin if user is None else user},
                {"name": "other", "user": {"token": "other-9999999999"}},
            ],
            "contexts": [
                {"name": name, "context": {"cluster": "here", "user": name, "namespace": "team-a"}}
                for name in ("here", "other")
            ],
        }
        (self.folder / "kubeconfig").write_text(json.dumps(config))

    @property
    def runs(self):
        return len((self.folder / "runs").read_text())

    @property
    def tokens(self):
        return [request.headers.get("authorization", "").removeprefix("Bearer ") for request in self.requests]

    def revoke(self):
        self.revoked.update(self.tokens)

    async def handle(self, request):
        self.requests.append(request)
        token = self.tokens[-1]
        if token and (token in self.revoked or int(token.partition("-")[2]) < time.time()):
            return status(401, "Unauthorized")
        if "/proxy/" in request.path:
            return await self.behind_proxy(request)
        if request.path in self.objects:
            return web.json_response(self.objects[request.path])
        return status(403, f"{request.path} is forbidden")


@pytest.fixture
async def api_server(tmp_path, monkeypatch):
    server = ApiServer(tmp_path)
    runner = web.ServerRunner(web.Server(server.handle), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    (tmp_path / "plugin").write_text(PLUGIN)
    (tmp_path / "plugin").chmod(0o755)
    server.write_kubeconfig()
    monkeypatch.setattr(kube_config, "KUBE_CONFIG_DEFAULT_LOCATION", str(tmp_path / "kubeconfig"))
    monkeypatch.delenv("ROLLYARD_ADMIN_KEY", raising=False)
    yield server
    await runner.cleanup()
