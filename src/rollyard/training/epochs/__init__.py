"""Feeding a data set to a job, epoch after epoch."""
