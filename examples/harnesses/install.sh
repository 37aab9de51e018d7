#!/bin/sh
# Install the five agents from their makers' packages into FOLDER, with their commands in FOLDER/bin.
# Needs Node.js 20, npm and Python 3.10, or newer.
set -eu
mkdir -p "${1:?Usage: install.sh FOLDER}/bin"
cd "$1"

npm install --prefix . --no-package-lock --no-audit --no-fund --ignore-scripts --save-exact \
  @openai/codex@0.177.3 \
  @anthropic-ai/claude-code@2.1.358 \
  @google/gemini-cli@0.72.0 \
  opencode-ai@1.19.5
# These two scripts put each package's program for this processor in place.
node node_modules/@anthropic-ai/claude-code/install.cjs
node node_modules/opencode-ai/postinstall.mjs

"${PYTHON:-python3}" -m venv mini
mini/bin/python -m pip install --quiet mini-swe-agent==2.4.6

for command in codex claude gemini opencode; do
  ln -sf "../node_modules/.bin/$command" bin/
done
ln -sf ../mini/bin/mini bin/
