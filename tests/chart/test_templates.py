"""What the chart renders."""

import json
import shutil
import subprocess
import tomllib
from pathlib import Path
from typing import get_args

import pytest
import yaml

from rollyard.schemas.registry import Engine, Model
from rollyard.schemas.runner import Lease
from rollyard.schemas.sandboxes import WantedSandbox
from rollyard.schemas.spec import JobSpec, Sandboxes
from rollyard.server.settings import Settings
from rollyard_operator import manifests
from rollyard_operator.pod_parts import Owner
from rollyard_operator.sandboxes.manifests import DAEMON_PORT, sandbox_pod
from rollyard_operator.settings import Settings as OperatorSettings
from rollyard_operator.tasks_pod import tasks_pod

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/rollyard"
MODEL = {"name": "judge", "endpoints": ["http://judge:8000/v1"]}

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not shutil.which("helm"), reason="helm is not installed")]


def template(values, release="rollyard"):
    command = ["helm", "template", release, CHART, "--namespace", "rl", "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(release="rollyard", **values):
    done = template(values, release)
    assert done.returncode == 0, done.stderr
    return [item for item in yaml.safe_load_all(done.stdout) if item]


def component(item):
    return item["metadata"]["labels"]["app.kubernetes.io/component"]


def of_kind(items, *kinds):
    return [item for item in items if item["kind"] in kinds]


def pods(items):
    owners = of_kind(items, "Deployment", "StatefulSet", "Pod")
    return {component(item): item["spec"].get("template", item)["spec"] for item in owners}


def env(items, name):
    """A container's variables: text as the kubelet passes it on, or the Secret entry."""
    return {
        entry["name"]: entry["value"].replace("$$", "$") if "value" in entry else entry["valueFrom"]["secretKeyRef"]
        for entry in pods(items)[name]["containers"][0]["env"]
    }


@pytest.mark.parametrize("file", ["values.yaml", "values-minikube.yaml", "ci/testcluster-values.yaml"])
def test_every_pod_is_confined_and_only_the_operator_has_a_token(file):
    found = pods(render(**yaml.safe_load((CHART / file).read_text())))
    assert found.keys() == {"server", "operator", "redis", "test"} | ({"stub-model"} if "-" in file else set())
    for name, pod in found.items():
        (container,) = pod["containers"]
        assert pod["securityContext"]["runAsNonRoot"]
        assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }
        assert container["resources"]["limits"]["memory"]
        assert pod["enableServiceLinks"] is False
        assert pod.get("automountServiceAccountToken", True) == (name == "operator")
        assert ("livenessProbe" in container) == (name != "test")


def test_placement_and_pull_secrets_reach_each_pod():
    parts = {"server": "server", "operator": "operator", "redis": "redis", "stub-model": "stubModel"}
    values = {key: {"nodeSelector": {"pool": name}, "tolerations": [{"key": name}]} for name, key in parts.items()}
    values["stubModel"]["enabled"] = True
    items = render(imagePullSecrets=["registry"], **values)
    for name in parts:
        pod = pods(items)[name]
        assert (pod["nodeSelector"], pod["tolerations"]) == ({"pool": name}, [{"key": name}])
        assert pod["imagePullSecrets"] == [{"name": "registry"}]
    assert json.loads(env(items, "operator")["ROLLYARD_IMAGE_PULL_SECRETS"]) == ["registry"]


def test_an_existing_secret_replaces_the_generated_one_everywhere():
    items = render(existingSecret="mine")
    assert items == render(existingSecret="mine")
    assert not of_kind(items, "Secret")
    assert {ref["name"] for name in pods(items) for ref in env(items, name).values() if isinstance(ref, dict)} == {
        "mine"
    }
    (service,) = [item for item in of_kind(items, "Service") if component(item) == "server"]
    assert service["metadata"]["annotations"] == {
        "rollyard.dev/key-secret": "mine",
        "rollyard.dev/namespaces": '["rl"]',
    }


def test_models_reach_the_server_as_written_and_keys_stay_in_secrets():
    secret = {"name": "judge", "key": "token"}
    judge = MODEL | {"engine": "openai", "servedName": 'a$(ROLLYARD_ADMIN_KEY) $$ "b"', "apiKeySecret": secret}
    variables = env(render(models=[judge], stubModel={"enabled": True}), "server")
    first, stub = map(Model.model_validate, json.loads(variables["ROLLYARD_MODELS"]))
    assert (first.engine, first.served_name) == ("openai", judge["servedName"])
    assert variables[first.api_key_env] == secret
    assert (stub.name, stub.endpoints) == ("policy", ["http://rollyard-stub-model.rl.svc:8000/v1"])


def test_the_server_can_find_tokenizers_on_a_volume_and_on_the_hub():
    policy = MODEL | {"tokenizer": "/tokenizers/mine", "adapter": "lora", "routedExperts": True}
    policy |= {"logprobsKind": "processed"}
    secret = {"name": "huggingface", "key": "token"}
    volume = {"persistentVolumeClaim": {"claimName": "models"}}
    items = render(models=[policy], server={"hfTokenSecret": secret, "tokenizerVolume": volume})
    variables = env(items, "server")
    (model,) = map(Model.model_validate, json.loads(variables["ROLLYARD_MODELS"]))
    assert (model.tokenizer, model.adapter, model.routed_experts) == ("/tokenizers/mine", "lora", True)
    assert (variables["HF_TOKEN"], variables["HF_HOME"]) == (secret, "/tmp/huggingface")
    pod = pods(items)["server"]
    assert {"name": "tokenizers"} | volume in pod["volumes"]
    assert {"name": "tokenizers", "mountPath": "/tokenizers", "readOnly": True} in pod["containers"][0]["volumeMounts"]
    assert "takes no token ids" in template({"models": [policy | {"engine": "openai"}]}).stderr


def test_a_real_policy_wins_over_the_stub():
    policy = MODEL | {"name": "policy"}
    variables = env(render(models=[policy], stubModel={"enabled": True}), "server")
    assert json.loads(variables["ROLLYARD_MODELS"]) == [policy]


def test_external_redis_replaces_the_charts_own():
    secret = {"name": "cache", "key": "password"}
    items = render(redis={"external": {"url": "rediss://cache:6380/2", "passwordSecret": secret}})
    assert "redis" not in map(component, items)
    variables = env(items, "server")
    assert (variables["ROLLYARD_REDIS_URL"], variables["ROLLYARD_REDIS_PASSWORD"]) == ("rediss://cache:6380/2", secret)
    assert "ROLLYARD_REDIS_PASSWORD" not in env(render(redis={"external": {"url": "redis://cache"}}), "server")


def test_three_keys_are_made_and_only_the_read_key_may_be_missing():
    items = render()
    (secret,) = of_kind(items, "Secret")
    refs = {ref["key"]: ref for ref in env(items, "server").values() if isinstance(ref, dict)}
    assert refs.keys() == secret["data"].keys() == {"admin-key", "read-key", "redis-password"}
    assert len(set(secret["data"].values())) == 3
    assert [ref for ref in refs.values() if ref.get("optional")] == [env(items, "server")["ROLLYARD_READ_KEY"]]


def storage_settings(items, monkeypatch):
    settings = server_settings(items, "server", monkeypatch)
    return settings.archive_url, settings.archive_after_seconds, settings.retention_seconds


def test_quotas_reach_the_server(monkeypatch):
    assert "ROLLYARD_QUOTAS" not in env(render(), "server")
    quotas = {"default": {"memory": "1.5Gi", "jobs": 9}, "namespaces": {"big": {"memory": "8Gi"}}}
    given = server_settings(render(quotas=quotas), "server", monkeypatch).quotas
    assert given.of("any").model_dump() == {"memory": 3 << 29, "jobs": 9}
    assert given.of("big").model_dump() == {"memory": 8 << 30, "jobs": 9}


TWO_TEAMS = {"operator": {"extraNamespaces": ["team-a"]}}


@pytest.mark.parametrize(
    ("values", "memory"),
    [
        (TWO_TEAMS, int(0.33 * (1 << 30))),
        # As after an upgrade with --reuse-values.
        ({"operator": {"clusterWide": True}, "quotas": None}, int(0.33 * (1 << 30))),
        (TWO_TEAMS | {"quotas": {"sharedMemoryPercent": 25, "default": {"jobs": 9}}}, 1 << 28),
        (TWO_TEAMS | {"quotas": {"default": {"memory": "1Mi"}}}, 1 << 20),
        (TWO_TEAMS | {"quotas": {"sharedMemoryPercent": 0}}, None),
        (TWO_TEAMS | {"redis": {"external": {"url": "redis://elsewhere"}}}, None),
    ],
)
def test_namespaces_that_share_the_charts_redis_have_a_quota_by_default(values, memory, monkeypatch):
    assert server_settings(render(**values), "server", monkeypatch).quotas.of("team-a").memory == memory


def test_the_archive_and_retention_are_off_until_set(monkeypatch):
    items = render()
    assert storage_settings(items, monkeypatch) == (None, 600, None)
    assert not of_kind(items, "PersistentVolumeClaim")
    assert storage_settings(render(retentionSeconds=0), monkeypatch) == (None, 600, 0)

    archive = {"url": "s3://bucket/$(HOME)", "credentialsSecret": "aws", "afterSeconds": 0}
    items = render(archive=archive, retentionSeconds=31_536_001)
    assert storage_settings(items, monkeypatch) == (archive["url"], 0, 31_536_001)
    given = {name: pod["containers"][0].get("envFrom") for name, pod in pods(items).items()}
    assert given == dict.fromkeys(given) | {"server": [{"secretRef": {"name": "aws"}}]}
    assert "affinity" not in pods(items)["server"]


@pytest.mark.parametrize("volume", [{"enabled": True}, {"existingClaim": "mine", "accessMode": "ReadWriteMany"}])
def test_an_archive_volume_is_kept_and_every_server_pod_can_mount_it(volume, monkeypatch):
    required, own = "requiredDuringSchedulingIgnoredDuringExecution", {"topologyKey": "zone"}
    items = render(archive={"volume": volume}, server={"affinity": {"podAffinity": {required: [own]}}})
    pod, claims = pods(items)["server"], of_kind(items, "PersistentVolumeClaim")
    mounts = {mount["mountPath"]: mount["name"] for mount in pod["containers"][0]["volumeMounts"]}
    (mounted,) = [each for each in pod["volumes"] if each["name"] == mounts[storage_settings(items, monkeypatch)[0]]]
    name, terms = mounted["persistentVolumeClaim"]["claimName"], pod["affinity"]["podAffinity"][required]
    if "existingClaim" in volume:
        assert (name, claims, terms) == ("mine", [], [own])
        return
    (claim,) = claims
    assert (claim["metadata"]["name"], claim["metadata"]["annotations"]) == (name, {"helm.sh/resource-policy": "keep"})
    assert (terms[0], terms[1]["topologyKey"]) == (own, "kubernetes.io/hostname")
    assert selected(terms[1]["labelSelector"], pod_labels(items)) == {"server"}


def pod_labels(items):
    owners = of_kind(items, "Deployment", "StatefulSet", "Pod")
    return {component(item): item["spec"].get("template", item)["metadata"]["labels"] for item in owners}


def selected(selector, labels):
    assert selector.keys() == {"matchLabels"}
    return {name for name, own in labels.items() if selector["matchLabels"].items() <= own.items()}


def job_pods(labels):
    """Each kind of pod that the operator makes, for a job whose templates ask for these labels."""
    program = {"command": ["x"]}
    asked = {"podTemplate": {"metadata": {"labels": labels}}}
    job = {"image": "env", "config": program, "tasks": {"file": "t.jsonl"}, "verifier": program | asked}
    spec, owner = JobSpec.model_validate(job | asked), Owner("job", "rl", "uid")
    settings = OperatorSettings(url="http://server", admin_key="key", platform_image="platform")
    made = {"tasks": tasks_pod(owner, spec, "key", 1, settings)}
    for stage in spec.stages:
        lease = Lease(
            id="a", rollout_id="r", task_id="0", sample=0, split="train", stage=stage, attempt=1, image="env",
            command=["x"], env={}, input="{}", timeout_seconds=60, token="t", model=None, model_key=None,
        )  # fmt: skip
        made[stage] = manifests.attempt_pod(owner, spec, lease, settings)
        made[f"warm {stage}"] = manifests.warm_pod(owner, spec, stage, "1", "key", settings)
    return made


def policies(items, name):
    return [item["spec"] for item in of_kind(items, "NetworkPolicy") if component(item) == name]


def test_only_the_server_may_reach_redis_whatever_labels_a_job_asks_for():
    items = render(stubModel={"enabled": True})
    labels = pod_labels(items) | {"another release's": pod_labels(render("other"))["server"]}
    labels |= {kind: pod["metadata"]["labels"] for kind, pod in job_pods(labels["server"]).items()}
    (policy,) = policies(items, "redis")
    (rule,) = policy["ingress"]
    (peer,) = rule["from"]
    assert (selected(policy["podSelector"], labels), policy["policyTypes"]) == ({"redis"}, ["Ingress"])
    assert (peer.keys(), selected(peer["podSelector"], labels)) == ({"podSelector"}, {"server"})
    assert rule["ports"] == [{"protocol": "TCP", "port": 6379}]
    assert not policies(render(redis={"networkPolicy": False}), "redis")


def sandbox_labels(items, asked):
    variables = env(items, "operator")
    settings = OperatorSettings(url="u", admin_key="k", platform_image="p", role=variables["ROLLYARD_ROLE"])
    template = {"metadata": {"labels": asked}}
    wanted = WantedSandbox(
        id="a", container={"image": "i"}, secret="s", namespace=None, job_id=None, pod_template=template
    )
    return sandbox_pod(wanted, {}, settings)["metadata"]["labels"]


def test_only_the_server_and_the_operator_may_reach_the_releases_sandboxes():
    items, others = render(operator={"extraNamespaces": ["team"]}), render("other")
    labels = pod_labels(items) | {"another release's": pod_labels(others)["server"]}
    labels |= {kind: pod["metadata"]["labels"] for kind, pod in job_pods(labels["server"]).items()}
    labels |= {"sandbox": sandbox_labels(items, labels["server"]), "another's sandbox": sandbox_labels(others, {})}
    found = [item for item in of_kind(items, "NetworkPolicy") if component(item) == "sandboxes"]
    assert sorted(item["metadata"]["namespace"] for item in found) == ["rl", "team"]
    for policy in policies(items, "sandboxes"):
        (rule,) = policy["ingress"]
        assert (selected(policy["podSelector"], labels), policy["policyTypes"]) == ({"sandbox"}, ["Ingress"])
        assert [selected(peer["podSelector"], labels) for peer in rule["from"]] == [{"server"}, {"operator"}]
        for peer in rule["from"]:
            assert peer["namespaceSelector"] == {"matchLabels": {"kubernetes.io/metadata.name": "rl"}}
        assert rule["ports"] == [{"protocol": "TCP", "port": DAEMON_PORT}]
    assert not policies(render(sandboxes={"networkPolicy": False}), "sandboxes")


def test_the_admin_key_may_start_no_sandbox_until_the_values_allow_it():
    def given(**values):
        return Sandboxes.model_validate_json(env(render(**values), "server")["ROLLYARD_SANDBOXES"])

    assert given() == given(sandboxes=None) == Sandboxes()
    template = {"spec": {"containers": [{"name": "agent", "env": [{"name": "A", "value": "$(ROLLYARD_ADMIN_KEY)"}]}]}}
    asked = {"images": ["team/*"], "limit": 100_000, "warm": [{"image": "a", "count": 2}], "podTemplate": template}
    assert given(sandboxes=asked) == Sandboxes.model_validate(asked)


@pytest.mark.parametrize(("limit", "expected"), [("2Gi", 2**30), ("1.5Gi", 3 * 2**28), ("500M", 250_000_000)])
def test_maxmemory_follows_the_limit(limit, expected):
    items = render(redis={"resources": {"limits": {"memory": limit}}})
    assert env(items, "redis")["MAX_MEMORY_BYTES"] == str(expected)


@pytest.mark.parametrize(
    ("operator", "watched", "roles"),
    [
        ({}, ["rl"], [("Role", "rl")]),
        ({"extraNamespaces": ["123", "rl"]}, ["rl", "123"], [("Role", "123"), ("Role", "rl")]),
        ({"clusterWide": True}, [], [("ClusterRole", None)]),
    ],
)
def test_the_operator_has_rights_exactly_where_it_watches(operator, watched, roles):
    items = render(operator=operator)
    assert json.loads(env(items, "operator")["ROLLYARD_NAMESPACES"]) == watched
    [service] = [item for item in of_kind(items, "Service") if component(item) == "server"]
    assert json.loads(service["metadata"]["annotations"]["rollyard.dev/namespaces"]) == watched
    assert env(items, "server").get("ROLLYARD_DEFAULT_NAMESPACE") == ("rl" if watched == ["rl"] else None)
    granted = of_kind(items, "Role", "ClusterRole")
    bindings = of_kind(items, "RoleBinding", "ClusterRoleBinding")
    assert sorted((role["kind"], role["metadata"].get("namespace")) for role in granted) == roles
    assert sorted((each["roleRef"]["kind"], each["metadata"].get("namespace")) for each in bindings) == roles
    for rule in granted[0]["rules"]:
        assert not {"*", "secrets", "pods/exec"} & {*rule["apiGroups"], *rule["resources"], *rule["verbs"]}


def test_any_release_name_gives_valid_and_distinct_names():
    releases = ["a" * 52 + "b", "a" * 52 + "c", "1.2"]
    names = [item["metadata"]["name"] for release in releases for item in of_kind(render(release), "Service")]
    assert len(set(names)) == 9
    assert all(len(name) <= 52 and name[0].isalpha() and "." not in name for name in names)


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"server": {"replica": 2}}, "replica"),
        ({"gateway": {"autoscaling": {"enabled": True}}}, "without gateway.enabled"),
        ({"gateway": {"enabled": True, "autoscaling": {"enabled": True, "minReplicas": 11}}}, "above maxReplicas"),
        ({"archive": {"url": "/data"}}, "url"),
        ({"archive": {"url": "s3://id:secret@bucket"}}, "url"),
        ({"archive": {"url": "s3://bucket", "volume": {"enabled": True}}}, "both set"),
        ({"archive": {"credentialsSecret": "aws"}}, "without archive.url"),
        ({"sandboxes": {"warm": [{"image": "a"}]}}, "count"),
        ({"retentionSeconds": "7d"}, "retentionSeconds"),
        ({"quotas": {"default": {"memory": "512m"}}}, "memory"),
        ({"models": [MODEL, MODEL]}, "listed twice"),
        ({"models": [MODEL | {"apiKey": "secret"}]}, "apiKey"),
        ({"models": [MODEL | {"endpoints": ["judge:8000"]}]}, "endpoints"),
        ({"redis": {"external": {"url": "cache:6379"}}}, "url"),
        ({"redis": {"external": {"passwordSecret": {"name": "a", "key": "b"}}}}, "redis.external.url"),
        ({"redis": {"resources": {"limits": {"memory": "512m"}}}}, "such as 512Mi"),
    ],
)
def test_bad_values_are_refused_by_name(values, complaint):
    done = template(values)
    assert done.returncode != 0
    assert complaint in done.stderr


def test_the_chart_keeps_up_with_the_package():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    model = json.loads((CHART / "values.schema.json").read_text())["definitions"]["model"]["properties"]
    assert set(model["engine"]["enum"]) == set(get_args(Engine))
    not_values = {"apiKey", "apiKeyEnv", "namespace"}
    assert model.keys() - {"apiKeySecret"} == Model.model_json_schema()["properties"].keys() - not_values


def test_each_service_monitor_reaches_a_port_of_its_own_pods():
    assert not of_kind(render(), "ServiceMonitor")
    items = render(serviceMonitor={"enabled": True, "labels": {"release": "true"}, "interval": "1m30s"})
    monitors = of_kind(items, "ServiceMonitor")
    assert [component(monitor) for monitor in monitors] == ["operator", "server"]
    for monitor in monitors:
        wanted, [endpoint] = monitor["spec"]["selector"]["matchLabels"], monitor["spec"]["endpoints"]
        [service] = [each for each in of_kind(items, "Service") if wanted.items() <= each["metadata"]["labels"].items()]
        [target] = [port["targetPort"] for port in service["spec"]["ports"] if port["name"] == endpoint["port"]]
        assert service["spec"]["selector"] == wanted
        assert any(target in port.values() for port in pods(items)[component(monitor)]["containers"][0]["ports"])
        assert (monitor["metadata"]["labels"]["release"], endpoint["interval"]) == ("true", "1m30s")


def server_settings(items, name, monkeypatch):
    with monkeypatch.context() as patch:
        for variable, value in env(items, name).items():
            patch.setenv(variable, value if isinstance(value, str) else value["key"])
        return Settings()


def test_by_default_and_with_released_values_one_deployment_has_every_role(monkeypatch):
    for items in (render(), render(gateway=None, upkeep=None, server={"workers": None, "drainSeconds": None})):
        settings = server_settings(items, "server", monkeypatch)
        assert (settings.roles, settings.workers, settings.drain_seconds) == ({"api", "gateway", "upkeep"}, 1, 20)
        assert not settings.separate_gateway
        assert "ROLLYARD_GATEWAY_URL" not in env(items, "operator")


def test_a_gateway_that_is_added_to_released_values_has_two_replicas():
    """With one, every attempt with a model would be lost when its pod is."""
    items = render(gateway={"enabled": True, "replicas": None}, upkeep={"enabled": True, "replicas": None})
    replicas = {component(item): item["spec"]["replicas"] for item in of_kind(items, "Deployment")}
    assert (replicas["gateway"], replicas["upkeep"]) == (2, 1)


def test_the_gateway_and_the_upkeep_can_have_pods_of_their_own(monkeypatch):
    gateway = {"enabled": True, "workers": 4, "autoscaling": {"enabled": True, "maxReplicas": 7}}
    values = {"archive": {"volume": {"enabled": True}}, "serviceMonitor": {"enabled": True}}
    items = render(gateway=gateway, upkeep={"enabled": True}, **values)
    found = {name: server_settings(items, name, monkeypatch) for name in ("server", "gateway", "upkeep")}
    assert [each.roles for each in found.values()] == [{"api", "gateway"}, {"gateway"}, {"upkeep"}]
    assert [each.archive_url for each in found.values()] == ["/archive", None, "/archive"]
    assert (found["server"].separate_gateway, found["gateway"].workers) == (True, 4)
    assert (found["gateway"].lame_duck_seconds, found["gateway"].drain_seconds) == (20, 900)
    assert pods(items)["gateway"]["terminationGracePeriodSeconds"] > 920
    assert "affinity" not in pods(items)["gateway"]
    assert env(items, "operator")["ROLLYARD_GATEWAY_URL"] == "http://rollyard-gateway.rl.svc:8000"

    labels = pod_labels(items)
    (rule,) = policies(items, "redis")[0]["ingress"]
    assert [selected(peer["podSelector"], labels) for peer in rule["from"]] == [{name} for name in found]
    assert {*map(component, of_kind(items, "ServiceMonitor"))} == {"operator", *found}
    for service in of_kind(items, "Service"):
        assert selected({"matchLabels": service["spec"]["selector"]}, labels) == {
            component(service).removesuffix("-peers")
        }
    (scaler,) = of_kind(items, "HorizontalPodAutoscaler")
    target = scaler["spec"]["scaleTargetRef"]["name"]
    (scaled,) = [item for item in of_kind(items, "Deployment") if item["metadata"]["name"] == target]
    assert (component(scaled), "replicas" in scaled["spec"], scaler["spec"]["maxReplicas"]) == ("gateway", False, 7)
