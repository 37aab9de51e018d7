"""JSON that keeps integers of any size, which orjson alone would round or refuse."""

from typing import Any

import orjson
import pydantic_core

MAX_DEPTH = 100
_PARSER_DEPTH = 200


def loads(text: bytes | str) -> Any:
    """Raises ValueError for anything but strict JSON, NaN and Infinity included."""
    return pydantic_core.from_json(text, allow_inf_nan=False)


def loads_untrusted(text: bytes | str) -> Any:
    """Also refuses nesting so deep that the value could not be read back from inside a record."""
    data = text.encode() if isinstance(text, str) else text
    value = loads(data)
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH:
        padding = _PARSER_DEPTH - MAX_DEPTH
        try:
            loads(b"[" * padding + data + b"]" * padding)
        except ValueError:
            raise ValueError(f"it is nested past the limit of {MAX_DEPTH} levels") from None
    return value


def dumps(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:
        return pydantic_core.to_json(value, inf_nan_mode="null")
