"""What the gateway needs of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from pydantic.alias_generators import to_camel

from rollyard.gateway.endpoint import ModelFailure, Served
from rollyard.gateway.engines.call import Call
from rollyard.gateway.engines.replies import Segment, Tokens
from rollyard.schemas.base import JsonObject
from rollyard.schemas.records import LogprobsKind
from rollyard.schemas.registry import Model

Post = Callable[[str, JsonObject], Awaitable[JsonObject]]
"""Calls one of the engine's own routes, outside /v1."""
Listing = dict[str, JsonObject]
"""The entries of /v1/models, by id. A LoRA's names its base as `parent`."""


class Generation(NamedTuple):
    """One sample to take, from ids."""

    prompt: list[int]
    sampling: JsonObject
    """By vLLM's names. With no `max_tokens`, it may run to the end of the context."""
    stop_token_ids: list[int]
    experts_from: int | None
    """The first position whose routed experts are wanted, if any are."""

    @property
    def all_stop_token_ids(self) -> list[int]:
        """The template's, and any that the agent gave."""
        return [*self.stop_token_ids, *(self.sampling.get("stop_token_ids") or [])]


class EngineApi(ABC):
    logprobs_kind: LogprobsKind | None
    """Of what we ask it for, as it is started by default."""
    unsupported: tuple[str, ...] = ()
    """The registry's fields that it has no way to honour."""

    @abstractmethod
    def prepare(self, request: JsonObject, *, chat: bool, experts_from: int | None) -> JsonObject:
        """The body for a call whose prompt the engine renders."""

    @abstractmethod
    async def extract(self, request: JsonObject, response: JsonObject, post: Post) -> list[Tokens]:
        """Each choice's tokens. The reply is left with only the token data that `request` asked for."""

    @abstractmethod
    async def generate(self, call: Call, generation: Generation) -> Segment:
        """Once the call is interrupted, stops the engine's work on it and returns what has been sampled."""

    def is_policys_mistake(self, status: int, body: JsonObject) -> bool:
        """Whether an error was caused by what the model wrote. A retry would hide it."""
        return False

    def model_field(self, served: Served) -> str:
        """What a request's `model` must be."""
        return served.adapter or served.base

    def check(self, model: Model) -> None:
        for name in self.unsupported:
            if getattr(model, name):
                raise ModelFailure(
                    f"model {model.name}: `{to_camel(name)}` does not work with the engine {model.engine}; leave it out"
                )

    def identify(self, model: Model, listing: Listing) -> Served:
        name = model.served_name or _default_name(model, listing)
        parent = listing.get(name, {}).get("parent")
        if not parent:
            return Served(name, model.adapter, listing.get(name, {}).get("max_model_len"))
        return Served(parent, model.adapter or name, listing.get(parent, {}).get("max_model_len"))


def _default_name(model: Model, listing: Listing) -> str:
    if model.name in listing:
        return model.name
    # With no adapter named, a LoRA may as well be meant as its base.
    names = [name for name, entry in listing.items() if not (model.adapter and entry.get("parent"))]
    if len(names) != 1:
        raise ModelFailure(f"model {model.name}: its endpoint serves {names[:10]}; set its served name to one of them")
    return names[0]
