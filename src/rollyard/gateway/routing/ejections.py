"""Which of a model's endpoints fail its calls, and are left out until they generate again.

An error alone proves nothing, since the request may be its cause. It counts once another endpoint has answered the same
call. Each process keeps its own count, and for each model apart: one model's broken adapter is not another's problem.
"""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import structlog

from rollyard.gateway import metrics

_FAILURES_TO_EJECT = 3
_FIRST_PAUSE_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 16

log = structlog.get_logger()


class Failure(NamedTuple):
    url: str
    at: float
    error: Exception


@dataclass(slots=True)
class _Health:
    failed_at: float = -math.inf
    generated_at: float = -math.inf
    failures: int = 0
    """Calls in a row that it failed and another endpoint answered."""
    ejected_at: float | None = None
    pause: float = 0
    """Only an agent's call resets it, so an engine that passes probes and fails calls stays out ever longer."""
    retry_at: float = 0

    def back_off(self) -> None:
        self.pause = min(2 * self.pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        self.retry_at = time.monotonic() + self.pause


class Ejections:
    """One model's. It knows only the endpoints that have failed a call."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._health: dict[str, _Health] = {}

    def __bool__(self) -> bool:
        return bool(self._health)

    def is_ejected(self, url: str) -> bool:
        return url in self._health and self._health[url].ejected_at is not None

    def failed_last(self, url: str) -> bool:
        return url in self._health and self._health[url].failed_at > self._health[url].generated_at

    def take_due(self, urls: Collection[str]) -> str | None:
        """An ejected one that has waited out its pause. It is not due again until a longer one has passed."""
        for url, health in self._health.items():
            if health.ejected_at is not None and time.monotonic() >= health.retry_at and url in urls:
                health.back_off()
                return url
        return None

    def note_failure(self, url: str, error: Exception) -> Failure:
        now = time.monotonic()
        self._health.setdefault(url, _Health()).failed_at = now
        return Failure(url, now, error)

    def blame(self, failure: Failure) -> None:
        """Another endpoint has answered that call, perhaps minutes later."""
        health = self._health.get(failure.url)
        if not health or health.ejected_at is not None or health.generated_at > failure.at:
            return
        health.failures += 1
        if health.failures >= _FAILURES_TO_EJECT:
            health.ejected_at = time.monotonic()
            health.back_off()
            metrics.count_ejection(self._model)
            log.warning("endpoint_ejected", model=self._model, endpoint=failure.url, error=str(failure.error))

    def note_generation(self, url: str, sent_at: float, *, is_probe: bool = False) -> None:
        health = self._health.get(url)
        if not health or (health.ejected_at is not None and sent_at < health.ejected_at):
            return
        health.generated_at = time.monotonic()
        health.failures = 0
        if not is_probe:
            health.pause = 0
        if health.ejected_at is not None:
            health.ejected_at = None
            metrics.count_ejection_ended(self._model)
            log.info("endpoint_restored", model=self._model, endpoint=url)

    def keep_only(self, urls: Collection[str]) -> None:
        for url in [url for url in self._health if url not in urls]:
            if self._health.pop(url).ejected_at is not None:
                metrics.count_ejection_ended(self._model)
