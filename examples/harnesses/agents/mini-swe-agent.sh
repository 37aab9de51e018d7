#!/bin/sh
# LiteLLM would download a list of prices, and the model has none.
export LITELLM_LOCAL_MODEL_COST_MAP=True MSWEA_COST_TRACKING=ignore_errors
# Otherwise it asks for a model and a key when it first runs.
export MSWEA_CONFIGURED=true

exec mini --model "openai/$ROLLYARD_MODEL" --yolo --exit-immediately --task="$1"
