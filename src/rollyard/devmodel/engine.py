"""What the app needs of a model: a tokenizer and a `generate` function."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

Json = dict[str, Any]


class Tokenizer(Protocol):
    @property
    def size(self) -> int: ...

    def encode(self, text: str) -> list[int]: ...

    def encode_chat(self, messages: list[Json], tools: list[Json]) -> list[int]:
        """The conversation, up to where the assistant's next turn begins."""

    def decode(self, ids: Sequence[int]) -> str:
        """The text, without special tokens."""

    def spell(self, token_id: int) -> str:
        """One token's text, special or not."""


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float
    """Before temperature, top_p and top_k."""
    likeliest: Sequence[tuple[int, float]] = ()


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: Sequence[str] = ()
    top_logprobs: int = 0
    stop_token_ids: Collection[int] = ()
    on_token: Callable[[Token], object] | None = None
    """Told of each token but the last, from any thread."""


@dataclass
class Completion:
    """As in vLLM, the end-of-turn token and a stop string stay in `tokens` and are left out of `text`."""

    tokens: list[Token] = field(default_factory=list)
    text: str = ""
    finish_reason: Literal["stop", "length"] | None = None
    stop_string: str | None = None

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    def add(self, token: Token, sampling: Sampling, tokenizer: Tokenizer, end_ids: Collection[int]) -> None:
        """Append a token, and finish if it is the last."""
        self.tokens.append(token)
        self._finish_if_done(sampling, tokenizer, end_ids)
        if sampling.on_token and not self.finish_reason:
            sampling.on_token(token)

    def _finish_if_done(self, sampling: Sampling, tokenizer: Tokenizer, end_ids: Collection[int]) -> None:
        last = self.tokens[-1].id
        if last in end_ids or last in sampling.stop_token_ids:
            self.finish_reason = "stop"
            self.text = tokenizer.decode(self.ids[:-1])
            return
        full = len(self.tokens) >= sampling.max_tokens
        if not (full or sampling.stop):
            return
        self.text = tokenizer.decode(self.ids)
        if found := [(self.text.index(stop), stop) for stop in sampling.stop if stop in self.text]:
            position, self.stop_string = min(found)
            self.finish_reason = "stop"
            self.text = self.text[:position]
        elif full:
            self.finish_reason = "length"


@dataclass(frozen=True)
class Engine:
    name: str
    context_length: int
    tokenizer: Tokenizer
    generate: Callable[[list[int], Sampling], Awaitable[Completion]]
    """Cancelling it stops the work."""
