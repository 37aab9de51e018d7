"""What running a job here needs of a client. `rollyard.client` imports this package, so it is not imported here."""

from typing import Protocol

from rollyard.schemas.jobs import Job
from rollyard.schemas.registry import Model
from rollyard.schemas.runner import Lease, LeaseRequest, Leases, Report, Scope


class JobClient(Protocol):
    """The calls that a runner makes on one job's behalf."""

    @property
    def url(self) -> str: ...

    async def lease(self, request: LeaseRequest) -> Leases: ...

    async def live_leases(self) -> list[Lease]: ...

    async def finish(self, reports: list[Report]) -> None: ...

    async def fail_job(self, message: str) -> Job: ...

    async def make_key(self, scope: Scope) -> str: ...


class Store(Protocol):
    async def get_job(self, job: str) -> Job: ...

    async def list_models(self, *, namespace: str | None = None) -> list[Model]: ...

    def _runner_client(self, job_id: str) -> JobClient: ...
