"""Jobs of the extra namespaces, against a real server and a scripted cluster. tests/e2e has the real one."""

import pytest

from rollyard.kube.api import KubeError, Listing
from rollyard.schemas.errors import ErrorCode
from rollyard_operator.ledger import Ledger
from rollyard_operator.pod_cache import PodCache
from rollyard_operator.pod_parts import Owner
from rollyard_operator.resource import Resource
from tests.operator.test_controller import SETTINGS, SPEC

LISTING = SETTINGS.model_copy(update={"ledger": "ledger", "release_namespace": "home"})


class Cluster:
    """It has no rights in the namespace `gone`."""

    def __init__(self):
        self.ledger, self.jobs, self.finalizers = {}, {}, None

    async def get(self, path, **_):
        name = path.rpartition("/")[2]
        if "/gone/" in path:
            raise KubeError("forbidden", ErrorCode.FORBIDDEN)
        if name in self.jobs:
            return {"metadata": {"uid": self.jobs[name]}}
        if name not in ("ledger", "rolloutjobs", "pods"):
            raise KubeError("not found", ErrorCode.NOT_FOUND)
        return {"data": self.ledger}

    async def listing(self, path, trim, **_):
        await self.get(path)
        return Listing([], "1")

    async def patch(self, path, body):
        if "data" in body:
            self.ledger = {uid: entry for uid, entry in (self.ledger | body["data"]).items() if entry}
        else:
            self.finalizers = body["metadata"]["finalizers"]


@pytest.mark.parametrize(("namespace", "finalizers", "listed"), [("team", [], {"u": "team/a"}), ("home", None, {})])
async def test_a_released_operators_finalizer_comes_off_in_an_extra_namespace(namespace, finalizers, listed):
    cluster = Cluster()
    metadata = {"name": "a", "namespace": namespace, "uid": "u", "resourceVersion": "1"}
    body = {"metadata": metadata | {"finalizers": ["rollyard.dev/cancel-job"]}}
    resource = Resource(cluster, body, Ledger(cluster, None, LISTING))
    await resource.hold(True)
    assert (cluster.finalizers, cluster.ledger, resource.held) == (finalizers, listed, True)
    await resource.hold(False)
    assert (cluster.finalizers, cluster.ledger, resource.held) == ([], {}, False)


async def test_a_full_ledger_keeps_no_job_from_starting():
    class Full(Cluster):
        async def patch(self, path, body):
            raise KubeError("Too long: may not be more than 1048576 bytes", ErrorCode.INVALID)

    ledger, job = Ledger(Full(), None, LISTING), Owner("a", "team", "u")
    await ledger.hold(job, True)
    assert job in ledger


async def test_after_a_restart_only_the_jobs_that_have_gone_or_stay_out_of_reach_are_ended(admin):
    cluster, ids = Cluster(), {}
    for name, namespace in {"kept": "team", "deleted": "team", "replaced": "team", "cut-off": "gone"}.items():
        ids[name] = (await admin.create_job(name, SPEC, namespace=namespace)).job_id
        await Ledger(cluster, admin, LISTING).hold(Owner(name, namespace, ids[name]), True)
    cluster.jobs = {"kept": ids["kept"], "replaced": "another"}
    for patience, left in [(600, {"kept", "cut-off"}), (0, {"kept"})]:
        await Ledger(cluster, admin, LISTING.model_copy(update={"no_access_seconds": patience})).sweep(())
        assert {name for name, job_id in ids.items() if not (await admin.get_job(job_id)).finished} == left
        assert cluster.ledger.keys() == {ids[name] for name in left}
    for job_id in ids.values():
        await admin.delete_job(job_id)


async def test_a_namespace_without_rights_holds_up_only_its_own_jobs():
    cache = PodCache(Cluster(), ["gone", "home"])
    await cache.ensure_listed()
    await cache.ensure_listed("home")
    with pytest.raises(KubeError):
        await cache.ensure_listed("gone")
