"""The model registry, and weight updates."""
