"""The images in a prompt. Every dialect becomes chat, where they are in the order in which the model sees them."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

from rollyard.schemas.base import JsonObject

_DIGEST_CHARACTERS = 24
# Engines take these too, and a part that has no `type` is known by the same word as its key.
_OTHER_MEDIA = ("input_audio", "audio_url", "audio_embeds", "video_url", "video_embeds", "image_embeds", "file")


def image_url(part: Any) -> str | None:
    """None unless this part of a message's content is an image."""
    if not isinstance(part, dict):
        return None
    image = part.get("image_url")
    url = image.get("url") if isinstance(image, dict) else image
    return url if isinstance(url, str) else None


def image_urls(chat_request: JsonObject) -> list[str]:
    return [url for part in _parts(chat_request) if (url := image_url(part))]


def image_digests(chat_request: JsonObject) -> list[str]:
    """A step's `image_digests`."""
    return [sha256(url.encode()).hexdigest()[:_DIGEST_CHARACTERS] for url in image_urls(chat_request)]


def media_problem(chat_request: JsonObject) -> str | None:
    """Why the call cannot be trained on, if its token ids stand for something that a sequence would not hold."""
    for part in _parts(chat_request):
        for kind in _OTHER_MEDIA:
            if kind in part:
                return f"its prompt has a part of type `{kind}`, and sequences carry only text and images"
    return None


def _parts(chat_request: JsonObject) -> Iterator[JsonObject]:
    """Chat requests reach the engine unchecked, so they may have any shape."""
    messages = chat_request.get("messages")
    if not isinstance(messages, list):
        return
    for message in messages:
        if isinstance(message, dict) and isinstance(message.get("content"), list):
            yield from (part for part in message["content"] if isinstance(part, dict))
