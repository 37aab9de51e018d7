"""Jobs that the dashboard must warn of."""

from rollyard.store.redis import keys
from tests.support.jobs import Driver
from tests.support.upstream import HELLO, ScriptedModel, sdk, vllm_reply


def let_a_minute_pass(shared_redis, job):
    """As far as the job's runners are concerned."""
    name = keys.key(job.id, "job")
    shared_redis.client.hincrby(name, "created_us", -60_000_000)
    if shared_redis.client.hexists(name, "runner_heard"):
        shared_redis.client.hincrby(name, "runner_heard", -60_000)


async def unfit_job(store):
    """Group 0 has equal rewards, a cut reply and a break. Group 1 has an untrainable call, and is 3 versions old."""

    async def call(lease, messages=HELLO, **changes):
        async def answer(_):
            reply = vllm_reply(prompt=[len(messages)] * 3)
            reply["choices"][0] |= changes
            return reply

        model.answer = answer
        await sdk(job.runner.url, lease).chat.completions.create(model="any", messages=messages)

    async with ScriptedModel().serving() as model:
        await model.register(store)
        job = await Driver.start(store, [{}] * 2, samplesPerTask=2, parallelism=4, model={"name": model.name})
        leases = await job.lease(expires=False)
        await call(leases[0], finish_reason="length")
        await call(leases[1])
        await call(leases[1], [*HELLO, {"role": "assistant", "content": "edited"}, *HELLO])
        await call(leases[2])
        async with store.updating_weights(model.name, version=3):
            pass
        await call(leases[3], token_ids=None, logprobs=None)
        for lease, reward in zip(leases, [1, 1, 0, 1], strict=True):
            await job.finish(lease, {"reward": reward})
    return job
