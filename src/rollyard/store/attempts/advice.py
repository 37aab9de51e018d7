"""The likely cure for a failure that would otherwise repeat on every task."""

import re

_CURES = (
    (
        r"context (length|size|window)|maximum context|max_model_len|too long",
        "Lower max_tokens in model.sampling or in the agent, or start the engine with a longer context.",
    ),
    (
        r"enable-auto-tool-choice|tool-call-parser|--jinja",
        "Start the engine with tool calls on: for vLLM, --enable-auto-tool-choice --tool-call-parser NAME.",
    ),
    (
        r"chat[ _]template",
        "Give the engine a chat template that takes these messages: for vLLM and SGLang, --chat-template FILE.",
    ),
    (
        r"^the gateway refused|refused a call with status",
        "Change what the agent sends, or model.sampling. `rollyard show` has the request.",
    ),
    (
        r"^it gave up on a model call|willing to wait$",
        "Give the agent's client a longer timeout, or retries; or lower parallelism, so that the model answers sooner.",
    ),
    (
        r"^it timed out after waiting",
        "Check that the model server answers; then raise timeoutSeconds, or lower parallelism.",
    ),
    (
        r"^it ended while a model call had",
        "An agent must wait for the replies to its model calls before it ends.",
    ),
    (
        r"^a call to model .* failed with status",
        "Check the model server's log, and its address in `rollyard model list`.",
    ),
)


def cure_for(cause: str) -> str:
    """Empty if none is known."""
    return next((cure for pattern, cure in _CURES if re.search(pattern, cause, re.IGNORECASE)), "")
