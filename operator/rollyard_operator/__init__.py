"""The operator: it turns RolloutJobs into jobs on the server, and their attempts into pods."""
