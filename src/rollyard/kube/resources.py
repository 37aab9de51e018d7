"""Creating and deleting RolloutJobs."""

import time

from rollyard.kube.api import PLURAL, Cluster, KubeError, blocking_cluster, route
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError

_OPERATOR_SECONDS = 60
_POLL_SECONDS = 0.25


def create_rollout_job(manifest: JsonObject, context: str | None = None, namespace: str | None = None) -> str:
    """Returns the UID, which is the job's id. The namespace defaults to the manifest's, then the context's."""
    metadata = manifest["metadata"]
    with blocking_cluster(context, namespace or metadata.get("namespace")) as (cluster, loop):
        placed = manifest | {"metadata": metadata | {"namespace": cluster.namespace}}
        try:
            return str(loop.wait(cluster.create(route(PLURAL, cluster.namespace), placed))["metadata"]["uid"])
        except KubeError as error:
            if error.reason == "AlreadyExists":
                delete = f"kubectl delete rolloutjob {metadata['name']} -n {cluster.namespace}"
                message = f"{error}: choose another name, or run `{delete}`, which keeps its rollouts"
                raise RollyardError(message, error.code) from None
            if error.code == ErrorCode.NOT_FOUND and not error.reason:
                raise RollyardError("this cluster has no RolloutJob resource: install the chart", error.code) from None
            raise


def wait_for_operator(name: str, context: str | None = None, namespace: str | None = None) -> None:
    """Until the server has this RolloutJob, if there is one. Before that, the name may mean an older job."""
    deadline = time.monotonic() + _OPERATOR_SECONDS
    with blocking_cluster(context, namespace) as (cluster, loop):
        while time.monotonic() < deadline:
            try:
                status = loop.wait(cluster.get(route(PLURAL, cluster.namespace, name))).get("status", {})
            except KubeError as error:
                if error.code in (ErrorCode.FORBIDDEN, ErrorCode.NOT_FOUND, ErrorCode.INVALID):
                    return
                raise
            if status.get("jobId"):
                return
            if status.get("completionTime"):
                raise RollyardError(f"RolloutJob {name} could not run: {status.get('message')}")
            time.sleep(_POLL_SECONDS)
    advice = f"see `kubectl describe rolloutjob {name} -n {cluster.namespace}`"
    message = f"the operator has not taken up RolloutJob {name} after {_OPERATOR_SECONDS} s; {advice}"
    raise RollyardError(message, ErrorCode.TIMEOUT)


def delete_rollout_job(name: str, job_id: str, context: str | None = None, namespace: str | None = None) -> None:
    """Delete the RolloutJob whose UID is `job_id`, if there is one. Another of the same name is left alone."""
    with blocking_cluster(context, namespace) as (cluster, loop):
        if home := loop.wait(_namespace_of(cluster, name, job_id)):
            loop.wait(cluster.delete(route(PLURAL, home, name), job_id))


async def _namespace_of(cluster: Cluster, name: str, job_id: str) -> str | None:
    # One server can take jobs from several namespaces.
    try:
        found = await cluster.items(route(PLURAL, None), fieldSelector=f"metadata.name={name}")
    except KubeError as error:
        if error.code not in (ErrorCode.FORBIDDEN, ErrorCode.NOT_FOUND):
            raise
        return cluster.namespace
    return next((job["metadata"]["namespace"] for job in found if job["metadata"]["uid"] == job_id), None)
