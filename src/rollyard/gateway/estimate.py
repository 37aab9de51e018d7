"""A prompt's length in tokens, where nothing can count it. Pure."""

from rollyard.common import jsontext
from rollyard.dialects.images import image_urls
from rollyard.dialects.wire import pick
from rollyard.schemas.base import JsonObject

_BYTES_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 1000


def prompt_tokens(request: JsonObject) -> int:
    images = image_urls(request)
    size = len(jsontext.dumps(pick(request, ["messages", "tools", "prompt"]))) - sum(map(len, images))
    return size // _BYTES_PER_TOKEN + _TOKENS_PER_IMAGE * len(images)
