"""A Hugging Face tokenizer, used as engines use it on a rendered chat."""

from collections.abc import Collection
from functools import lru_cache
from itertools import takewhile
from typing import Any


class Tokenizer:
    def __init__(self, name: str, pretrained: Any, configured_ends: list[int]) -> None:
        self.name = name
        self.pretrained = pretrained
        added = pretrained.added_tokens_decoder
        self.tag_ids = {token_id for token_id, token in added.items() if token.content.strip()}
        """The tokens that were added to the vocabulary whole, which is what templates make their structure of."""
        self.special_ids = {token_id for token_id, token in added.items() if token.special}
        """Those that engines leave out of a reply's text."""
        self.end_ids = {pretrained.eos_token_id, *configured_ends} - {None}
        self.spell = lru_cache(maxsize=len(pretrained))(lambda token_id: self.decode([token_id]))
        """One token's text."""
        # The first call clears any padding and truncation that were saved, which is not safe beside other threads.
        self.encode("")

    def encode(self, text: str) -> list[int]:
        """Text that spells a special token becomes that token."""
        return list(self.pretrained.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: list[int]) -> str:
        return str(self.pretrained.decode(ids))


def before_stop(ids: list[int], stop_ids: Collection[int]) -> list[int]:
    return list(takewhile(lambda token_id: token_id not in stop_ids, ids))
