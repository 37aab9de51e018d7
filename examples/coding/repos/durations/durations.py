"""Durations as people write them, such as 1h30m."""

import re

SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
PART = re.compile(r"(\d+)(h|m|s|ms)")


def parse(text):
    """The duration in seconds."""
    if not text or PART.sub("", text):
        raise ValueError(f"not a duration: {text!r}")
    return sum(int(count) * SECONDS[unit] for count, unit in PART.findall(text))
