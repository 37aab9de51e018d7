"""Requests about given rollouts, which may be many and of several jobs."""

from collections.abc import Iterable, Iterator

from rollyard.client.deadline import Deadline, backlog
from rollyard.client.transport import Transport, path
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.jobs import Job
from rollyard.schemas.queries import MAX_PAGE, LookedUp, Lookup
from rollyard.schemas.records import Rollout, State

_NAMED = 10


def by_job(rollout_ids: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """Each job's id with some of its rollouts' ids, few enough for one request."""
    if isinstance(rollout_ids, str):
        raise RollyardError("pass a list of rollout ids, not one id")
    jobs: dict[str, list[str]] = {}
    for rollout_id in dict.fromkeys(rollout_ids):
        if not isinstance(rollout_id, str):
            raise RollyardError(f"pass rollout ids, such as a group's `rollout_ids`, not a {type(rollout_id).__name__}")
        jobs.setdefault(rollout_id.partition(".")[0], []).append(rollout_id)
    for job_id, ids in jobs.items():
        for start in range(0, len(ids), MAX_PAGE):
            yield job_id, ids[start : start + MAX_PAGE]


async def finished(
    transport: Transport, rollout_ids: Iterable[str], timeout: float | None, steps: bool
) -> list[Rollout]:
    # A string is left whole, for `by_job` to refuse.
    wanted = rollout_ids if isinstance(rollout_ids, str) else list(rollout_ids)
    deadline = Deadline(timeout)
    found: dict[str, Rollout] = {}
    unfinished: dict[str, State] = {}
    for job_id, ids in by_job(wanted):
        while ids := [rollout_id for rollout_id in ids if rollout_id not in found]:
            asked = Lookup(ids=ids, steps=steps, wait_seconds=deadline.wait_seconds)
            reply = await transport.fetch(LookedUp, "POST", path("jobs", job_id, "lookups"), asked)
            found |= {rollout.id: rollout for rollout in reply.rollouts}
            if reply.unfinished and deadline.passed:
                unfinished |= reply.unfinished
                break
    if unfinished:
        named = [f"{rollout_id} is {state}" for rollout_id, state in unfinished.items()]
        listing = ", ".join(named[:_NAMED])
        if len(named) > _NAMED:
            listing += ", ..."
        first_job_id = next(iter(unfinished)).partition(".")[0]
        job = await transport.fetch(Job, "GET", path("jobs", first_job_id))
        raise deadline.error(f"{len(named)} of {len(wanted)} rollouts have not finished: {listing}; {backlog(job)}")
    return [found[rollout_id] for rollout_id in wanted]
