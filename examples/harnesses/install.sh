#!/bin/sh
# Install agents from their makers' packages into FOLDER, with their commands in FOLDER/bin. By default, all five.
# mini-swe-agent needs Python 3.10 or newer, and the others need npm and Node.js 20 or newer.
set -eu
unset CDPATH
mkdir -p "${1:?Usage: install.sh FOLDER [AGENT...]}/bin"
cd "$1"
shift
[ $# -gt 0 ] || set -- codex claude-code gemini-cli opencode mini-swe-agent

# No package's own script is run, so a link must go straight to the program for this machine.
from_npm() { npm install --prefix "$agent" --ignore-scripts --no-package-lock --no-audit --no-fund "$1"; }
machine() { node --print 'process.platform + "-" + process.arch'; }
link() {
  [ -x "$agent/$1" ] || { echo "install.sh: the package of $agent has no $1" >&2; exit 1; }
  ln -sf "../$agent/$1" bin/
}

for agent; do
  case $agent in
    codex)
      from_npm @openai/codex@0.177.3
      link node_modules/.bin/codex
      ;;
    claude-code)
      from_npm @anthropic-ai/claude-code@2.1.358
      link "node_modules/@anthropic-ai/claude-code-$(machine)/claude"
      ;;
    gemini-cli)
      from_npm @google/gemini-cli@0.72.0
      link node_modules/.bin/gemini
      ;;
    opencode)
      from_npm opencode-ai@1.19.5
      link "node_modules/opencode-$(machine)/bin/opencode"
      ;;
    mini-swe-agent)
      "${PYTHON:-python3}" -m venv "$agent"
      "$agent/bin/python" -m pip install --quiet mini-swe-agent==2.4.6
      link bin/mini
      ;;
    *)
      echo "install.sh: there is no agent $agent. Choose codex, claude-code, gemini-cli, opencode or mini-swe-agent." >&2
      exit 2
      ;;
  esac
done
