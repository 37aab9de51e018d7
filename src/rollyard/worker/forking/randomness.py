"""Random state that differs in each fork, as it would in each new process."""

from __future__ import annotations

import gc
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Generators:
    """Those that the imports made without a seed. One that was given a seed is the same in every new process too."""

    def __init__(self) -> None:
        self._pythons: dict[int, random.Random] = {}  # by id
        self._numpys: list[Any] = []

    @contextmanager
    def noting(self) -> Iterator[None]:
        usual_seed, usual_urandom = random.Random.seed, vars(random)["_urandom"]
        drawn = []

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._pythons.pop(id(generator), None)
            if a is None:
                self._pythons[id(generator)] = generator
            usual_seed(generator, a, version)

        def urandom(size: int) -> bytes:
            """Where numpy gets the seed that it was not given."""
            content: bytes = usual_urandom(size)
            drawn.append(int.from_bytes(content, "big"))
            return content

        random.Random.seed, vars(random)["_urandom"] = seed, urandom  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            random.Random.seed, vars(random)["_urandom"] = usual_seed, usual_urandom  # type: ignore[method-assign]
        if numpy_random := sys.modules.get("numpy.random"):
            made = [each for each in gc.get_objects() if issubclass(type(each), numpy_random.BitGenerator)]
            for each in made:
                entropy = getattr(each._seed_seq, "entropy", None)
                if isinstance(entropy, int) and entropy in drawn:
                    self._numpys.append(each)

    def reseed(self) -> None:
        """And the global ones. Python does that itself for `random`."""
        for generator in self._pythons.values():
            random.Random.seed(generator)
        for bit_generator in self._numpys:
            bit_generator.__init__()
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()
