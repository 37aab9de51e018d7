"""Reads a Python command line as Python does."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

_INTERPRETER = re.compile(r"(python|pypy)[0-9.]*[a-z]?")
# Flags whose whole effect comes at the interpreter's start, and then those of them that take a value.
_FLAGS = "bBdEIOPqRsSuv"
_FLAGS_WITH_VALUE = "WX"


class NotForkableError(ValueError):
    """No attempt with this command can be forked."""


class PythonCommand(NamedTuple):
    interpreter: tuple[str, ...]
    """With its flags."""
    mode: str
    """`script`, `-m` or `-c`."""
    target: str
    arguments: list[str]

    @property
    def argv(self) -> list[str]:
        return [self.target if self.mode == "script" else self.mode, *self.arguments]

    @property
    def search_folder(self) -> str:
        """Commands that have the same one import the same modules by a name."""
        if self.mode != "script":
            return self.mode
        return os.path.dirname(self.target) if self.target.endswith(".py") else self.target  # noqa: PTH120


def parse(command: list[str]) -> PythonCommand:
    program, *words = command
    if not _INTERPRETER.fullmatch(os.path.basename(program)):  # noqa: PTH119
        raise _refusal(f"{program[:200]!r} is not Python")
    interpreter = [program]
    while words and words[0].startswith("-") and words[0] != "--":
        word = words.pop(0)
        rest = word[1:].lstrip(_FLAGS)
        interpreter.extend(f"-{flag}" for flag in word[1 : len(word) - len(rest)])
        if word != "-" and not rest:
            continue
        if not rest or rest[0] not in _FLAGS_WITH_VALUE + "mc":
            raise _refusal(f"Python's {word[:200]} cannot be used")
        flag, value = f"-{rest[0]}", rest[1:]
        if not value and not words:
            raise _refusal(f"{flag} has no value")
        value = value or words.pop(0)
        if flag in ("-m", "-c"):
            return PythonCommand(tuple(interpreter), flag, value, words)
        interpreter += [flag, value]
    if words[:1] == ["--"]:
        del words[0]
    if not words:
        raise _refusal("this one names neither")
    if words[0].endswith(".pyc"):
        raise _refusal("the script must be source, and not a .pyc file")
    return PythonCommand(tuple(interpreter), "script", words[0], words[1:])


def _refusal(problem: str) -> NotForkableError:
    return NotForkableError(
        f"preload needs a command such as [python, SCRIPT] or [python, -m, MODULE], and {problem}. "
        "Change the command, or remove preload"
    )
