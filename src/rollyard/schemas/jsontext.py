"""JSON that keeps integers of any size, which orjson alone would round or refuse."""

from typing import Any

import orjson
import pydantic_core


def loads(text: bytes | str) -> Any:
    """Raises ValueError for anything but strict JSON, NaN and Infinity included."""
    return pydantic_core.from_json(text, allow_inf_nan=False)


def dumps(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:
        return pydantic_core.to_json(value, inf_nan_mode="null")
