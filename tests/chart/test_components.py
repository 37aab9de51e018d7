"""The settings that every component takes, and the ways in from outside the cluster."""

import shutil
import subprocess

import pytest
import yaml

from rollyard.server.app import _ROUTERS
from tests.chart.test_templates import CHART, ROOT, component, of_kind, pod_labels, pods, render, selected, template
from tests.compatibility.releases import FIRST_RELEASE

KEYS = {name: name for name in ("server", "gateway", "upkeep", "operator", "redis")} | {"stub-model": "stubModel"}
OPTIONAL = {key: {"enabled": True} for key in ("gateway", "upkeep", "stubModel")}
HOSTS = [{"host": "rollyard.example.com"}]
BUDGET = {"podDisruptionBudget": {"enabled": True}}

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not shutil.which("helm"), reason="helm is not installed")]


def settings(name):
    return BUDGET | {
        "podLabels": {"team": name},
        "priorityClassName": name,
        "topologySpreadConstraints": [{"topologyKey": "zone"}, {"labelSelector": {"matchLabels": {"a": "b"}}}],
        "extraEnv": [{"name": "OWN", "value": name}],
        "extraEnvFrom": [{"configMapRef": {"name": name}}],
        "extraVolumes": [{"name": "own", "secret": {"secretName": name}}],
        "extraVolumeMounts": [{"name": "own", "mountPath": f"/{name}"}],
        "serviceAccount": {"annotations": {"role": name}},
    }


def one(items, kind, name):
    (found,) = [item for item in of_kind(items, kind) if component(item) == name]
    return found


def test_each_component_gets_its_own_settings():
    items = render(**{key: settings(name) | OPTIONAL.get(key, {}) for name, key in KEYS.items()})
    labels = pod_labels(items)
    for name in KEYS:
        given, pod = settings(name), pods(items)[name]
        container = pod["containers"][0]
        assert (labels[name]["team"], pod["priorityClassName"]) == (name, name)
        assert container["env"][-1:] == given["extraEnv"]
        assert container["envFrom"] == given["extraEnvFrom"]
        assert container["volumeMounts"][-1:] == given["extraVolumeMounts"]
        assert pod["volumes"][-1:] == given["extraVolumes"]
        filled, kept = pod["topologySpreadConstraints"]
        assert (selected(filled["labelSelector"], labels), kept) == ({name}, given["topologySpreadConstraints"][1])
        account = one(items, "ServiceAccount", name)["metadata"]
        assert (account["name"], account["annotations"]) == (pod["serviceAccountName"], {"role": name})
        budget = one(items, "PodDisruptionBudget", name)["spec"]
        assert selected(budget.pop("selector"), labels) == {name}
        assert budget == {"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}


def own_accounts(items):
    """The components that do not use the namespace's default account, whose pull secrets a release may depend on."""
    used = {name: pod["serviceAccountName"] for name, pod in pods(items).items()}
    assert used.pop("test") == used["server"]
    own = {name: account for name, account in used.items() if account != "default"}
    assert own == {component(item): item["metadata"]["name"] for item in of_kind(items, "ServiceAccount")}
    return own.keys()


def test_a_component_has_an_account_only_if_it_needs_rights_or_asks():
    assert own_accounts(render(**OPTIONAL)) == {"operator"}
    asked = {
        "kubernetesIdentity": {"enabled": True},
        "redis": {"serviceAccount": {"create": True}},
        "gateway": {"enabled": True, "serviceAccount": {"name": "mine"}},
    }
    assert own_accounts(render(**OPTIONAL | asked)) == {"operator", "server", "redis", "gateway"}


def test_an_existing_account_gets_the_operators_role_and_a_budget_can_be_zero():
    budget = {"enabled": True, "maxUnavailable": 0}
    items = render(operator={"serviceAccount": {"create": False, "name": "123"}, "podDisruptionBudget": budget})
    assert "operator" not in map(component, of_kind(items, "ServiceAccount"))
    assert pods(items)["operator"]["serviceAccountName"] == "123"
    assert one(items, "RoleBinding", "operator")["subjects"][0]["name"] == "123"
    assert one(items, "PodDisruptionBudget", "operator")["spec"]["maxUnavailable"] == 0


def test_an_ingress_has_the_api_and_the_dashboard_and_no_metrics_unless_asked():
    def paths(name):
        (rule,) = one(items, "Ingress", name)["spec"]["rules"]
        service = one(items, "Service", name)
        backend = {"name": service["metadata"]["name"], "port": {"name": service["spec"]["ports"][0]["name"]}}
        assert all(path["backend"]["service"] == backend for path in rule["http"]["paths"])
        return {path["path"]: path["pathType"] for path in rule["http"]["paths"]}

    everything = {"enabled": True, "hosts": [HOSTS[0] | {"paths": [{"path": "/"}]}], "publishMetrics": True}
    ingress = {"enabled": True, "hosts": HOSTS, "className": "mine", "tls": [{"secretName": "tls"}]}
    items = render(server={"ingress": ingress}, gateway={"enabled": True, "ingress": everything})
    assert paths("server") == {"/v1": "Prefix", "/v1beta": "Prefix", "/ui": "Prefix", "/": "Exact"}
    assert {"/" + route.path.split("/")[1] for router in _ROUTERS for route in router.routes} <= paths("server").keys()
    assert paths("gateway") == {"/": "Prefix"}
    spec = one(items, "Ingress", "server")["spec"]
    assert (spec["ingressClassName"], spec["tls"]) == ("mine", ingress["tls"])


def test_a_service_of_another_type_keeps_the_annotations_that_the_cli_reads():
    asked = {"type": "LoadBalancer", "loadBalancerSourceRanges": ["192.0.2.0/24"]}
    annotations = {"internal": "true", "rollyard.dev/key-secret": "other"}
    service = one(
        render(server={"service": asked | {"annotations": annotations, "nodePort": 30800}}), "Service", "server"
    )
    assert asked.items() <= service["spec"].items()
    assert service["spec"]["ports"][0]["nodePort"] == 30800
    assert (annotations | {"rollyard.dev/key-secret": "rollyard-keys"}).items() <= service["metadata"][
        "annotations"
    ].items()


def test_the_chart_renders_with_only_the_released_values(tmp_path):
    """`helm upgrade --reuse-values` puts the old chart's defaults in place of the new one's."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    released = subprocess.check_output(["git", "show", f"{FIRST_RELEASE}:charts/rollyard/values.yaml"], cwd=ROOT)
    (chart / "values.yaml").write_bytes(released)
    added = "server.podDisruptionBudget.enabled=true,server.ingress.enabled=true,server.ingress.hosts[0].host=a"
    for options in ([], ["--set", f"{added},gateway.enabled=true,upkeep.enabled=true,stubModel.enabled=true"]):
        rendered = subprocess.check_output(["helm", "template", "rollyard", chart, *options])
        items = [item for item in yaml.safe_load_all(rendered) if item]
        assert own_accounts(items) == {"operator"}
        assert len(of_kind(items, "Ingress", "PodDisruptionBudget")) == len(options)


def ingress_of(**path):
    return {"server": {"ingress": {"enabled": True, "hosts": [HOSTS[0] | {"paths": [path]}]}}}


@pytest.mark.long
@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"redis": {"podLabels": {"app.kubernetes.io/component": "cache"}}}, "podLabels of redis"),
        ({"server": {"podLabels": {"rollyard.dev/release": "a"}}}, "rollyard.dev/release"),
        ({"server": {"serviceAccount": {"create": False}}}, "serviceAccount.name"),
        ({"operator": {"serviceAccount": {"create": False, "name": "default"}}}, "rights to jobs' pods"),
        ({"server": {"podDisruptionBudget": {"enabled": True, "minAvailable": 1, "maxUnavailable": 1}}}, "both"),
        ({"server": BUDGET | {"replicas": 2}, "archive": {"volume": {"enabled": True}}}, "block a drain"),
        ({"server": {"service": {"nodePort": 30800}}}, "server.service.type"),
        ({"server": {"ingress": {"enabled": True}}}, "no hosts"),
        (ingress_of(path="/"), "publishMetrics"),
        (ingress_of(path="/v1|/.*", pathType="ImplementationSpecific"), "publishMetrics"),
    ],
)
def test_settings_that_would_do_harm_are_refused(values, complaint):
    done = template(values)
    assert done.returncode != 0
    assert complaint in done.stderr


@pytest.mark.parametrize(
    ("repository", "tag", "policy"),
    [
        ("rollyard/platform", "v1", "Never"),
        ("mine", "dev", "Never"),
        ("example.com/rollyard/platform", "dev", "Always"),
    ],
)
def test_only_an_image_from_a_registry_is_pulled(repository, tag, policy):
    image = {"repository": repository, "tag": tag, "pullPolicy": "Always"}
    found = pods(render(image=image, redis={"image": image}, **OPTIONAL))
    assert {container["imagePullPolicy"] for pod in found.values() for container in pod["containers"]} == {policy}
