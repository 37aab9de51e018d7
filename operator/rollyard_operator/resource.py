"""Writing to one RolloutJob: its status, its Events and its finalizer."""

from collections import defaultdict
from datetime import UTC, datetime

from rollyard.kube.api import GROUP, PLURAL, Cluster, KubeError, route
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode
from rollyard.schemas.status import JobStatus
from rollyard_operator.ledger import Ledger
from rollyard_operator.pod_parts import Owner
from rollyard_operator.status import Event, events
from rollyard_operator.wakeup import Every

_FINALIZER = f"{GROUP}/cancel-job"
_REPEAT_WARNING_SECONDS = 60


class Resource:
    """`body` is as the watch last showed it. `status` is as we last wrote it, which may be newer."""

    def __init__(self, cluster: Cluster, body: JsonObject, ledger: Ledger | None = None) -> None:
        metadata = body["metadata"]
        self.owner = Owner.of(metadata, metadata["namespace"])
        self.body = body
        self.gone = False
        self.status = JobStatus.model_validate(body.get("status", {}))
        self._cluster = cluster
        self._path = route(PLURAL, self.owner.namespace, self.owner.name)
        self._ledger = ledger if ledger and ledger.covers(self.owner.namespace) else None
        self._held = _FINALIZER in metadata.get("finalizers", [])
        self._warnings: dict[str, Every] = defaultdict(lambda: Every(_REPEAT_WARNING_SECONDS))

    @property
    def deleted(self) -> bool:
        return self.gone or "deletionTimestamp" in self.body["metadata"]

    @property
    def held(self) -> bool:
        return self._held or (self._ledger is not None and self.owner in self._ledger)

    async def refresh(self) -> None:
        """A watch that broke can miss a deletion."""
        try:
            body = await self._cluster.get(self._path)
        except KubeError as error:
            if error.code != ErrorCode.NOT_FOUND:
                raise
            self.gone = True
            return
        if body["metadata"]["uid"] != self.owner.uid:
            self.gone = True
        elif body["metadata"]["generation"] >= self.body["metadata"]["generation"]:
            self.body = body

    async def hold(self, held: bool) -> None:
        """While held, a deletion made in the operator's absence still cancels the job."""
        if self._ledger:
            await self._ledger.hold(self.owner, held)
        await self._set_finalizer(held and not self._ledger)

    async def _set_finalizer(self, held: bool) -> None:
        while held != self._held and not self.gone:
            metadata = self.body["metadata"]
            finalizers = [other for other in metadata.get("finalizers", []) if other != _FINALIZER]
            if held:
                finalizers.append(_FINALIZER)
            change = {"finalizers": finalizers, "resourceVersion": metadata["resourceVersion"]}
            try:
                await self._cluster.patch(self._path, {"metadata": change})
                self._held = held
            except KubeError as error:
                if error.code not in (ErrorCode.CONFLICT, ErrorCode.NOT_FOUND):
                    raise
                await self.refresh()

    async def write(self, status: JobStatus) -> None:
        if status == self.status:
            return
        patch = {"metadata": {"uid": self.owner.uid}, "status": status.model_dump(mode="json")}
        await self._cluster.patch(f"{self._path}/status", patch)
        old = self.status
        self.status = status
        for event in events(old, status):
            if event.type == "Normal" or status.completion_time or self._warnings[event.reason].due():
                await self.post(event)

    async def post(self, event: Event) -> None:
        owner = self.owner
        now = datetime.now(UTC).isoformat(timespec="seconds")
        say = owner.log.info if event.type == "Normal" else owner.log.warning
        say("job_event", reason=event.reason, message=event.message)
        body = event._asdict() | {
            "metadata": {"generateName": f"{owner.name.replace('.', '-')}-"},
            "involvedObject": owner.reference | {"namespace": owner.namespace},
            "source": {"component": "rollyard-operator"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self._cluster.create(route("events", owner.namespace), body)
        except KubeError as error:
            owner.log.warning("event_not_posted", error=str(error))

    async def delete(self) -> None:
        await self._cluster.delete(self._path, self.owner.uid)
