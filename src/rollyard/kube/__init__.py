"""Kubernetes access, for the operator and the command line."""
