#!/bin/sh
# Install the five agents from their makers' packages into FOLDER, with their commands in FOLDER/bin.
# Needs npm, Node.js 20 or newer, and Python 3.10 or newer.
set -eu
mkdir -p "${1:?Usage: install.sh FOLDER}/bin"
cd "$1"

# No package's own script is run. The links below go straight to the programs for this machine.
npm install --prefix . --ignore-scripts --no-save --no-package-lock --no-audit --no-fund \
  @openai/codex@0.177.3 \
  @anthropic-ai/claude-code@2.1.358 \
  @google/gemini-cli@0.72.0 \
  opencode-ai@1.19.5
"${PYTHON:-python3}" -m venv mini
mini/bin/python -m pip install --quiet mini-swe-agent==2.4.6

machine=$(node --print 'process.platform + "-" + process.arch')
for program in \
  node_modules/.bin/codex \
  "node_modules/@anthropic-ai/claude-code-$machine/claude" \
  node_modules/.bin/gemini \
  "node_modules/opencode-$machine/bin/opencode" \
  mini/bin/mini; do
  [ -x "$program" ] || { echo "install.sh: the packages have no $program" >&2; exit 1; }
  ln -sf "../$program" bin/
done
