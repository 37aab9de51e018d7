"""Defaults that both the commands' help and their work need. Importing this stays quick."""

from pathlib import Path

DEFAULT_DATA_DIR = Path(".rollyard")
