"""The recording proxy between agents and model servers."""
