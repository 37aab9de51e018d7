"""The work that a server does in the background."""
