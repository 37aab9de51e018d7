"""Filling a job that has `rescoreOf` with the episodes of the job that it names."""
