"""A real API server and etcd with nothing behind them, in network and mount namespaces of the benchmark's own.

There they can take the address and the files that a pod finds them by, so the operator runs unmodified.
"""

import json
import os
import secrets
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import ROOT, background, run, wait_until
from rollyard.schemas.errors import RollyardError

NAMESPACE = "default"
_TOOLS = Path(os.environ.get("TESTCLUSTER_TOOLS", "/opt/testcluster"), "bin")
_HOST = "kubernetes.default.svc"
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_ISOLATED = "OPERATOR_BENCHMARK_ISOLATED"
_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "rules": [{"level": "Metadata", "users": ["operator"], "omitStages": ["ResponseStarted", "ResponseComplete"]}],
}
POD_VARIABLES = {"KUBERNETES_SERVICE_HOST": _HOST, "KUBERNETES_SERVICE_PORT": "443"}


@dataclass
class ControlPlane:
    kubeconfig: Path
    audit_log: Path

    def operator_requests(self) -> Counter[str]:
        """So far, by verb and resource."""
        found: Counter[str] = Counter()
        # The last line may be half written.
        for line in self.audit_log.read_text().split("\n")[:-1]:
            entry = json.loads(line)
            target = entry.get("objectRef", {})
            resource = "/".join(target[part] for part in ("resource", "subresource") if part in target)
            found[f"{entry['verb']} {resource or 'discovery'}"] += 1
        return found


def isolate() -> None:
    """Start this program again in namespaces of its own, unless it is there already."""
    if not (_TOOLS / "kube-apiserver").exists():
        raise RollyardError(f"{_TOOLS} has no kube-apiserver: run `scripts/testcluster/testcluster install`")
    if not os.environ.pop(_ISOLATED, None):
        command = ["unshare", "--map-root-user", "--net", "--mount", sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, os.environ | {_ISOLATED: "1"})
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    run("ip", "link", "set", "lo", "up")
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    Path("/run/hosts").write_text(f"127.0.0.1 localhost {_HOST}\n")
    run("mount", "--bind", "/run/hosts", "/etc/hosts")


@contextmanager
def start(folder: Path) -> Iterator[ControlPlane]:
    certificate, key, tokens, policy = (folder / name for name in ("tls.crt", "tls.key", "tokens.csv", "policy.json"))
    plane = ControlPlane(folder / "kubeconfig", folder / "audit.log")
    kind = ["-x509", "-newkey", "rsa:2048", "-nodes"]
    names = ["-subj", "/CN=benchmark", "-addext", f"subjectAltName=DNS:{_HOST}"]
    run("openssl", "req", *kind, *names, "-keyout", key, "-out", certificate)
    admin, operator = secrets.token_hex(), secrets.token_hex()
    tokens.write_text(f"{admin},admin,admin,system:masters\n{operator},operator,operator,system:masters\n")
    policy.write_text(json.dumps(_AUDIT_POLICY))
    _ACCOUNT.mkdir(parents=True, exist_ok=True)
    (_ACCOUNT / "token").write_text(operator)
    (_ACCOUNT / "ca.crt").write_text(certificate.read_text())

    kubectl: list[str | Path] = [_TOOLS / "kubectl", "--kubeconfig", plane.kubeconfig, "--cache-dir", folder]
    run(*kubectl, "config", "set-cluster", "it", "--server", f"https://{_HOST}", "--certificate-authority", certificate)
    run(*kubectl, "config", "set-credentials", "admin", "--token", admin)
    run(*kubectl, "config", "set-context", "it", "--cluster", "it", "--user", "admin")
    run(*kubectl, "config", "use-context", "it")

    flags = {
        "etcd-servers": "http://127.0.0.1:2379",
        "bind-address": "127.0.0.1",
        "secure-port": 443,
        # It must have one that is not loopback, and nothing uses it.
        "advertise-address": "192.0.2.1",
        "service-cluster-ip-range": "10.96.0.0/24",
        "tls-cert-file": certificate,
        "tls-private-key-file": key,
        "token-auth-file": tokens,
        "service-account-key-file": certificate,
        "service-account-signing-key-file": key,
        "service-account-issuer": f"https://{_HOST}",
        "audit-policy-file": policy,
        "audit-log-path": plane.audit_log,
    }
    api_server = [str(_TOOLS / "kube-apiserver"), *(f"--{name}={value}" for name, value in flags.items())]
    with (
        (folder / "control-plane.log").open("w") as log,
        background([_TOOLS / "etcd", "--data-dir", folder / "etcd", "--unsafe-no-fsync"], stdout=log, stderr=log),
        background(api_server, stdout=log, stderr=log) as server,
    ):

        def is_ready() -> bool:
            if server.poll() is not None:
                raise RollyardError(f"the API server stopped:\n{Path(log.name).read_text()[-2000:]}")
            return subprocess.run([*kubectl, "get", "--raw", "/readyz"], capture_output=True).returncode == 0

        wait_until(is_ready, "the API server", every=1)
        run(*kubectl, "create", "serviceaccount", "default")
        run(*kubectl, "create", "role", "rollyard", "--verb=get", "--resource=pods")
        run(*kubectl, "create", "--validate=false", "-f", ROOT / "charts/rollyard/crds")
        run(*kubectl, "wait", "--for=condition=Established", "crd", "--all")
        yield plane
