"""Limits on what the jobs of each namespace hold in Redis."""
