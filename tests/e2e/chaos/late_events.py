"""The operator's `sitecustomize`: for a while after FLAG is touched, pod events reach it 10 s late."""

import asyncio
import time
from pathlib import Path

from rollyard.kube.api import Cluster

FLAG, PROOF = Path("/tmp/be-late"), Path("/tmp/was-late")
DELAY_SECONDS, SPELL_SECONDS = 10, 15
watch = Cluster.watch


async def watch_late(*arguments, **query):
    events = asyncio.Queue()

    async def receive():
        try:
            async for event in watch(*arguments, **query):
                now = time.time()
                events.put_nowait((now, FLAG.exists() and now < FLAG.stat().st_mtime + SPELL_SECONDS, event))
        finally:
            events.put_nowait(None)

    receiving = asyncio.create_task(receive())
    try:
        while received := await events.get():
            arrived, is_late, event = received
            if is_late:
                await asyncio.sleep(arrived + DELAY_SECONDS - time.time())
                PROOF.touch()
            yield event
        await receiving
    finally:
        receiving.cancel()


Cluster.watch = watch_late
