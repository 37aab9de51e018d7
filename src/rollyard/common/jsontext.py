"""JSON that keeps integers of any size, which orjson alone would round or refuse.

Text from other programs comes in through `loads_untrusted` or `loads_lenient`. Both replace half of a surrogate pair,
and refuse nesting so deep that the value could not be read back from inside a record.
"""

import gc
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import orjson
import pydantic_core

from rollyard.common.ids import TokenIds

MAX_DEPTH = 100
_PYDANTIC_DEPTH = 200
_ORJSON_DEPTH = 1024
# Leaves room for the records and pages that a client finds around a stored value.
_READABLE_DEPTH = 185
# For less than this, lowering orjson's limit on depth takes longer than going over what it has parsed.
_SHORT_BYTES = 16_384
# An escaped backslash and a whole pair are matched too, so that no part of either is taken for a half.
_ESCAPE = re.compile(
    r"\\\\|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u(?P<half>[dD][89a-fA-F][0-9a-fA-F]{2})"
)


class TooDeepError(ValueError):
    """The JSON is nested past a limit."""


def loads(text: bytes | str) -> Any:
    """Raises ValueError for anything but strict JSON, NaN and Infinity included."""
    return pydantic_core.from_json(text, allow_inf_nan=False)


def loads_untrusted(text: bytes | str, max_depth: int = MAX_DEPTH) -> Any:
    """Strict JSON from another program."""
    value = _loads_foreign(text, max_depth, allow_nan=False)
    # The parser reads a number such as 1e999 as infinity, which would be written back as null.
    if _has_infinity([value]):
        raise ValueError("a number in it is too large to be a reward or any other float")
    return value


def loads_lenient(text: bytes | str) -> Any:
    """As `loads_untrusted`, but takes NaN and Infinity, which Python's json module writes."""
    return _loads_foreign(text, MAX_DEPTH, allow_nan=True)


def loads_reply(data: bytes) -> Any:
    """As `loads_lenient`, but faster on an engine's long lists of numbers. May round integers past 64 bits."""
    with suppress(ValueError):
        if len(data) >= _SHORT_BYTES:
            return _parse_nested(orjson.loads, data, _ORJSON_DEPTH - MAX_DEPTH)
        value = orjson.loads(data)
        if _is_shallower_than(value, MAX_DEPTH):
            return value
    return loads_lenient(data)


def loads_stored(data: bytes) -> Any:
    """JSON that we stored. A part that is nested too deep for a client to read is replaced by a remark."""
    try:
        return _parse_nested(loads, data, _PYDANTIC_DEPTH - _READABLE_DEPTH)
    except ValueError:
        return _cut_below(json.loads(data), _READABLE_DEPTH)


def replace_half_pairs(text: str) -> str:
    """JSON text with U+FFFD for each half of a surrogate pair, which JavaScript writes when it cuts an emoji."""
    return _ESCAPE.sub(lambda escape: r"\ufffd" if escape["half"] else escape[0], text)


def is_finite(value: Any) -> bool:
    """Whether every number in the value is."""
    text = pydantic_core.to_json(value)
    if b"Infinity" in text or b"NaN" in text:
        try:
            loads(text)
        except ValueError:
            return False
    return True


def check_depth(data: bytes, limit: int) -> None:
    """Raises ValueError if valid JSON holds a value inside more than `limit` lists and objects."""
    if data.count(b"[") + data.count(b"{") > limit:
        _loads_foreign(data, limit, allow_nan=False)


def too_deep(limit: int) -> str:
    return f"it is nested past the limit of {limit} levels"


def dumps(value: Any) -> bytes:
    try:
        return orjson.dumps(value, default=_ids_as_json)
    except TypeError:
        return pydantic_core.to_json(value, inf_nan_mode="null", fallback=_ids_as_list)


def with_list(others: bytes, name: str, items: Iterable[bytes]) -> Iterator[bytes]:
    """The parts of the object `others` with one more member: a list that is too large to hold whole."""
    yield others.removesuffix(b"}") + b',"%b":[' % name.encode()
    for position, item in enumerate(items):
        if position > 0:
            yield b","
        yield item
    yield b"]}"


def _ids_as_json(value: object) -> orjson.Fragment:
    if not isinstance(value, TokenIds):
        raise TypeError
    return orjson.Fragment(b"[%b]" % value.json_items)


def _ids_as_list(value: object) -> list[int]:
    if not isinstance(value, TokenIds):
        raise TypeError(f"a value of type {type(value).__name__} cannot be written as JSON")
    return value.tolist()


def _has_infinity(parsed: Iterable[Any]) -> bool:
    """Unlike `is_finite`, it does not read the strings, which are nearly all of a request."""
    for value in parsed:
        kind = type(value)
        if kind is str:
            continue
        if kind is dict:
            if _has_infinity(value.values()):
                return True
        elif kind is list:
            if _has_infinity(value):
                return True
        elif kind is float and math.isinf(value):
            return True
    return False


def _loads_foreign(text: bytes | str, max_depth: int, *, allow_nan: bool) -> Any:
    parse = partial(pydantic_core.from_json, allow_inf_nan=allow_nan)
    data = text.encode() if isinstance(text, str) else text
    spare_levels = _PYDANTIC_DEPTH - max_depth
    try:
        if _is_plainly_within(data, max_depth):
            return parse(data)
        return _parse_nested(parse, data, spare_levels)
    except ValueError:
        # Latin-1 leaves every other byte as it is, for the parser to judge.
        data = replace_half_pairs(data.decode("latin-1")).encode("latin-1")
    try:
        parse(data)  # By itself, so that an error gives the true line and column.
    except ValueError as error:
        if not str(error).startswith("recursion limit"):
            raise
    try:
        return _parse_nested(parse, data, spare_levels)
    except ValueError:
        raise TooDeepError(too_deep(max_depth)) from None


def _is_plainly_within(data: bytes, depth: int) -> bool:
    return len(data) < _SHORT_BYTES and data.count(b"[") + data.count(b"{") <= depth


def _is_shallower_than(parsed: Any, depth: int) -> bool:
    level = [parsed]
    for _ in range(depth):
        # The members of all these lists and objects, with no loop in Python.
        level = gc.get_referents(*level)
        if not level:
            return True
    return False


def _parse_nested(parse: Callable[[bytes], Any], data: bytes, levels: int) -> Any:
    """A parser's limit on depth is fixed. Putting the data inside `levels` lists lowers it by that many."""
    value = parse(b"".join([b"[" * levels, data, b"]" * levels]))
    for _ in range(levels):
        [value] = value
    return value


def _cut_below(value: Any, levels: int) -> Any:
    if not isinstance(value, dict | list):
        return value
    if levels == 0:
        return "(left out: nested too deep to read)"
    if isinstance(value, list):
        return [_cut_below(item, levels - 1) for item in value]
    return {name: _cut_below(item, levels - 1) for name, item in value.items()}
