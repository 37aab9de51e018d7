"""The tutorial on one machine, and then the whole manual's cluster commands, in a namespace of their own."""

import json
import os
import re
import uuid

import pytest

from tests.support.cluster import Release, chosen_context, remove
from tests.support.manual import PAGES, ROOT, Reader, blocks

pytestmark = [pytest.mark.e2e, pytest.mark.long, pytest.mark.timeout(1200)]

# The chart's page ends with restarts, which the others would have to wait for.
ORDER = ["README", "tutorial", "kubernetes", "api", "operating", "chart"]


@pytest.fixture
def release():
    release = Release(chosen_context(), f"rollyard-manual-{uuid.uuid4().hex[:6]}")
    release.kubectl("create", "namespace", release.namespace)
    yield release
    remove(release)


def for_this_cluster(commands, release):
    target = re.sub("^kind-.*", "kind", release.context)
    values = ROOT / (os.environ.get("ROLLYARD_E2E_VALUES") or "charts/rollyard/values-minikube.yaml")
    for written, meant in {
        "--context minikube": f"--context {release.context}",
        "build_images.sh": f"build_images.sh --target {target}",
        "charts/rollyard/values-minikube.yaml": str(values),
        "/namespaces/default/": f"/namespaces/{release.namespace}/",
    }.items():
        commands = commands.replace(written, meant)
    return commands


def test_a_newcomer_follows_the_manual_to_a_cluster(release, tmp_path):
    pages = {page.stem: blocks(page) for page in PAGES if any(block.mark == "cluster" for block in blocks(page))}
    assert pages.keys() == set(ORDER)
    (tmp_path / "kubeconfig").write_text(release.kubectl("config", "view", "--minify", "--flatten").stdout)
    reader, done = Reader(tmp_path), set()
    reader.type(f"kubectl config set-context --current --namespace {release.namespace}")

    for block in pages["tutorial"]:
        if block.runs_here:
            reader.follow(block)
    for name in ORDER:
        for block in pages[name]:
            if block.mark == "cluster":
                # Several pages build and install, which one release needs once.
                lines = [line for line in block.text.splitlines(keepends=True) if line not in done]
                done |= {line for line in lines if line.startswith(("scripts/build_images.sh", "helm install"))}
                reader.type(for_this_cluster("".join(lines), release))
        if name == "tutorial":
            check_the_same_job_ran_in_both_places(reader, release)


def check_the_same_job_ran_in_both_places(reader, release):
    def rewards(*where):
        records = map(json.loads, reader.type(" ".join(["rollyard export mine", *where])).splitlines())
        return [(record["task_id"], record["state"], record["output"], record["reward"]) for record in records]

    assert rewards("--context", release.context) == rewards()
    assert [(task, state) for task, state, *_ in rewards()] == [("eggs", "succeeded")] * 2 + [("pens", "succeeded")] * 2
