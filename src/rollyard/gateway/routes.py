"""Which API a request is in, and what its URL and headers say. Pure."""

import functools
import re
from typing import NamedTuple

from starlette.datastructures import QueryParams

from rollyard.dialects import DIALECTS, Dialect
from rollyard.dialects.wire import as_object, refusal
from rollyard.schemas import agent_lightning
from rollyard.schemas.base import JsonObject

MODELS = "/v1/models"
# Other routes of the dialects' APIs, such as those for stored responses, are refused by name.
_PREFIXES = (MODELS, "/v1/chat/completions/", "/v1/completions/", "/v1/responses/", "/v1/messages/", "/v1beta/")
# The key says whose call it is, so the rest of this path is only for the agent to read.
_AGENT_LIGHTNING = re.compile(
    rf"{agent_lightning.ROOT}/[^/]+/proxy/rollout/[^/]+/attempt/[^/]+/mode/[^/]+/openai(/v1/(?:chat/)?completions)"
)


class Route(NamedTuple):
    dialect: Dialect
    fields: JsonObject
    """What its path adds to the request."""
    counts_tokens: bool = False
    returns_token_ids: bool = False
    """The policy's replies have them unasked."""


def is_gateways(path: str) -> bool:
    return path.startswith(_PREFIXES) or find_route(path) is not None


@functools.lru_cache(maxsize=256)
def find_route(path: str) -> Route | None:
    for dialect in DIALECTS.values():
        if found := dialect.path.fullmatch(path):
            return Route(dialect, _fields(found))
        if dialect.count_path and (found := dialect.count_path.fullmatch(path)):
            return Route(dialect, _fields(found), counts_tokens=True)
    if (found := _AGENT_LIGHTNING.fullmatch(path)) and (route := find_route(found[1])):
        return route._replace(returns_token_ids=True)
    return None


def likely_dialect(path: str, headers: dict[bytes, bytes]) -> Dialect:
    """For the errors of a path that is no dialect's."""
    if path.startswith("/v1beta/") or b"x-goog-api-key" in headers:
        return DIALECTS["gemini"]
    return DIALECTS["messages" if b"anthropic-version" in headers else "chat"]


def check_query(route: Route, query: bytes) -> None:
    """Unless it is asked for events, Gemini's API streams one JSON array. Its SDKs always ask."""
    if route.fields.get("stream") and QueryParams(query).get("alt") != "sse":
        raise refusal("streamGenerateContent without `alt=sse`", "add ?alt=sse to the URL, or use generateContent")


def key_in(headers: dict[bytes, bytes], query: bytes) -> str:
    bearer = headers.get(b"authorization", b"").partition(b" ")[2]
    if key := headers.get(b"x-api-key") or headers.get(b"x-goog-api-key") or bearer:
        return key.decode("latin-1")
    return QueryParams(query).get("key", "")


def is_for_compaction(headers: dict[bytes, bytes]) -> bool:
    """Claude Code and Codex ask the same model for a summary of their history, and say so in a header."""
    if headers.get(b"x-claude-code-request-class") == b"compaction":
        return True
    metadata = as_object(headers.get(b"x-codex-turn-metadata", b"").decode("latin-1")) or {}
    return metadata.get("request_kind") == "compaction"


def _fields(found: re.Match[str]) -> JsonObject:
    groups = found.groupdict()
    fields: JsonObject = {}
    if groups.get("model"):
        fields["model"] = groups["model"]
    if "stream" in groups:
        fields["stream"] = bool(groups["stream"])
    return fields
