"""What the gateway needs of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from pydantic.alias_generators import to_camel

from rollyard.common.ids import TokenIds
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

    prompt: TokenIds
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
    needs_limit = False
    """Sent no token limit, it may stop before the context's end, or go past it."""
    default_text_limit: int | None = None
    """The limit of a text completion that names none."""
    fallback_limit: int | None = None
    """For a call from ids that names none, if the context's length is unknown and there must be a limit."""

    @abstractmethod
    def prepare(self, request: JsonObject, *, chat: bool, experts_from: int | None) -> JsonObject:
        """The body for a call whose prompt the engine renders."""

    @abstractmethod
    async def extract(self, request: JsonObject, response: JsonObject, post: Post) -> list[Tokens]:
        """Each choice's tokens. The reply is left with only the token data that `request` asked for."""

    @abstractmethod
    async def generate(self, call: Call, generation: Generation) -> Segment:
        """Once the call is interrupted, stops the engine's work on it and returns what has been sampled."""

    async def count_tokens(self, request: JsonObject, post: Post) -> int | None:
        """The length of the prompt that it would render for a chat request. None if it does not say."""
        return as_length((await post("/tokenize", request)).get("count"))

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
            return Served(name, model.adapter, self.context_length(listing.get(name, {})))
        return Served(parent, model.adapter or name, self.context_length(listing.get(parent, {})))

    def context_length(self, entry: JsonObject) -> int | None:
        """From a model's entry in /v1/models."""
        return as_length(entry.get("max_model_len"))


def as_length(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None


def _default_name(model: Model, listing: Listing) -> str:
    if model.name in listing:
        return model.name
    # With no adapter named, a LoRA may as well be meant as its base.
    names = [name for name, entry in listing.items() if not (model.adapter and entry.get("parent"))]
    if len(names) != 1:
        raise ModelFailure(f"model {model.name}: its endpoint serves {names[:10]}; set its served name to one of them")
    return names[0]
