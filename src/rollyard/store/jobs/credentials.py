"""Keys that are good for one job or one attempt. Each is signed with its job's secret, so none is stored."""

import hmac
from typing import NamedTuple

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.jobs import JOB_ID
from rollyard.store.jobs.lifecycle import Jobs, StoredJob
from rollyard.store.redis.keys import AttemptId
from rollyard.store.redis.link import with_retries

PREFIX = "ry-"
_MADE_BY = ".by."


class Grant(NamedTuple):
    scope: str
    job: StoredJob
    subject: str

    @property
    def attempt(self) -> AttemptId:
        return AttemptId.parse(self.subject)

    @property
    def made_by(self) -> str:
        """The id of the team's key that this one was made with, if it was."""
        return self.subject.partition(_MADE_BY)[2]


def issue(job: StoredJob, scope: str, attempt: AttemptId | None = None, *, made_by: str | None = None) -> str:
    claim = f"{PREFIX}{scope}.{attempt or job.id}"
    if made_by:
        claim += _MADE_BY + made_by
    return f"{claim}.{_signature(job, claim)}"


def claimed_subject(key: str) -> str:
    """The job or the attempt that a key says that it is for, which only `verify` can confirm."""
    claim = key.rpartition(".")[0]
    return claim.partition(".")[2]


async def verify(jobs: Jobs, key: str) -> Grant:
    claim, _, signature = key.rpartition(".")
    scope, _, subject = claim.removeprefix(PREFIX).partition(".")
    job_id = subject.partition(".")[0]
    if key.isascii() and JOB_ID.fullmatch(job_id):
        job = await with_retries(jobs.by_id, job_id)
        if job and hmac.compare_digest(signature, _signature(job, claim)):
            return Grant(scope, job, subject)
    raise RollyardError("this key is wrong, or its job has been deleted", ErrorCode.UNAUTHORIZED)


def _signature(job: StoredJob, claim: str) -> str:
    return hmac.digest(job.secret, claim.encode(), "sha256")[:16].hex()
