"""Copying from one job into another: the episodes for `rescoreOf`, and the successes for `keepSuccessesOf`."""
