"""The likely cure for a failure that would otherwise repeat on every task."""

import re

GAVE_UP = (
    "Give the agent's client a longer timeout, or retries; or lower parallelism, so that the model answers sooner."
)
TIMED_OUT = "Check that the model server answers; then raise timeoutSeconds, or lower parallelism."
DID_NOT_WAIT = "An agent must wait for the replies to its model calls before it ends."
FAULTED = "Check the model server's log, and its address in `rollyard model list`."
BLOCKED = "Move slow work off the event loop, or give the agent's client a longer timeout."
NEVER_BEGAN = "It had made no model call, so there is no episode to score."
_CHANGE_THE_REQUEST = "Change what the agent sends, or model.sampling. `rollyard show` has the request."

_NOT_THE_JOBS = re.compile(r"is registered, but is not this job's")
# How vLLM, SGLang, llama.cpp and our dialects word their refusals.
_TOOLS_ARE_OFF = re.compile(r"enable-auto-tool-choice|tool-call-parser|--jinja")
_TOO_LONG = re.compile(
    r"context (length|size|window)|maximum context|max_model_len|too long|input token count", re.IGNORECASE
)
_TEMPLATE = re.compile(r"chat[ _]template", re.IGNORECASE)


def is_wrong_setup(refusal: str) -> bool:
    """Whether it says that the engine was started wrongly or the job lacks a model, whatever the policy had done."""
    return bool(_TOOLS_ARE_OFF.search(refusal) or _NOT_THE_JOBS.search(refusal))


def is_overflow(refusal: str) -> bool:
    return bool(_TOO_LONG.search(refusal))


def for_refusal(refusal: str, otherwise: str = _CHANGE_THE_REQUEST) -> str:
    if _NOT_THE_JOBS.search(refusal):
        return "Its calls would otherwise be answered by the policy, and trained on."
    if _TOOLS_ARE_OFF.search(refusal):
        return "Start the engine with tool calls on: for vLLM, --enable-auto-tool-choice --tool-call-parser NAME."
    if _TOO_LONG.search(refusal):
        return "Start the engine with a longer context, or give the agent a shorter prompt or fewer tools."
    if _TEMPLATE.search(refusal):
        return "Give the engine a chat template that takes these messages: for vLLM and SGLang, --chat-template FILE."
    return otherwise
