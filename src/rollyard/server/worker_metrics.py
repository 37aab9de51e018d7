"""The counters of all of a server's workers, whichever of them is scraped. Each has the label `worker`."""

import asyncio
from collections.abc import Iterable
from contextlib import closing, suppress
from typing import Any

import orjson
from prometheus_client import REGISTRY
from prometheus_client.core import Metric

from rollyard.server.workers import Worker

# A worker that has stalled is left out, so that the scrape still has the others.
_TIMEOUT_SECONDS = 2


async def offer(worker: Worker) -> None:
    """Give this worker's counters to each connection, for ever."""

    def send(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            writer.write(orjson.dumps(_describe(REGISTRY.collect())))

    async with await asyncio.start_server(send, sock=worker.metrics_listeners[worker.number]):
        await asyncio.Event().wait()


async def gather(worker: Worker) -> list[Metric]:
    if not worker.metrics_listeners:
        return list(REGISTRY.collect())
    others = {number: each for number, each in enumerate(worker.metrics_listeners) if number != worker.number}
    answers = await asyncio.gather(*(_read(*listener.getsockname()) for listener in others.values()))
    by_worker = dict(zip(others, answers, strict=True)) | {worker.number: _describe(REGISTRY.collect())}
    merged: dict[str, Metric] = {}
    for number, families in sorted(by_worker.items()):
        for name, documentation, kind, samples in families:
            family = merged.setdefault(name, Metric(name, documentation, kind))
            for sample_name, labels, value in samples:
                family.add_sample(sample_name, labels | {"worker": str(number)}, value)
    return list(merged.values())


def _describe(families: Iterable[Metric]) -> list[Any]:
    return [(each.name, each.documentation, each.type, [sample[:3] for sample in each.samples]) for each in families]


async def _read(host: str, port: int) -> list[Any]:
    families: list[Any] = []
    with suppress(OSError, orjson.JSONDecodeError):
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            reader, writer = await asyncio.open_connection(host, port)
            with closing(writer):
                families = orjson.loads(await reader.read())
    return families
