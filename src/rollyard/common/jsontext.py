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
    try:
        value = loads(data)
    except ValueError as error:
        if str(error).startswith("recursion limit"):
            raise ValueError(too_deep(MAX_DEPTH)) from None
        raise
    check_depth(data, MAX_DEPTH)
    # The parser reads a number such as 1e999 as infinity, which would be written back as null.
    if b"Infinity" in (rewritten := pydantic_core.to_json(value)):
        try:
            loads(rewritten)
        except ValueError:
            raise ValueError("a number in it is too large to be a reward or any other float") from None
    return value


def check_depth(data: bytes, limit: int) -> None:
    """Raises ValueError if valid JSON holds a value inside more than `limit` lists and objects."""
    if data.count(b"[") + data.count(b"{") > limit:
        padding = _PARSER_DEPTH - limit
        try:
            loads(b"[" * padding + data + b"]" * padding)
        except ValueError:
            raise ValueError(too_deep(limit)) from None


def too_deep(limit: int) -> str:
    return f"it is nested past the limit of {limit} levels"


def dumps(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:
        return pydantic_core.to_json(value, inf_nan_mode="null")
