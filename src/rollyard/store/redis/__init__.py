"""The connection to Redis, its keys, its scripts' loader and its messages."""
