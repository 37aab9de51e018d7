"""The operator's `sitecustomize`: for a while after FLAG is touched, pod events reach their handler 10 s late."""

import asyncio
import time
from pathlib import Path

import kopf

FLAG, PROOF = Path("/tmp/be-late"), Path("/tmp/was-late")
DELAY_SECONDS, SPELL_SECONDS = 10, 15
on_event = kopf.on.event


def late(handler):
    events, tasks = asyncio.Queue(), []

    async def deliver():
        while True:
            arrived, is_late, arguments = await events.get()
            if is_late:
                await asyncio.sleep(arrived + DELAY_SECONDS - time.time())
                PROOF.touch()
            await handler(**arguments)

    async def receive(**arguments):
        if not tasks:
            tasks.append(asyncio.create_task(deliver()))
        now = time.time()
        events.put_nowait((now, FLAG.exists() and now < FLAG.stat().st_mtime + SPELL_SECONDS, arguments))

    return receive


def on_event_late(*resource, **options):
    register = on_event(*resource, **options)
    return (lambda handler: register(late(handler))) if "pods" in resource else register


kopf.on.event = on_event_late
