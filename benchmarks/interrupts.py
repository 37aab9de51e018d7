"""How long a weight update takes to enter while long generations run: interrupting them, and waiting for them."""

import argparse
import asyncio
import sys
import time
from collections.abc import Sequence

import openai

from benchmarks.harness import hardware, markdown_table, positive, say
from benchmarks.scale.rig import KEY, expect, start
from rollyard import AsyncRolloutStore, Model, to_sequences
from rollyard.client.runner import RunnerClient
from rollyard.devmodel.engine import Completion, Engine, Sampling, Token
from rollyard.devmodel.serving import serve_in_thread
from rollyard.devmodel.stub import ByteTokenizer
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import ModelCall
from rollyard.schemas.runner import LeaseRequest

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS_PER_SECOND = 20
_INTERRUPTS = 5
_PAUSE_SECONDS = 2
_ANY_TOKEN = 1000


class _AnyIds(ByteTokenizer):
    size = 1 << 20

    def decode(self, ids: Sequence[int]) -> str:
        return "x" * len(ids)


async def _generate_slowly(prompt: list[int], sampling: Sampling) -> Completion:
    completion, tokenizer = Completion(), _AnyIds()
    while not completion.finish_reason:
        await asyncio.sleep(1 / _TOKENS_PER_SECOND)
        completion.add(Token(_ANY_TOKEN, -1.0), sampling, tokenizer, end_ids=())
    return completion


async def _measure(url: str, engine_url: str, calls: int, seconds: int) -> str:
    async with AsyncRolloutStore.connect(url, key=KEY) as store:
        await store.add_model(Model(name="slow", endpoints=[engine_url], tokenizer=_TOKENIZER))
        spec = {"config": {"command": ["agent"]}, "tasks": {"keepOpen": True}, "model": {"name": "slow"}}
        job = await store.create_job("interrupts", spec | {"parallelism": calls})
        await store.add_tasks(job.job_id, [{}] * calls)
        leases = await RunnerClient(store, job.job_id).lease(LeaseRequest(limit=calls, expires=False))

        async def call(key: str | None) -> None:
            async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key) as client:
                await client.chat.completions.create(
                    model="slow", messages=[{"role": "user", "content": "Go."}], max_tokens=seconds * _TOKENS_PER_SECOND
                )

        async def enter(version: int, *, interrupt: bool) -> float:
            await asyncio.sleep(_PAUSE_SECONDS)
            asked_at = time.monotonic()
            async with store.updating_weights("slow", version=version, interrupt=interrupt):
                return time.monotonic() - asked_at

        running = asyncio.gather(*(call(lease.model_key) for lease in leases.leases))
        await asyncio.sleep(3 * _PAUSE_SECONDS)
        say("Interrupting")
        slowest = max([await enter(version, interrupt=True) for version in range(1, _INTERRUPTS + 1)])
        say("Waiting")
        waited = await enter(_INTERRUPTS + 1, interrupt=False)
        await running
        async for rollout in store.iter_rollouts(job.job_id):
            reasons = [step.untrainable_reason for step in rollout.steps if isinstance(step, ModelCall)]
            expect(reasons, [None], "what keeps its calls from being trained on")
            (sequence,) = to_sequences(rollout)
            expect(sum(sequence.loss_mask), seconds * _TOKENS_PER_SECOND, "the count of a reply's tokens")
            expect([span.version for span in sequence.policy_versions], [*range(_INTERRUPTS + 1)], "its versions")
    rows = [
        [f"Interrupting, the slowest of {_INTERRUPTS}", f"{slowest:.3f}", f"{slowest / waited:.4f}"],
        ["Waiting for the rest of the replies", f"{waited:.1f}", "1"],
    ]
    return markdown_table(["Entering an update", "Seconds", "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interrupts", description="See docs/benchmarks.md.")
    parser.add_argument("--calls", type=int, default=128, choices=range(1, 257), metavar="N", help="calls in flight")
    parser.add_argument("--seconds", type=positive(int), default=60, help="how long each generation takes")
    options = parser.parse_args()
    try:
        with start(None) as rig, serve_in_thread(Engine("slow", 1 << 17, _AnyIds(), _generate_slowly)) as engine_url:
            print(asyncio.run(_measure(rig.url, engine_url, options.calls, options.seconds)))
    except (RollyardError, OSError) as error:
        sys.exit(str(error))
    print(f"\nOn {hardware()}.")


if __name__ == "__main__":
    main()
