"""Where a group's samples go. An endpoint's load is the number of live attempts that use it."""

from collections.abc import Collection, Mapping

# How far above the mean an endpoint's load may go to keep a group together, as in hashing with bounded loads.
_LOAD_FACTOR = 1.25


def choose(count: int, loads: Mapping[str, int], siblings: Collection[str], expected: int) -> list[str]:
    """An endpoint for each of `count` samples of one group.

    `loads` has the endpoints to choose from, and of two with equal loads the earlier wins. `siblings` are those that
    the group uses already. `expected` is what the loads will add up to once every running attempt has made a call.
    """
    loads = dict(loads)
    mean = max(expected, sum(loads.values()) + count) / len(loads)
    used = set(siblings)

    def best(limit: float, added: int) -> str | None:
        fitting = [endpoint for endpoint, load in loads.items() if load + added <= limit]
        return min(fitting, key=lambda endpoint: (endpoint not in used, loads[endpoint]), default=None)

    if whole := best(mean * _LOAD_FACTOR, count):
        return [whole] * count

    # Together they would queue on one engine while others had too little to do. Each part costs one more prefill.
    chosen = []
    for _ in range(count):
        endpoint = best(mean, 1) or min(loads, key=loads.__getitem__)
        chosen.append(endpoint)
        loads[endpoint] += 1
        used.add(endpoint)
    return chosen
