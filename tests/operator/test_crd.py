import json
from pathlib import Path

import yaml

from rollyard.worker.contract import attempt_environment
from rollyard_operator import crd, reference

COMMITTED = Path(__file__).parents[2] / "charts/rollyard/crds/rolloutjobs.yaml"


def test_the_committed_crd_is_the_models():
    assert COMMITTED.read_text() == crd.render(), f"run: python -m rollyard_operator.crd > {COMMITTED}"


def test_the_committed_reference_is_the_models():
    page = COMMITTED.parents[3] / "docs/rolloutjob.md"
    assert page.read_text() == reference.render(), f"run: python -m rollyard_operator.reference > {page}"


def test_kubectl_explain_describes_every_field():
    def undescribed(schema, where):
        for name, field in schema.get("items", schema).get("properties", {}).items():
            if not field.get("description"):
                yield f"{where}.{name}"
            # Kubernetes describes a pod's own fields.
            if not f"{where}.{name}".endswith("podTemplate.spec"):
                yield from undescribed(field, f"{where}.{name}")

    root = yaml.safe_load(crd.render())["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    assert [*undescribed(root["spec"], "spec"), *undescribed(root["status"], "status")] == []


def test_no_map_refuses_every_key():
    def closed(schema, where):
        schema = schema.get("items", schema)
        contents = {"properties", "additionalProperties", "x-kubernetes-preserve-unknown-fields"}
        if schema.get("type") == "object" and not contents & schema.keys():
            yield where
        for name, field in schema.get("properties", {}).items():
            yield from closed(field, f"{where}.{name}")

    root = yaml.safe_load(crd.render())["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    assert [*closed(root["spec"], "spec"), *closed(root["status"], "status")] == []


def pod_spec(**options):
    root = yaml.safe_load(crd.render(**options))["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    return root["spec"]["properties"]["podTemplate"]["properties"]["spec"]


def test_a_template_takes_the_fields_that_only_an_older_kubernetes_has():
    fields = pod_spec()["properties"]
    assert "workloadRef" in fields
    assert "source" in fields["resourceClaims"]["items"]["properties"]


def test_the_crd_for_a_newer_kubernetes_keeps_unknown_fields_at_every_depth():
    def keeps(schema):
        schema = schema.get("items", schema)
        if "properties" in schema:
            yield schema.get("x-kubernetes-preserve-unknown-fields", False)
            for field in schema["properties"].values():
                yield from keeps(field)

    assert set(keeps(pod_spec(keep_unknown_pod_fields=True))) == {True}
    assert set(keeps(pod_spec())) == {False}


def test_every_variable_of_the_contract_is_refused_at_apply():
    lease = dict.fromkeys(["token", "rollout_id", "sample", "attempt", "split", "input", "model", "model_key"], "x")
    names = attempt_environment(lease | {"env": {}}, url="u", input_file="i", result_file="r", artifacts_dir="a")
    assert sorted(name for name in names if name.startswith("ROLLYARD_")) == crd.CONTRACT_VARIABLES


def test_the_crd_fits_in_the_annotation_of_a_client_side_apply():
    assert len(json.dumps(yaml.safe_load(COMMITTED.read_text()), separators=(",", ":"))) < 200 << 10
