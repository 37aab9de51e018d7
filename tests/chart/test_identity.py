"""What the chart grants for Kubernetes identities."""

import json
import shutil

import pytest

from rollyard.server.identity.reviews import VERBS
from tests.chart.test_templates import env, of_kind, pods, render, template

BOTH = {"kubernetesIdentity": {"enabled": True}, "aggregatedRoles": {"enabled": True}}

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not shutil.which("helm"), reason="helm is not installed")]


def outside(items):
    """The objects that are not in the release's namespace."""
    return [item for item in items if item["metadata"].get("namespace") != "rl"]


def test_by_default_nothing_is_outside_the_releases_namespace():
    assert outside(render()) == []


def test_two_releases_share_no_object_but_the_entry_for_a_namespace():
    first, second = (
        {(item["kind"], item["metadata"]["name"]) for item in outside(render(name, **BOTH))} for name in ("a", "b")
    )
    assert first & second == {("ConfigMap", "rollyard.rl")}


def test_only_the_server_reviews_and_callers_reach_only_named_objects():
    items = render(**BOTH, gateway={"enabled": True}, operator={"extraNamespaces": ["team-a"]})
    assert {name for name, pod in pods(items).items() if pod["automountServiceAccountToken"]} == {"server", "operator"}
    assert json.loads(env(items, "server")["ROLLYARD_IDENTITY_NAMESPACES"]) == ["rl", "team-a"]
    rules = {role["metadata"]["name"]: role["rules"] for role in of_kind(items, "Role", "ClusterRole")}
    granted = [
        (rule["resources"], rule.get("resourceNames"))
        for binding in of_kind(items, "RoleBinding", "ClusterRoleBinding")
        if binding["subjects"][0]["kind"] == "Group"
        for rule in rules[binding["roleRef"]["name"]]
    ]
    assert sorted(granted) == [
        (["configmaps"], ["rollyard.rl", "rollyard.team-a"]),
        (["services/proxy"], ["rollyard-server:http"]),
    ]
    for kubernetes_role, count in (("view", 1), ("edit", 2), ("admin", 3)):
        verbs = rules[f"rl:rollyard-{kubernetes_role}"][0]["verbs"]
        assert [needed for needed in VERBS.values() if set(needed) <= set(verbs)] == list(VERBS.values())[:count]


def test_a_cluster_wide_release_has_one_entry_for_every_namespace():
    items = render(**BOTH, operator={"clusterWide": True})
    assert [item["metadata"]["name"] for item in of_kind(outside(items), "ConfigMap")] == ["rollyard"]
    assert env(items, "server")["ROLLYARD_IDENTITY_NAMESPACES"] == "[]"


def test_the_default_account_is_not_given_the_right_to_review():
    refused = template(BOTH | {"server": {"serviceAccount": {"create": False, "name": "default"}}})
    assert "server.serviceAccount.name is default" in refused.stderr
