"""The keys that are bound to a namespace and a role."""
