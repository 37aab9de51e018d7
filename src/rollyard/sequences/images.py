"""The images that a call's placeholder tokens stand for."""

from rollyard.dialects import images
from rollyard.dialects.recorded import chat_request
from rollyard.dialects.wire import MISSHAPEN
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import ModelCall


def digests_of(call: ModelCall) -> list[str]:
    """The request is read only for a step that was stored without them."""
    if call.image_digests is not None:
        return call.image_digests
    return images.image_digests(_as_chat(call))


def urls_of(call: ModelCall) -> list[str]:
    return images.image_urls(_as_chat(call))


def _as_chat(call: ModelCall) -> JsonObject:
    try:
        return chat_request(call)
    except (RollyardError, *MISSHAPEN):
        return {}
