#!/usr/bin/env bash
# Regenerate constraints.txt, and from it each image's pins. Needs uv.
#
#   scripts/update_constraints.sh              follow pyproject.toml, and keep the pins that still fit
#   scripts/update_constraints.sh --upgrade    move to the newest versions (any option of `uv pip compile` works)
#
# An environment lists its packages in images/NAME/requirements.in. Its pins go to examples/NAME/requirements.txt,
# which is inside its build context. Dependencies named in images/NAME/excludes.txt are left out.
set -euo pipefail
unset CDPATH
cd "$(dirname "$0")/.."
PATH=$PWD/.venv/bin:$PATH
command -v uv >/dev/null || { echo "update_constraints: uv is not installed; run 'pip install uv'" >&2; exit 1; }

pin() {
  local output=$1; shift
  uv pip compile --quiet --no-annotate --custom-compile-command scripts/update_constraints.sh -o "$output" "$@"
}
pin_image() { pin "$@" --python-version 3.12 --python-platform linux --constraints constraints.txt; }

pin constraints.txt pyproject.toml --extra dev --extra tokens --universal --python-version 3.11 "$@"
pin_image images/platform/requirements.txt pyproject.toml --extra tokens "$@"
echo hatchling | pin_image images/platform/build-requirements.txt - "$@"
for wanted in images/*/requirements.in; do
  name=$(basename "$(dirname "$wanted")")
  excludes=images/$name/excludes.txt
  [[ -f $excludes ]] || excludes=/dev/null
  pin_image "examples/$name/requirements.txt" "$wanted" --excludes "$excludes" "$@"
done
