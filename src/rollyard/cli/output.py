"""Results go to stdout and everything else to stderr. Text from tasks, agents and models cannot drive a terminal."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import IO, Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def say(text: str = "") -> None:
    _write(text, sys.stdout)


def note(text: str) -> None:
    _write(text, sys.stderr)


def confirm(question: str) -> bool:
    _write(f"{question} [y/N] ", sys.stderr, end="")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def say_json(value: Any) -> None:
    say(json.dumps(value))


def say_json_with_list(value: dict[str, Any], name: str, items: Iterable[Any]) -> None:
    """As `say_json`, with one more member, a list that is written an item at a time."""
    _write(json.dumps(value | {name: []}).removesuffix("]}"), sys.stdout, end="")
    for position, item in enumerate(items):
        separator = ", " if position > 0 else ""
        _write(separator + json.dumps(item), sys.stdout, end="")
    say("]}")


def report(as_json: bool, value: Any, text: str) -> None:
    say(json.dumps(value) if as_json else text)


def say_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[" ".join(str(cell).splitlines()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def escaped(text: str) -> str:
    return _CONTROL.sub(lambda found: found.group().encode("unicode_escape").decode(), text)


def _write(text: str, stream: IO[str], end: str = "\n") -> None:
    text = escaped(text)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, file=stream, flush=True)
