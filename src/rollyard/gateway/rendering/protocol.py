"""What the gateway needs of a tokenizer and its chat template."""

from collections.abc import Sequence
from typing import Protocol

from rollyard.dialects.turns import Turn
from rollyard.schemas.base import JsonObject


class Renderer(Protocol):
    """Messages and tools are in chat format, with text only. Any thread may call the methods.

    `render` and `extend` raise RollyardError if the template refuses the messages.
    """

    stop_token_ids: list[int]

    def render(
        self, messages: list[JsonObject], tools: list[JsonObject] | None, *, continue_final_message: bool = False
    ) -> list[int]:
        """A whole conversation, up to where the model's reply begins."""

    def extend(
        self,
        prompt: Sequence[int],
        completion: list[int],
        messages: list[JsonObject],
        first_new: int,
        tools: list[JsonObject] | None,
    ) -> list[int] | None:
        """The ids to append to the last call's `prompt` and `completion`, or None if they cannot be known.

        `messages[first_new - 1]` is that call's reply. Only the messages after it are tokenized. A reply that a length
        limit or a stop string cut short is closed first.
        """

    def parse(
        self, prompt: Sequence[int], completion: list[int], tools: list[JsonObject] | None, stop: list[str]
    ) -> Turn:
        """What the model said before the first stop string. Never raises.

        With no tools, or if a call is malformed, the calls stay in the text.
        """

    def spell(self, ids: list[int]) -> list[str]:
        """Each token's text."""

    def decode(self, ids: list[int]) -> str:
        """Their text together, special tokens included."""
