"""The model registry, weight updates, and the server replicas that drain for them."""
