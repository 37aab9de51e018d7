#!/bin/sh
# It chooses its prompt and tools by the model's name. Set CODEX_MODEL to one of OpenAI's to give the policy those.
# It compacts its history before that fills `model_context_window`. The gateway has no web search to offer.
printf %s "$1" | codex exec --dangerously-bypass-approvals-and-sandbox --model "${CODEX_MODEL:-$ROLLYARD_MODEL}" \
  -c model_provider=rollyard \
  -c "model_providers.rollyard={name='Rollyard', base_url='$OPENAI_BASE_URL', env_key='OPENAI_API_KEY'}" \
  -c model_context_window="$CONTEXT_TOKENS" \
  -c web_search=disabled \
  -c analytics.enabled=false \
  -c check_for_update_on_startup=false \
  -
