"""The gateway and the upkeep in pods of their own."""

import pytest

from rollyard import Model
from tests.support.cluster import PLAIN_IMAGE, eventually, installed, manifest

pytestmark = [pytest.mark.e2e, pytest.mark.long, pytest.mark.timeout(900)]

# It answers no call until /tmp/go exists.
MODEL = """
import http.server, json, os, time

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"data": [{"id": "slow"}]})

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        print("called", flush=True)
        while not os.path.exists("/tmp/go"):
            time.sleep(0.2)
        message = {"role": "assistant", "content": "hi"}
        self.reply({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})

    def reply(self, content):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

http.server.ThreadingHTTPServer(("", 8000), Handler).serve_forever()
"""
# It never retries.
AGENT = """
import json, os, urllib.request

url, headers = os.environ["OPENAI_BASE_URL"], {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
body = json.dumps({"model": "slow", "messages": [{"role": "user", "content": "hello"}]}).encode()
urllib.request.urlopen(urllib.request.Request(url + "/chat/completions", body, headers)).read()
json.dump({"reward": 1, "output": url}, open(os.environ["ROLLYARD_RESULT_FILE"], "w"))
"""
VALUES = "gateway.enabled=true,gateway.replicas=1,gateway.workers=2,upkeep.enabled=true,stubModel.enabled=false"


def add_slow_model(release):
    container = {"name": "model", "image": PLAIN_IMAGE, "command": ["python", "-c", MODEL]}
    container["readinessProbe"] = {"tcpSocket": {"port": 8000}, "periodSeconds": 1}
    spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
    release.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "slow"}, "spec": spec})
    release.kubectl("wait", "--for=condition=Ready", "pod/slow", "--timeout=120s")
    address = release.get("pod", "slow")["status"]["podIP"]
    release.store.add_model(Model(name="slow", endpoints=[f"http://{address}:8000"], engine="openai"))


def gateway_pods(release):
    return release.get("pods", "-l", "app.kubernetes.io/component=gateway")["items"]


def test_calls_reach_the_gateways_pods_and_outlast_the_removal_of_one():
    with installed("--set", VALUES) as release:
        add_slow_model(release)
        names = {"Pod": "cold", "Process": "warm"}
        for isolation, name in names.items():
            config = {"command": ["python", "-c", AGENT]}
            release.create(manifest(name, config=config, isolation=isolation, model={"name": "slow"}))
        eventually(lambda: release.kubectl("logs", "slow").stdout.count("called") == 2, "both calls")

        (old,) = (pod["metadata"]["name"] for pod in gateway_pods(release))
        release.kubectl("rollout", "restart", "deployment/rollyard-gateway")
        release.kubectl("rollout", "status", "deployment/rollyard-gateway", "--timeout=300s")
        connect = ["python", "-c", "import socket; socket.create_connection(('127.0.0.1', 8000))"]

        def is_draining():
            return "ConnectionRefusedError" in release.kubectl("exec", old, "--", *connect, check=False).stderr

        eventually(is_draining, "the old pod to take no more connections")
        release.kubectl("exec", "slow", "--", "touch", "/tmp/go")

        for name in names.values():
            release.wait(name, phase="Complete")
            (rollout,) = release.rollouts(name)
            assert (rollout.reward, len(release.store.list_attempts(rollout.id))) == (1, 1)
            assert rollout.output == f"http://rollyard-gateway.{release.namespace}.svc:8000/v1"
        eventually(lambda: len(gateway_pods(release)) == 1, "the old pod to go")
        for component in ("server", "gateway", "upkeep"):
            assert "Traceback" not in release.kubectl("logs", f"deployment/rollyard-{component}").stdout
