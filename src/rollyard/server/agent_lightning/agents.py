"""What an agent that was written for Agent Lightning is started with."""

from rollyard.schemas.agent_lightning import ATTEMPT_ID, ROOT, mapped_variables
from rollyard.schemas.base import JsonObject
from rollyard.schemas.spec import AgentLightning

# Passed with -c, so that the image needs nothing of ours or of Agent Lightning's.
_RUN_CLASS = """\
import asyncio, importlib, inspect, sys
module, _, name = sys.argv.pop().replace(":", ".").rpartition(".")
outcome = getattr(importlib.import_module(module), name)().run()
if inspect.iscoroutine(outcome):
    asyncio.run(outcome)
"""


def lease_fields(job_id: str, settings: AgentLightning, lease: JsonObject) -> JsonObject:
    """What to change in an agent's lease. Its `input` has no hidden fields, so no variable has."""
    # Agents take these URLs apart: to find their rollout, and to tell training from validation.
    attempt = f"{lease['rollout_id']}/attempt/{ATTEMPT_ID}"
    mode = "train" if lease["split"] == "train" else "val"
    fields = {
        "env": lease["env"] | mapped_variables(lease["input"].encode(), settings.env_map),
        "env_urls": {
            "AGL_OPENAI_BASE_URL": f"{ROOT}/{job_id}/proxy/rollout/{attempt}/mode/{mode}/openai/v1",
            "AGL_EVENT_URL": f"{ROOT}/{job_id}/api/rollouts/{attempt}/events",
        },
    }
    fields["env"]["AGL_KEY"] = lease["model_key"]
    if settings.agent_class:
        fields["command"] = [*lease["command"], "-c", _RUN_CLASS, settings.agent_class]
    return fields
