"""A job with what format 2 added: an inline image, and an episode long enough to be archived in compact form."""

import base64
import hashlib
import json

from tests.support.upstream import ScriptedModel, start

IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(bytes(3000)).decode()}"}}


async def long_job(store):
    async with ScriptedModel().serving() as model:
        job, lease, chat = await start(store, model)
        messages = [{"role": "user", "content": [IMAGE]}]
        for turn in range(24):
            await chat.create(model="any", messages=messages)
            messages += [{"role": "assistant", "content": "hi"}, {"role": "user", "content": f"{turn} " * 10_000}]
    await job.finish(lease, {"reward": 1})
    return job


async def digest_of_calls(store, job_id):
    """Written out, they would take megabytes."""
    (rollout,) = [rollout async for rollout in store.iter_rollouts(job_id)]
    calls = [[step.request, step.response, step.prompt_token_ids, step.image_digests] for step in rollout.steps]
    return hashlib.sha256(json.dumps(calls, sort_keys=True).encode()).hexdigest()
