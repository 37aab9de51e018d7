"""Reading one job's rollouts, from Redis or the archive, and writing their payloads into another as they are stored."""

from collections.abc import Callable, Iterator

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.store.reading.reader import Reader
from rollyard.store.redis.link import Argument, Link
from rollyard.store.redis.scripts import Script
from rollyard.store.rescoring.episodes import Episode
from rollyard.store.rollouts.stored import StoredRollout

_PUT = Script("rescoring/put_fields", when_full=False)

_AT_ONCE = 100
# The sizes of rows and results are not known ahead, so their number bounds a batch too.
_READ_AT_ONCE = 25
_BATCH_BYTES = 4 << 20

GroupFields = Callable[[StoredRollout], dict[str, bytes]]


class Payloads:
    def __init__(self, link: Link, reader: Reader) -> None:
        self._link = link
        self._reader = reader

    async def next_groups(self, job_id: str, first: int, stop: int) -> list[StoredRollout]:
        """The states of as many whole groups, from rollout `first` on, as one copy takes."""
        numbers = range(first, min(first + _AT_ONCE, stop))
        rollouts = await self.states(job_id, numbers)
        return rollouts + await self.states(job_id, range(numbers.stop, rollouts[-1].group_numbers.stop))

    async def states(self, job_id: str, numbers: range) -> list[StoredRollout]:
        rollouts = await self._reader.states(job_id, numbers)
        if len(rollouts) < len(numbers):
            raise RollyardError(f"some of its rollouts {numbers[0]} to {numbers[-1]} are gone", ErrorCode.NOT_FOUND)
        return rollouts

    async def copy(
        self,
        old_id: str,
        new_id: str,
        first: int,
        copies: list[tuple[StoredRollout, Episode]],
        group_fields: GroupFields | None = None,
    ) -> bool:
        """False if the new job no longer waits for the copy that starts at its rollout `first`.

        `group_fields` is given each old rollout, with its labels and row read, and returns further fields to write.
        """
        for batch in _batches(copies):
            fields = await self._read(old_id, batch, group_fields)
            for rollout, _ in batch:
                rollout.data = {}
            if not await self._put(new_id, first, fields):
                return False
        return True

    async def _read(
        self, old_id: str, batch: list[tuple[StoredRollout, Episode]], group_fields: GroupFields | None
    ) -> dict[str, bytes]:
        """The batch's payloads, under their new names."""
        wanted = {
            rollout.number: [*(rollout.group_fields() if group_fields else []), *episode.sources.values()]
            for rollout, episode in batch
        }
        await self._reader.fill(old_id, [rollout for rollout, _ in batch], lambda rollout: wanted[rollout.number])
        fields: dict[str, bytes] = {}
        for rollout, episode in batch:
            # Only a try that was cut short has no ending, and that is its rollout's last.
            may_lack = [f"{rollout.number}.{len(rollout.tries)}"] if "swept" in rollout.state else []
            if lacking := [
                name for name in wanted[rollout.number] if name not in rollout.data and name not in may_lack
            ]:
                # One that had not finished when its state was read may have gone to the archive since.
                code = ErrorCode.INTERNAL if "sequence" in rollout.state else ErrorCode.UNAVAILABLE
                raise RollyardError(f"its stored field {lacking[0]} is gone", code)
            fields |= {new: rollout.data[old] for new, old in episode.sources.items() if old in rollout.data}
            if group_fields:
                fields |= group_fields(rollout)
        return fields

    async def _put(self, job_id: str, first: int, fields: dict[str, bytes]) -> bool:
        """In parts, since one rollout's artifacts can be more than Redis takes in a command."""
        pairs: list[Argument] = []
        size = 0
        for name, value in fields.items():
            if size >= _BATCH_BYTES:
                if not await self._link.run(_PUT, job_id, first, *pairs):
                    return False
                pairs = []
                size = 0
            pairs += [name, value]
            size += len(value)
        return bool(await self._link.run(_PUT, job_id, first, *pairs))


def _batches(copies: list[tuple[StoredRollout, Episode]]) -> Iterator[list[tuple[StoredRollout, Episode]]]:
    """As many as are safe to hold in memory at once."""
    batch: list[tuple[StoredRollout, Episode]] = []
    held = 0
    for rollout, episode in copies:
        batch.append((rollout, episode))
        held += episode.size
        if held >= _BATCH_BYTES or len(batch) == _READ_AT_ONCE:
            yield batch
            batch = []
            held = 0
    if batch:
        yield batch
