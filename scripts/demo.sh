#!/usr/bin/env bash
# Collect rollouts of the math example from a small model on the CPU. `make demo` runs this once .venv exists.
# MODEL names another model, such as `stub`. Arguments go to `rollyard run`.
set -euo pipefail
unset CDPATH
cd "$(dirname "$0")/.."

model="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"

has_model_extra() {
    .venv/bin/python -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ["torch", "transformers"])))'
}

if [[ "$model" != stub ]] && ! has_model_extra; then
    echo "Installing the model extra" >&2
    if ! { scripts/install_torch.sh .venv &&
        .venv/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[model]'; }; then
        echo "The model extra could not be installed. To go on without it, use the stub: make demo MODEL=stub" >&2
        exit 2
    fi
fi

exec .venv/bin/rollyard run examples/math/job.yaml --local-model "$model" --out demo-rollouts.jsonl "$@"
