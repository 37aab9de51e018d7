"""llama.cpp's server, build 9222."""

from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollyard.dialects.wire import without
from rollyard.gateway.endpoint import ModelFailure
from rollyard.gateway.engines import replies
from rollyard.gateway.engines.api import EngineApi, Generation, Post, as_length
from rollyard.gateway.engines.call import GRACE_SECONDS, Call, unless_interrupted
from rollyard.gateway.engines.replies import Finish, Segment, Tokens
from rollyard.schemas.base import JsonObject

# The server would take these from its own flags, or from the model's file.
_OTHER_SAMPLERS_OFF: JsonObject = {
    "typical_p": 1.0,
    "top_n_sigma": -1.0,
    "xtc_probability": 0.0,
    "dry_multiplier": 0.0,
    "dynatemp_range": 0.0,
    "mirostat": 0,
    # As on the other engines, penalties look at the whole context, and temperature comes before the cut-offs.
    "repeat_last_n": -1,
    "samplers": ["penalties", "dry", "temperature", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc"],
}
# Listing the whole vocabulary is slow, and seldom needed.
_CANDIDATE_COUNTS = (512, 1 << 20)


class LlamaCpp(EngineApi):
    logprobs_kind = "raw"
    unsupported = ("adapter", "routed_experts")
    needs_limit = True

    def context_length(self, entry: JsonObject) -> int | None:
        """Of one slot."""
        meta = entry.get("meta")
        return as_length(meta.get("n_ctx")) if isinstance(meta, dict) else None

    def prepare(self, request: JsonObject, *, chat: bool, experts_from: int | None) -> JsonObject:
        # It gives no logprobs at all unless it is asked for an alternative.
        return replies.asking_for_logprobs(_with_own_names(request), chat=chat, alternatives=1)

    async def extract(self, request: JsonObject, response: JsonObject, post: Post) -> list[Tokens]:
        for choice in response["choices"]:
            with suppress(KeyError, TypeError):
                choice["token_ids"] = [entry["id"] for entry in choice["logprobs"]["content"]]
        return replies.read_choices(request, response, await _prompt_ids(request, post))

    async def count_tokens(self, request: JsonObject, post: Post) -> int | None:
        ids = replies.as_ids(await _prompt_ids(request, post))
        return len(ids) if ids else None

    async def generate(self, call: Call, generation: Generation) -> Segment:
        """Streamed, since no route aborts a request."""
        stream = _Stream(call, generation)
        await unless_interrupted(stream.read(), call.interrupted)
        if not stream.finish:
            if not call.interrupted.is_set():
                raise ValueError("its stream ended with no last event")
            # That a token was the last is told only in the next event.
            del stream.events[-1:]

        tokens: list[_Token] = []

        async def collect() -> Finish:
            for event in stream.events:
                if event.unsent:
                    context = [*generation.prompt, *(token.id for token in tokens)]
                    tokens.extend(await _find_unsent(call, context, event))
                tokens.append(event.token)
            return stream.finish or "interrupted"

        finish = await unless_interrupted(collect(), call.interrupted, GRACE_SECONDS) or "interrupted"
        ids = [token.id for token in tokens]
        logprobs = [token.logprob for token in tokens]
        counts = stream.counts
        if finish != "stop":
            # What was cut off may end inside a character. The tokens before that are still a true sample.
            counts = counts | {"completion_tokens": len(ids)}
        return replies.checked_segment(generation.prompt, ids, logprobs, finish, counts)


class _Token(NamedTuple):
    id: int
    logprob: float | None


class _Event(NamedTuple):
    token: _Token
    unsent: int
    """The server sends no event for a token that ends inside a character. So many came just before this one."""
    text: bytes
    """Theirs and its own."""


@dataclass
class _Stream:
    """Stops are looked for here: the server knows no stop ids, and holds text back while it may start a stop string."""

    call: Call
    generation: Generation
    events: list[_Event] = field(default_factory=list)
    finish: Finish | None = None
    counts: JsonObject = field(default_factory=dict)

    async def read(self) -> None:
        settings = self.generation.sampling
        body = without(_with_own_names(settings), "stop", "stop_token_ids", "max_tokens") | {
            "model": self.call.served.base,
            "prompt": self.generation.prompt,
            "n_predict": settings.get("max_tokens") or -1,
            "n_probs": 1,
            "stream": True,
        }
        stop_ids = self.generation.all_stop_token_ids
        stop_strings = [text.encode() for text in settings.get("stop") or [] if text]
        text = bytearray()
        async with aclosing(self.call.events("/completion", body)) as events:
            async for event in events:
                earlier = self.counts.get("completion_tokens", 0)
                self.counts = {
                    "prompt_tokens": event["tokens_evaluated"],
                    "completion_tokens": event["tokens_predicted"],
                }
                if event["stop"]:
                    self.finish = "length" if event["stop_type"] == "limit" else "stop"
                    return
                for entry in event.get("completion_probabilities", []):
                    piece = bytes(entry["bytes"])
                    unsent = event["tokens_predicted"] - earlier - 1
                    self.events.append(_Event(_Token(entry["id"], entry["logprob"]), unsent, piece))
                    text += piece
                    has_stop_string = any(stop in text[-len(piece) - len(stop) :] for stop in stop_strings)
                    if has_stop_string or entry["id"] in stop_ids:
                        self.finish = "stop"
                        return


async def _find_unsent(call: Call, context: list[int], event: _Event) -> list[_Token]:
    """The tokens that came between `context` and the event. None if its text can be spelled in no way, or in two."""
    for count in _CANDIDATE_COUNTS:
        if spellings := await _spellings(call, context, event, count):
            return spellings[0] if len(spellings) == 1 else []
    return []


async def _spellings(call: Call, context: list[int], event: _Event, count: int) -> list[list[_Token]]:
    """Each way to write the event's text as its unsent tokens and then its own, among the `count` likeliest."""
    # The grammar makes the one sampled token a whole character, so that its alternatives are sent.
    probe = {"prompt": context, "n_predict": 1, "n_probs": count, "grammar": 'root ::= "a"'}
    reply = await call.post("/completion", probe | {"model": call.served.base})
    found: list[list[_Token]] = []
    for entry in reply["completion_probabilities"][0]["top_logprobs"]:
        piece = bytes(entry["bytes"])
        if not event.unsent:
            if entry["id"] == event.token.id and piece == event.text:
                return [[]]
        elif piece and len(piece) < len(event.text) and event.text.startswith(piece):
            rest = _Event(event.token, event.unsent - 1, event.text.removeprefix(piece))
            endings = await _spellings(call, [*context, entry["id"]], rest, count)
            found += [[_Token(entry["id"], entry["logprob"]), *ending] for ending in endings]
    return found


def _with_own_names(request: JsonObject) -> JsonObject:
    translated = _OTHER_SAMPLERS_OFF | without(request, "repetition_penalty")
    if "repetition_penalty" in request:
        translated.setdefault("repeat_penalty", request["repetition_penalty"])
    if request.get("top_k") == -1:
        translated["top_k"] = 0
    return translated


async def _prompt_ids(request: JsonObject, post: Post) -> Any:
    """The engine's own template and tokenizer, as it has just applied them. The usage checks the count."""
    try:
        prompt = (await post("/apply-template", request))["prompt"] if "messages" in request else request["prompt"]
        if isinstance(prompt, str):
            return (await post("/tokenize", {"content": prompt, "add_special": True, "parse_special": True}))["tokens"]
    except (ModelFailure, KeyError):
        return None
    return prompt
