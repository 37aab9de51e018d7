"""Which attempts a local worker leased, so that they need not wait to expire once it has gone.

The worker appends each lease's id to a file, and that file stays locked until the worker and its attempts have ended.
An unlocked journal therefore proves that the attempts it names are not running. Nobody else's are touched.
"""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rollyard.local.children import open_private, try_lock
from rollyard.local.protocols import JobClient
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.runner import Report
from rollyard.worker.disk import remove_folder

_JOURNAL = "leases"


@dataclass(frozen=True)
class Journal:
    folder: Path
    descriptor: int

    @property
    def begun(self) -> bool:
        """A worker writes an empty line before it asks for its first lease."""
        return os.fstat(self.descriptor).st_size > 0

    @property
    def has_leases(self) -> bool:
        return os.fstat(self.descriptor).st_size > 1

    async def report_lost(self, client: JobClient, message: str, log: str) -> None:
        """For a worker that one of its attempts may have killed: released, that one would come back for ever."""
        held = await _still_held(client, self.folder)
        await client.finish([Report(id=attempt, ending="lost", message=message, log=log) for attempt in held])


@contextmanager
def new_journal(job_id: str) -> Iterator[Journal]:
    """A private folder for one worker, and its journal. `release_abandoned` removes both."""
    folder = Path(tempfile.mkdtemp(prefix=f"rollyard-{job_id}-"))
    draft = folder / f"{_JOURNAL}.new"
    with open_private(draft) as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        draft.rename(folder / _JOURNAL)
        yield Journal(folder, journal.fileno())


async def release_abandoned(client: JobClient, job_id: str) -> None:
    """Give back what this job's dead workers on this machine still hold."""
    for folder in Path(tempfile.gettempdir()).glob(f"rollyard-{job_id}-*"):
        with suppress(FileNotFoundError, PermissionError), (folder / _JOURNAL).open("rb") as journal:
            if folder.stat().st_uid != os.getuid() or not try_lock(journal):
                continue
            try:
                held = await _still_held(client, folder)
                await client.finish([Report(id=attempt, ending="released") for attempt in held])
            except RollyardError as error:
                if error.code != ErrorCode.NOT_FOUND:
                    raise
            remove_folder(folder)


async def _still_held(client: JobClient, folder: Path) -> set[str]:
    live = {lease.id for lease in await client.live_leases()}
    with (folder / _JOURNAL).open() as journal:
        return live.intersection(line.rstrip() for line in journal)
