"""The Kubernetes operator: turns RolloutJobs into pods."""
