"""The library's parser for gpt-oss, without its renderer, which downloads a vocabulary of its own when it is made."""

from typing import Any

from renderers.parsing import parse_gpt_oss

_TAGS = ("return", "call", "start", "end", "channel", "message", "constrain")


class HarmonyParser:
    def __init__(self, pretrained: Any) -> None:
        """Raises KeyError for a tokenizer of another family."""
        added = pretrained.get_added_vocab()
        self._pretrained = pretrained
        self._ids = {f"{tag}_id": added[f"<|{tag}|>"] for tag in _TAGS}

    def get_stop_token_ids(self) -> list[int]:
        return [self._ids["return_id"], self._ids["call_id"]]

    def parse_response(self, token_ids: list[int], *, tools: Any, prompt_ids: list[int]) -> Any:
        # The prompt holds the start of the reply's first header.
        header_length = prompt_ids[::-1].index(self._ids["start_id"]) + 1
        parsed = parse_gpt_oss(self._pretrained, prompt_ids[-header_length:] + token_ids, **self._ids)
        for call in parsed.tool_calls:
            start, end = call.token_span
            call.token_span = (max(start - header_length, 0), end - header_length)
        return parsed
