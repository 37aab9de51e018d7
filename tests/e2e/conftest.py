"""These tests need ROLLYARD_E2E_CONTEXT, and images built beforehand. ROLLYARD_E2E_VALUES names a values file."""

import os
import uuid
from pathlib import Path

import pytest

from rollyard.client.blocking import RolloutStore
from rollyard.kube.discovery import cluster_server
from tests.support.cluster import Release

CHART = Path(__file__).parents[2] / "charts/rollyard"


@pytest.fixture(scope="session")
def release():
    context = os.environ.get("ROLLYARD_E2E_CONTEXT")
    if not context:
        pytest.fail("set ROLLYARD_E2E_CONTEXT to the kube context that the cluster tests may use", pytrace=False)
    values = os.environ.get("ROLLYARD_E2E_VALUES")
    release = Release(context, f"rollyard-e2e-{uuid.uuid4().hex[:6]}")
    release.kubectl("create", "namespace", release.namespace)
    try:
        # Helm leaves alone a CRD that is already there.
        release.kubectl("apply", "--server-side", "--force-conflicts", "-f", CHART / "crds")
        options = ["--values", values] if values else []
        release.helm("install", "rollyard", CHART, *options, "--set", "stubModel.enabled=true", "--wait")
        with (
            cluster_server(context, release.namespace) as (url, key),
            RolloutStore.connect(url, key=key, patience=120) as release.store,
        ):
            yield release
        log = release.kubectl("logs", "deployment/rollyard-operator").stdout
        assert "Traceback" not in log, log
    finally:
        _remove(release)


def _remove(release):
    # A failed test may have left no operator to take the finalizers off.
    for job in release.kubectl("get", "rolloutjobs", "-o", "name", check=False).stdout.split():
        release.kubectl("patch", job, "--type=merge", "-p", '{"metadata": {"finalizers": null}}', check=False)
    release.kubectl("delete", "namespace", release.namespace, "--wait=false")
