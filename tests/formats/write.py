"""Writes a data directory in the current format, and what it reads as: python -m tests.formats.write"""

import asyncio
import json
import os
import shutil
import tempfile
from pathlib import Path

from rollyard import AsyncRolloutStore
from rollyard.store.redis.keys import FORMAT
from tests.formats.long_job import digest_of_calls, long_job
from tests.formats.training_jobs import rescored_job, resumed_job, take_checkpoint
from tests.store.test_rescoring import episodes
from tests.support.sample_job import everything, sample_job


async def write(target, make_job, read):
    target.mkdir()
    expected = {}
    with tempfile.TemporaryDirectory() as folder:
        # One job is archived as far as it can be, and one is all in Redis.
        for after_seconds in ("0", "1e9"):
            os.environ["ROLLYARD_ARCHIVE_AFTER_SECONDS"] = after_seconds
            async with AsyncRolloutStore.open(folder) as store:
                job = await make_job(store)
                await asyncio.sleep(10)
                expected[job.id] = await read(store, job.id)
        for part in ("redis", "archive"):
            shutil.copytree(Path(folder, part), target / "data" / part)
    (target / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    folder = Path(__file__).with_name(str(FORMAT))
    asyncio.run(write(folder, sample_job, everything))
    asyncio.run(write(folder / "long", long_job, digest_of_calls))
    asyncio.run(write(folder / "resumed", resumed_job, take_checkpoint))
    asyncio.run(write(folder / "rescored", rescored_job, episodes))
