"""What a job that a team creates over HTTP may ask for, and which jobs a team may run.

Kubernetes has not checked who made such a job, and the operator starts its sandboxes with the operator's own rights.
So it gets only those sandboxes that the team could start directly.
"""

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.jobs import NewJob
from rollyard.schemas.spec import JobSpec, Sandboxes
from rollyard.server.services import Services
from rollyard.server.settings import Settings
from rollyard.store.jobs.lifecycle import taken_id
from rollyard.store.sandboxes.requests import check_image


async def check_team_job(new: NewJob, namespace: str, services: Services) -> None:
    existing = await services.store.jobs.by_id(new.job_id)
    if existing and existing.namespace != namespace:
        raise taken_id(new.job_id)
    check_team_may_run(new.spec, services.settings)
    if new.spec.sandboxes or new.spec.shares_container:
        _check_sandboxes(new.spec, services.settings)


def check_team_may_run(spec: JobSpec, settings: Settings) -> None:
    """Before a team gets a job's leases or a key to them, since an attempt's token starts sandboxes."""
    if settings.sandbox_provider == "local" and (spec.sandboxes or spec.shares_container):
        message = "this server runs sandboxes as its own user, so only the admin key can run a job that uses them"
        raise RollyardError(message, ErrorCode.FORBIDDEN)


def _check_sandboxes(spec: JobSpec, settings: Settings) -> None:
    advice = "create the job as a RolloutJob, which Kubernetes checks"
    if spec.sandboxes is None:
        message = f"verifier.sameContainer and tasks.harbor have the operator start pods of any image: {advice}"
        raise RollyardError(message, ErrorCode.FORBIDDEN)
    offered = settings.sandboxes or Sandboxes()
    if spec.sandboxes.pod_template != offered.pod_template:
        raise RollyardError(f"sandboxes.podTemplate differs from the release's: {advice}", ErrorCode.FORBIDDEN)
    # Only a `*` of the release's can match one of the job's, so a pattern passes only if all that it stands for does.
    for image in [*spec.sandboxes.images, *(warm.image for warm in spec.sandboxes.warm)]:
        check_image(image, offered, f"the release's `sandboxes`, or {advice}")
