"""OpenAI, and any hosted model behind its API. They give no token ids."""

from rollyard.gateway.endpoint import ModelFailure
from rollyard.gateway.engines.api import EngineApi, Generation, Post
from rollyard.gateway.engines.call import Call
from rollyard.gateway.engines.replies import Segment, Tokens
from rollyard.schemas.base import JsonObject


class OpenAi(EngineApi):
    logprobs_kind = None
    unsupported = ("adapter", "tokenizer", "routed_experts")

    def prepare(self, request: JsonObject, *, chat: bool, experts_from: int | None) -> JsonObject:
        return request

    async def extract(self, request: JsonObject, response: JsonObject, post: Post) -> list[Tokens]:
        return [Tokens(problem="the openai engine returns no token ids")] * len(response["choices"])

    async def count_tokens(self, request: JsonObject, post: Post) -> int | None:
        return None

    async def generate(self, call: Call, generation: Generation) -> Segment:
        raise ModelFailure(f"model {call.model.name}: the openai engine takes no token ids")
