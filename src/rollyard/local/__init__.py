"""Rollyard on one machine: Redis, the server, a model and the worker, as subprocesses."""
