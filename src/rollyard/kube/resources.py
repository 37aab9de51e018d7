"""Creating and deleting RolloutJobs."""

from rollyard.kube.api import PLURAL, Cluster, KubeError, blocking_cluster, route
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError


def create_rollout_job(manifest: JsonObject, context: str | None = None, namespace: str | None = None) -> str:
    """Returns the UID, which is the job's id. The namespace defaults to the manifest's, then the context's."""
    metadata = manifest["metadata"]
    with blocking_cluster(context, namespace or metadata.get("namespace")) as (cluster, wait):
        placed = manifest | {"metadata": metadata | {"namespace": cluster.namespace}}
        try:
            return str(wait(cluster.create(route(PLURAL, cluster.namespace), placed))["metadata"]["uid"])
        except KubeError as error:
            if error.reason == "AlreadyExists":
                delete = f"kubectl delete rolloutjob {metadata['name']} -n {cluster.namespace}"
                message = f"{error}: choose another name, or run `{delete}`, which keeps its rollouts"
                raise RollyardError(message, error.code) from None
            if error.code == ErrorCode.NOT_FOUND and not error.reason:
                raise RollyardError("this cluster has no RolloutJob resource: install the chart", error.code) from None
            raise


def delete_rollout_job(name: str, job_id: str, context: str | None = None, namespace: str | None = None) -> None:
    """Delete the RolloutJob whose UID is `job_id`, if there is one. Another of the same name is left alone."""
    with blocking_cluster(context, namespace) as (cluster, wait):
        if home := wait(_namespace_of(cluster, name, job_id)):
            wait(cluster.delete(route(PLURAL, home, name), job_id))


async def _namespace_of(cluster: Cluster, name: str, job_id: str) -> str | None:
    # One server can take jobs from several namespaces.
    try:
        found = await cluster.items(route(PLURAL, None), fieldSelector=f"metadata.name={name}")
    except KubeError as error:
        if error.code not in (ErrorCode.FORBIDDEN, ErrorCode.NOT_FOUND):
            raise
        return cluster.namespace
    return next((job["metadata"]["namespace"] for job in found if job["metadata"]["uid"] == job_id), None)
