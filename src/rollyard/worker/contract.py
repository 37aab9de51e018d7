"""The environment variables that every attempt gets, whoever starts it."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any

INLINE_INPUT_BYTES = 32 * 1024
# The variable by which a process that has left its group is known as an attempt's.
MARK = b"ROLLYARD_RESULT_FILE"
# A warm process that has reported its attempts and asks to be replaced. That is no crash.
MAKING_WAY_EXIT_CODE = 75
# Google's SDKs would send a job's own key, and the calls that it means for Google, to the gateway.
GEMINI_VARIABLES = ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY", "GOOGLE_API_KEY")


def container_variables(container: Mapping[str, Any]) -> list[str]:
    """The names that a pod template's container sets, as `attempt_environment` takes them."""
    # What `envFrom` holds cannot be seen from here, so it may be the job's own key for Google.
    if container.get("envFrom"):
        return list(GEMINI_VARIABLES)
    return [variable["name"] for variable in container.get("env", [])]


def as_bytes(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    """So that text arrives as UTF-8 whatever the locale."""
    return {name.encode(): value.encode(errors="surrogateescape") for name, value in variables.items()}


def gateway_of(url: str) -> str:
    """Where this process's attempts send model calls: to the server at `url`, unless the gateway is separate."""
    return (os.environ.get("ROLLYARD_GATEWAY_URL") or url).rstrip("/")


def attempt_environment(
    lease: Mapping[str, Any],
    *,
    url: str,
    input_file: str,
    result_file: str,
    artifacts_dir: str | None = None,
    transcript_file: str | None = None,
    inherited: Collection[str] = (),
) -> dict[str, str]:
    """The job's variables and then the contract's, which win. Gemini's are set only if the job has none of its own.

    `url` is the server's, as the attempt reaches it. `inherited` names the variables that it gets from elsewhere.
    """
    url = url.rstrip("/")
    gateway = gateway_of(url)
    env = {
        **lease["env"],
        # Agent Lightning's model calls are under /proxy/.
        **{name: (gateway if "/proxy/" in path else url) + path for name, path in lease.get("env_urls", {}).items()},
        "ROLLYARD_URL": url,
        "ROLLYARD_TOKEN": lease["token"],
        "ROLLYARD_INPUT_FILE": input_file,
        "ROLLYARD_RESULT_FILE": result_file,
        "ROLLYARD_ROLLOUT_ID": lease["rollout_id"],
        "ROLLYARD_SAMPLE": str(lease["sample"]),
        "ROLLYARD_ATTEMPT": str(lease["attempt"]),
        "ROLLYARD_SPLIT": lease["split"],
    }
    if artifacts_dir:
        env["ROLLYARD_ARTIFACTS"] = artifacts_dir
    if transcript_file:
        env["ROLLYARD_TRANSCRIPT_FILE"] = transcript_file
    if len(lease["input"].encode()) < INLINE_INPUT_BYTES:
        env["ROLLYARD_INPUT"] = lease["input"]
    if lease["model"] and lease["model_key"]:
        env.update(OPENAI_BASE_URL=f"{gateway}/v1", OPENAI_API_KEY=lease["model_key"], ROLLYARD_MODEL=lease["model"])
        env.update(ANTHROPIC_BASE_URL=gateway, ANTHROPIC_API_KEY=lease["model_key"])
        if not any(name in env or name in inherited for name in GEMINI_VARIABLES):
            env.update(GOOGLE_GEMINI_BASE_URL=gateway, GEMINI_API_KEY=lease["model_key"])
    return env
