"""Copies of consumers' ledgers. They last as long as their job, and a checkpoint only names one."""

import hashlib
import zlib

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.groups import CheckpointName
from rollyard.store.consumers.ledger import Ledger
from rollyard.store.jobs.lifecycle import StoredJob, missing_job
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link
from rollyard.store.redis.scripts import Script

_SAVE = Script("consumers/save_checkpoint")


async def save(link: Link, job: StoredJob, consumer: str, ledger: Ledger) -> CheckpointName:
    """Named for its content, so a repeat stores nothing new. The secret tells apart jobs that had the same id."""
    text = ledger.encoded()
    digest = hashlib.blake2b(text, digest_size=16, key=job.secret).hexdigest()
    if not await link.run(_SAVE, job.id, f"{consumer} {digest}", zlib.compress(text)):
        raise missing_job(job.id)
    return CheckpointName(job.id, consumer, digest)


async def load(link: Link, job: StoredJob, consumer: str, digest: str) -> Ledger:
    packed = await link.call("HGET", keys.key(job.id, "checkpoints"), f"{consumer} {digest}")
    if not packed:
        causes = "its text was changed, the job was deleted and made again, or Redis was restored from an older backup"
        message = f"job {job.name} has no such checkpoint of consumer {consumer}: {causes}"
        raise RollyardError(message, ErrorCode.NOT_FOUND)
    return Ledger.parse(zlib.decompress(packed))
