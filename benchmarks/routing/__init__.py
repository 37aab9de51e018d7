"""Prefix-cache hits and the time for a batch, against round robin."""
