"""The API for writing agents in Python. An agent pays for its imports once per rollout, so heavy ones wait."""
