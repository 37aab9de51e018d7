"""SGLang 1.0."""

import base64
import uuid

from rollyard.dialects.wire import pick, without
from rollyard.gateway.endpoint import ModelFailure, Served
from rollyard.gateway.engines import replies
from rollyard.gateway.engines.api import EngineApi, Generation, Listing, Post
from rollyard.gateway.engines.call import Call
from rollyard.gateway.engines.replies import Finish, Segment, Tokens
from rollyard.schemas import experts
from rollyard.schemas.base import JsonObject
from rollyard.schemas.records import RoutedExperts
from rollyard.schemas.registry import Model

# /generate refuses any name that it does not know among its `sampling_params`.
_SAME_NAMES = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "stop",
    "stop_regex",
    "ignore_eos",
    "logit_bias",
    "custom_params",
)
_OWN_NAMES = {"seed": "sampling_seed", "min_tokens": "min_new_tokens"}
_REQUEST_FIELDS = ("lora_path", "priority", "cache_salt", "extra_key", "custom_logit_processor")
_FINISHES: dict[str, Finish] = {"stop": "stop", "length": "length", "abort": "interrupted"}
_EXPERT_BYTES = 4


class SgLang(EngineApi):
    logprobs_kind = "processed"
    default_text_limit = 16

    def identify(self, model: Model, listing: Listing) -> Served:
        """SGLang samples its base model for any name that is not `base:adapter`, so no other may go unchecked."""
        served = super().identify(model, listing)
        if not listing or served.base in listing:
            return served
        base, colon, adapter = served.base.rpartition(":")
        if colon:
            return Served(base, model.adapter or adapter, self.context_length(listing.get(base, {})))
        raise ModelFailure(
            f"model {model.name}: its endpoint serves {list(listing)[:10]}, and not {served.base!r}; "
            "set its served name to one of them, and give a LoRA's name as its adapter"
        )

    def model_field(self, served: Served) -> str:
        return served.name

    def is_policys_mistake(self, status: int, body: JsonObject) -> bool:
        return status == 500 and body.get("type") in ("malformed_tool_call", "incomplete_tool_call")

    def prepare(self, request: JsonObject, *, chat: bool, experts_from: int | None) -> JsonObject:
        prepared = replies.asking_for_logprobs(_with_own_values(request), chat=chat) | {"return_token_ids": True}
        if experts_from is not None:
            # Always from the start, since the reply says neither where they begin nor how many rows they have.
            prepared |= {"return_routed_experts": True, "routed_experts_start_len": 0}
        return prepared

    async def extract(self, request: JsonObject, response: JsonObject, post: Post) -> list[Tokens]:
        """Weight versions and routed experts are reported for the first choice only."""
        first, *others = replies.read_choices(request, response, response.get("prompt_token_ids"))
        reported = (response.get("metadata") or {}).get("weight_versions")
        first = first._replace(versions=replies.version_spans(reported, len(first.completion or ())))
        extension = response.get("sglext") or {}
        encoded = extension.get("routed_experts")
        if encoded and not request.get("return_routed_experts"):
            response["sglext"] = without(extension, "routed_experts")
        return [replies.with_experts(first, _experts, encoded, 0, first.length), *others]

    async def count_tokens(self, request: JsonObject, post: Post) -> int | None:
        # With this field, it would not render the messages as it does for a chat completion.
        return await super().count_tokens(without(request, "add_generation_prompt"), post)

    async def generate(self, call: Call, generation: Generation) -> Segment:
        """Not streamed: an aborted request returns what it has, while each event of a stream repeats all before it."""
        request_id = uuid.uuid4().hex
        body = pick(generation.sampling, _REQUEST_FIELDS) | {
            "rid": request_id,
            "input_ids": generation.prompt,
            "sampling_params": _sampling_params(generation),
            "return_logprob": True,
        }
        if call.served.adapter:
            body["lora_path"] = call.served.adapter
        if generation.experts_from is not None:
            body |= {"return_routed_experts": True, "routed_experts_start_len": generation.experts_from}
        reply = await call.post_or_abort("/generate", body, "/abort_request", {"rid": request_id})
        if reply is None:
            return Segment([], [], "interrupted")

        meta = reply["meta_info"]
        logprobs = [logprob for logprob, *_ in meta.get("output_token_logprobs") or []]
        finish = _FINISHES[meta["finish_reason"]["type"]]
        segment = replies.checked_segment(generation.prompt, reply["output_ids"], logprobs, finish, meta)
        segment = segment._replace(versions=replies.version_spans(meta.get("weight_versions"), len(segment.ids)))
        length = len(generation.prompt) + len(segment.ids)
        return replies.with_experts(segment, _experts, meta.get("routed_experts"), generation.experts_from or 0, length)


def _with_own_values(settings: JsonObject) -> JsonObject:
    """The other engines also take a `top_k` of 0 for none."""
    return settings | {"top_k": -1} if settings.get("top_k") == 0 else settings


def _sampling_params(generation: Generation) -> JsonObject:
    settings = _with_own_values(generation.sampling)
    renamed = {_OWN_NAMES[name]: value for name, value in pick(settings, _OWN_NAMES).items()}
    # A limit of null is the end of the context. Left out, it would be 128.
    limits = {"max_new_tokens": settings.get("max_tokens"), "stop_token_ids": generation.all_stop_token_ids}
    return pick(settings, _SAME_NAMES) | renamed | limits


def _experts(encoded: str, start: int, length: int) -> RoutedExperts:
    """From bare 32-bit integers. Nothing tells the layers apart, so a token's experts are kept as if of one layer."""
    data = base64.b64decode(encoded)
    tokens = length - 1 - start
    if tokens <= 0:
        raise ValueError("there are more of them than tokens")
    return experts.from_bytes(data, _EXPERT_BYTES, start, (tokens, 1, len(data) // _EXPERT_BYTES // tokens))
