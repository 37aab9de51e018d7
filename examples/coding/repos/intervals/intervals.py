"""Closed intervals, as (start, end) pairs."""


def merge(intervals):
    """The fewest intervals that cover the same points, in order."""
    merged = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], end)
        else:
            merged.append((start, end))
    return merged


def covered(intervals):
    """The total length that the intervals cover."""
    return sum(end - start for start, end in merge(intervals))
