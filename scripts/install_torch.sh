#!/usr/bin/env bash
# Install torch into a virtual environment, taking its CPU build where that can be had: on Linux the default build
# brings several GB of CUDA. A torch that is already there is left alone.
# Usage: scripts/install_torch.sh [VENV]. TORCH_INDEX names another index of CPU builds; empty, pip uses its own settings.
set -euo pipefail

python="${1:-$(dirname "$0")/../.venv}/bin/python"
torch="torch==2.13.0"
cpu_index="${TORCH_INDEX-https://download.pytorch.org/whl/cpu}"

if [[ ! -x "$python" ]]; then
    echo "There is no $python. Make a virtual environment first, or name one: $0 VENV" >&2
    exit 2
fi
if "$python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'; then
    exit 0
fi
"$python" -m pip --version >/dev/null 2>&1 || "$python" -m ensurepip >/dev/null
install=("$python" -m pip install --quiet --disable-pip-version-check)

echo "Installing $torch" >&2
if [[ "$(uname)" == Linux && -n "$cpu_index" ]]; then
    if "${install[@]}" --retries 0 --timeout 10 --index-url "$cpu_index" "$torch" 2>/dev/null; then
        exit 0
    fi
    echo "PyTorch's index of CPU builds did not supply it; taking pip's default build, which can be large" >&2
fi
"${install[@]}" "$torch"
