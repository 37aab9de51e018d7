"""The HTTP API. `python -m rollyard.server` runs it."""
