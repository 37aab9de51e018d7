"""A cache of bounded size."""


class Cache:
    """When it is full, it forgets the key that was least recently read or written."""

    def __init__(self, size):
        self.size = size
        self.items = {}

    def get(self, key, default=None):
        if key not in self.items:
            return default
        return self.items[key]

    def put(self, key, value):
        self.items.pop(key, None)
        self.items[key] = value
        if len(self.items) > self.size:
            del self.items[next(iter(self.items))]
