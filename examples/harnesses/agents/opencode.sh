#!/bin/sh
export OPENCODE_DISABLE_AUTOUPDATE=1 OPENCODE_DISABLE_MODELS_FETCH=1 OPENCODE_DISABLE_LSP_DOWNLOAD=1
# It would download its library for plugins into each new home.
export OPENCODE_DISABLE_DEFAULT_PLUGINS=1 npm_config_offline=true

# It compacts its history when less than `output` is left of `context`.
limit="{\"context\": $CONTEXT_TOKENS, \"output\": $((CONTEXT_TOKENS / 4))}"
# Pruning is off, since each time it would edit the history.
OPENCODE_CONFIG_CONTENT=$(
  cat <<JSON
{
  "provider": {
    "rollyard": {
      "npm": "@ai-sdk/openai-compatible",
      "options": {"baseURL": "{env:OPENAI_BASE_URL}", "apiKey": "{env:OPENAI_API_KEY}"},
      "models": {
        "$ROLLYARD_MODEL": {"limit": $limit},
        "summary": {"limit": $limit},
        "title": {}
      }
    }
  },
  "enabled_providers": ["rollyard"],
  "model": "rollyard/$ROLLYARD_MODEL",
  "small_model": "rollyard/title",
  "agent": {"compaction": {"model": "rollyard/summary"}},
  "compaction": {"prune": false},
  "permission": {"webfetch": "deny"},
  "share": "disabled"
}
JSON
)
export OPENCODE_CONFIG_CONTENT

# Given as an argument, the issue would reach the model in quotes.
printf %s "$1" | opencode run --pure --auto
