"""Callers who show a Kubernetes token, and whose rights are those that RBAC gives them on RolloutJobs."""
