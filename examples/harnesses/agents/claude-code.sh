#!/bin/sh
export CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 DISABLE_TELEMETRY=1 DISABLE_AUTOUPDATER=1
# It compacts its history before that fills the context.
export CLAUDE_CODE_MAX_CONTEXT_TOKENS="$CONTEXT_TOKENS"
# It then says which of its calls ask for such a summary.
export CLAUDE_CODE_GATEWAY_HINT_HEADERS=1
# Every tool is then in the list, which some engines need in order to parse its calls.
export ENABLE_TOOL_SEARCH=false
# A sub-agent's report is then a tool's result. As a later question, it would make Qwen's templates drop the reasoning.
export CLAUDE_CODE_DISABLE_BACKGROUND_TASKS=1
# Otherwise it gives up on a call after ten minutes of keep-alives, as during a slow weight update.
export CLAUDE_STREAM_IDLE_TIMEOUT_MS=1800000
# Otherwise it refuses to skip its permission prompts as root.
export IS_SANDBOX=1

# The two web tools make side calls, which the policy would be trained on.
printf %s "$1" | claude --print --model "$ROLLYARD_MODEL" --dangerously-skip-permissions --disallowed-tools WebSearch,WebFetch
