"""`preload`: attempts that are forked from an interpreter which has already imported some modules.

`client`, `lookup` and `servers` run in the worker. The rest runs in the command's interpreter, perhaps another Python.
"""

READY = b"\0"
"""What a fork server says once it has imported everything. Otherwise it says why it has not."""
