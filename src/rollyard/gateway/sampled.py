"""What either way of generating gives the pipeline."""

import functools
from dataclasses import dataclass, field

import structlog

from rollyard.gateway.conversation.breaks import Link
from rollyard.gateway.engines import Tokens
from rollyard.schemas.base import JsonObject
from rollyard.schemas.records import PolicySpan
from rollyard.store.models.weights import Flight


@dataclass
class Choice:
    tokens: Tokens = field(default_factory=Tokens)
    link: Link = field(default_factory=Link)
    spans: list[PolicySpan] = field(default_factory=list)
    """They cover its sampled tokens."""
    versions: dict[int, int] = field(default_factory=dict)
    """The oldest version that sampled it, under each count of the model's loads."""
    weights_problem: str | None = None
    limit: int | None = None
    """The most tokens that it could have had, if that is known."""

    def add_flight(self, flight: Flight, count: int, reported: list[PolicySpan]) -> None:
        """It has sampled `count` more tokens. Versions that the engine has `reported` come before our own."""
        if reported and flight.weights.loads and reported[0].version != flight.weights.version:
            _warn_once(reported[0].version, flight.weights.version)
        offset = self.spans[-1].end if self.spans else 0
        for span in reported or [PolicySpan(start=0, end=count, version=flight.weights.version)]:
            if self.spans and self.spans[-1].version == span.version:
                self.spans[-1].end = offset + span.end
            else:
                self.spans.append(PolicySpan(start=offset + span.start, end=offset + span.end, version=span.version))
            loads, version = flight.weights.loads, span.version or 0
            self.versions[loads] = min(version, self.versions.get(loads, version))
        self.weights_problem = self.weights_problem or flight.problem


@dataclass
class Sampled:
    reply: JsonObject
    """In the shape of the engine's chat or text completions."""
    choices: list[Choice]
    model: str


@functools.lru_cache(maxsize=64)
def _warn_once(reported: int | None, committed: int) -> None:
    """Either the engine missed an update, or it numbers its weights in another way than the trainer does."""
    structlog.get_logger().warning("engine_version_differs", reported=reported, committed=committed)
