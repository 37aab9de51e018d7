"""What the chart renders for a replicated Redis, and for another's Sentinels."""

from tests.chart import test_templates
from tests.chart.test_templates import component, env, of_kind, pods, render, template

pytestmark = test_templates.pytestmark


def test_a_replicated_redis_keeps_its_first_volume_and_admits_only_servers_and_its_own_pods():
    single, items = render(), render(redis={"replicated": True})
    (before,), (after,) = (of_kind(each, "StatefulSet") for each in (single, items))
    # Kubernetes would refuse a change to any other field.
    assert before["metadata"] == after["metadata"]
    assert {key for key, value in after["spec"].items() if before["spec"].get(key) != value} == {"replicas", "template"}

    services = {f"{item['metadata']['name']}.rl.svc:26379" for item in of_kind(items, "Service")}
    sentinels = set(env(items, "server")["ROLLYARD_REDIS_SENTINELS"].split(","))
    assert len(sentinels & services) == 3

    (rule,) = next(item for item in of_kind(items, "NetworkPolicy") if component(item) == "redis")["spec"]["ingress"]
    admitted = {peer["podSelector"]["matchLabels"]["app.kubernetes.io/component"] for peer in rule["from"]}
    assert (admitted, {port["port"] for port in rule["ports"]}) == ({"server", "redis"}, {6379, 26379})
    assert [item["spec"]["maxUnavailable"] for item in of_kind(items, "PodDisruptionBudget")] == [1]
    assert pods(items)["redis"]["affinity"]["podAntiAffinity"]


def test_external_sentinels_reach_the_server_and_need_the_primarys_name():
    secret = {"name": "mine", "key": "password"}
    external = {"sentinels": ["a:1", "b:2"], "sentinelPasswordSecret": secret, "minReplicas": 0}
    found = env(render(redis={"external": external | {"url": "redis://mymaster"}}), "server")
    assert {name.removeprefix("ROLLYARD_REDIS_"): value for name, value in found.items() if "REDIS" in name} == {
        "URL": "redis://mymaster",
        "SENTINELS": "a:1,b:2",
        "SENTINEL_PASSWORD": secret,
        "MIN_REPLICAS": "0",
    }
    assert "without redis.external.url" in template({"redis": {"external": external}}).stderr
