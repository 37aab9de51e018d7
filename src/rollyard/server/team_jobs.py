"""What a job that a team creates over HTTP may ask for, and who may run which jobs.

Kubernetes has not checked who made such a job, and the operator starts its sandboxes with the operator's own rights.
So it gets only those sandboxes that the team could start directly.
"""

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.jobs import JOB_ID, NewJob
from rollyard.schemas.keys import TeamCaller
from rollyard.schemas.spec import JobSpec, Sandboxes
from rollyard.server.services import Services
from rollyard.server.settings import Settings
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.sandboxes.requests import check_image


async def check_team_job(new: NewJob, namespace: str, services: Services) -> None:
    existing = await services.store.jobs.by_id(new.job_id)
    if existing and existing.namespace != namespace:
        raise RollyardError(f"job_id {new.job_id} is taken: pick another at random", ErrorCode.CONFLICT)
    if JOB_ID.fullmatch(new.name):
        # Whoever asked for a deleted job by that id would get this one.
        raise RollyardError("a team's job cannot have a name in the form of a job's id")
    _check_team_may_run(new.spec, services.settings)
    if new.spec.sandboxes or new.spec.shares_container:
        _check_sandboxes(new.spec, services.settings)


def check_may_run(job: StoredJob, team: TeamCaller | None, settings: Settings) -> None:
    """Before a team or the admin gets a job's leases, or a key to them."""
    if team:
        _check_team_may_run(job.spec, settings)
    elif job.by_team:
        # The operator asks by id, and a team can delete a RolloutJob's job and give that id to one of its own.
        message = f"a team created job {job.name}, so it runs only under a key or an identity of that team"
        raise RollyardError(message, ErrorCode.FORBIDDEN)


def _check_team_may_run(spec: JobSpec, settings: Settings) -> None:
    """An attempt's token starts sandboxes."""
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
