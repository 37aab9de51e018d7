"""vLLM 0.35, with its front end in Python or in Rust, and `rollyard model serve`."""

import base64
import re
import uuid
from contextlib import aclosing

from rollyard.common.ids import TokenIds
from rollyard.dialects.wire import was_aborted
from rollyard.gateway.engines import replies
from rollyard.gateway.engines.api import EngineApi, Generation, Post
from rollyard.gateway.engines.call import Call, unless_interrupted
from rollyard.gateway.engines.replies import Finish, Segment, Tokens
from rollyard.schemas import experts
from rollyard.schemas.base import JsonObject
from rollyard.schemas.records import RoutedExperts

# Reading an event costs the gateway far more than reading a token. An interrupt forgoes those not yet sent.
TOKENS_PER_EVENT = 16
_NAMED_ID = re.compile(r"token_id:(\d+)")
_NPY_HEADER = re.compile(
    rb"'descr': '[<|][ui](?P<item_bytes>\d)', 'fortran_order': False, 'shape': \((?P<shape>[\d, ]+)\).*\n"
)


class Vllm(EngineApi):
    logprobs_kind = "raw"
    # It would take one from the model's generation_config.json, or for a call from ids use 16.
    needs_limit = True
    default_text_limit = 16
    fallback_limit = 4096

    def prepare(self, request: JsonObject, *, chat: bool, experts_from: int | None) -> JsonObject:
        prepared = replies.asking_for_logprobs(request, chat=chat)
        prepared |= {"return_token_ids": True, "return_weight_versions": True}
        if experts_from is not None:
            prepared["routed_experts_prompt_start"] = experts_from
        return prepared

    async def extract(self, request: JsonObject, response: JsonObject, post: Post) -> list[Tokens]:
        found = []
        read = replies.read_choices(request, response, response.get("prompt_token_ids"))
        for choice, tokens in zip(response["choices"], read, strict=True):
            versions = replies.version_spans(choice.get("weight_versions"), len(tokens.completion or ()))
            if not request.get("return_weight_versions"):
                choice.pop("weight_versions", None)
            encoded = choice.pop("routed_experts", None)
            found.append(replies.with_experts(tokens._replace(versions=versions), _experts, encoded, tokens.length))
        return found

    async def generate(self, call: Call, generation: Generation) -> Segment:
        settings = generation.sampling | {
            "stop_token_ids": generation.all_stop_token_ids,
            "logprobs": 0,
        }
        if generation.experts_from is None:
            return await self._stream(call, generation.prompt, settings)
        settings["routed_experts_prompt_start"] = generation.experts_from
        return await self._generate_with_experts(call, generation.prompt, settings)

    async def _stream(self, call: Call, prompt: TokenIds, settings: JsonObject) -> Segment:
        """As it is usually started, vLLM has no route that aborts a request."""
        body = settings | {
            "model": self.model_field(call.served),
            "prompt": prompt,
            # With `return_token_ids` it would send the whole prompt back. The usage shows that it took all of it.
            "return_tokens_as_token_ids": True,
            "return_weight_versions": True,
            "stream": True,
            "stream_interval": TOKENS_PER_EVENT,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        chunks: list[JsonObject] = []

        async def read() -> None:
            async with aclosing(call.events("/v1/completions", body)) as events:
                async for event in events:
                    chunks.append(event)

        await unless_interrupted(read(), call.interrupted)
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        last = choices[-1] if choices else {}
        if not last.get("finish_reason") and not call.interrupted.is_set():
            raise ValueError("its stream ended with no finish_reason")
        ids = _ids([name for choice in choices if choice.get("logprobs") for name in choice["logprobs"]["tokens"]])
        if not ids and any(choice.get("text") for choice in choices):
            raise ValueError("it has no token ids")
        logprobs = [logprob for choice in choices for logprob in replies.logprobs_of(choice) or []]
        segment = _segment(prompt, ids, logprobs, last, chunks[-1] if chunks else {})
        if last.get("finish_reason") or not ids:
            return segment
        # The front end in Rust tells that a token was the last only in the next event.
        if ids[-1] in settings["stop_token_ids"]:
            return segment._replace(finish="stop")
        if settings.get("stop"):
            return segment._replace(ids=segment.ids[:-1], logprobs=segment.logprobs[:-1])
        return segment

    async def _generate_with_experts(self, call: Call, prompt: TokenIds, settings: JsonObject) -> Segment:
        """A streamed completion has no routed experts. These two routes need `--enable-scale-out`."""
        request_id = uuid.uuid4().hex
        if settings.get("top_k") == -1:
            # It means the same, and the front end in Rust takes no other on this route.
            settings["top_k"] = 0
        body = {
            "model": self.model_field(call.served),
            "request_id": request_id,
            "token_ids": prompt,
            "sampling_params": settings,
            "cache_salt": settings.pop("cache_salt", None),
        }
        abort = {"request_ids": [f"generate-tokens-{request_id}"]}
        reply = await call.post_or_abort("/inference/v1/generate", body, "/inference/v1/abort_requests", abort)
        if reply is None:
            return Segment([], [], "interrupted")
        [choice] = reply["choices"]
        segment = _segment(prompt, choice["token_ids"], replies.logprobs_of(choice) or [], choice, reply)
        return replies.with_experts(segment, _experts, choice.get("routed_experts"), len(prompt) + len(segment.ids))


def _ids(names: list[str]) -> list[int]:
    """A server that ignores `return_tokens_as_token_ids` gives each token's text, which may be a number too."""
    ids = [int(number) for number in _NAMED_ID.findall("".join(names))]
    if names != [f"token_id:{token_id}" for token_id in ids]:
        raise ValueError("it has no token ids")
    return ids


def _segment(
    prompt: TokenIds, ids: list[int], logprobs: list[float | None], choice: JsonObject, reply: JsonObject
) -> Segment:
    segment = replies.checked_segment(prompt, ids, logprobs, _finish(choice), replies.usage(reply))
    return segment._replace(versions=replies.version_spans(choice.get("weight_versions"), len(ids)))


def _finish(choice: JsonObject) -> Finish:
    reason = choice.get("finish_reason")
    if reason is None or was_aborted(choice):
        return "interrupted"
    return "stop" if reason == "stop" else "length"


def _experts(encoded: str, length: int) -> RoutedExperts:
    """From a .npy file. Its rows end before the last of `length` tokens, which the model has not been run on."""
    file = base64.b64decode(encoded)
    if not (header := _NPY_HEADER.search(file)):
        raise ValueError("they are not a .npy array of integers")
    tokens, layers, chosen = map(int, re.findall(rb"\d+", header["shape"]))
    data = file[header.end() :]
    return experts.from_bytes(data, int(header["item_bytes"]), length - 1 - tokens, (tokens, layers, chosen))
