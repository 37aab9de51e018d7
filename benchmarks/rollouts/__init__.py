"""Rollouts per second on the test cluster: Rollyard, Agent Lightning and bare Kubernetes."""
