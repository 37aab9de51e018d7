"""What alike failures have in common. Pure."""

import re
from typing import NamedTuple

from rollyard.schemas.base import JsonObject

_CAUSE_CHARACTERS = 200
_READ_CHARACTERS = 1000
# Python's follows an indented traceback, whatever its name. In other languages only the name tells.
_AFTER_TRACEBACK = re.compile(r"^  File .*\n(?: .*\n){0,20}(?P<line>(?P<name>[A-Za-z_][\w.<>]{0,100})(?::.*)?)$", re.M)
_BY_NAME = re.compile(r"^(?P<line>(?P<name>(?:[A-Za-z_][\w.]{0,100})?(?:Error|Exception))(?::.*)?)$", re.M)
_RAISED = re.compile(r"the \w+ raised [\w.]+")
_OWN_WORDS = (
    (re.compile(r"\bpod \S+-[0-9a-f]{12}\b"), "its pod"),
    (re.compile(r" for [0-9.]+ s(?=, which)"), ""),
    # What the parser then says depends on where the result was cut, and on the names in it.
    (re.compile(r"^(the result is (?:cut off or is not JSON that can be kept|malformed)).*"), r"\1"),
)
# An error that was passed on as JSON. Its message is no mere quoted value.
_JSON_MESSAGE = re.compile(
    r"""^(?P<before>[^{]*)\{.*?["'](?:message|detail|error)["']: ?(?P<quote>["'])"""
    r"""(?P<message>(?:\\.|(?!(?P=quote)).)*).*"""
)
_QUOTED = re.compile(r"""(?<!\w)b?(["'])(?:\\.|(?!\1)[^\\])*(?:\1|\\?$)""")
# These numbers say what went wrong, and not where or how much.
_WORD = re.compile(r"(?P<code>\b(?i:status|code|signal|errno|http):? -?[0-9]{1,3}\b)|[^\s()\[\]{},;]+")
_NUMBER = re.compile(r"-?[0-9][0-9.]*")
_PATH_OR_ID = re.compile(r"[0-9/\\]")
_LIST = re.compile(r"([N…])(?:, ?[N…](?!\w))+")


class Cause(NamedTuple):
    text: str
    log_line: str


def without_particulars(text: str) -> str:
    """With N for each number, and an ellipsis for each quoted value, path, address and id."""
    text = _JSON_MESSAGE.sub(r"\g<before>\g<message>", text[:_READ_CHARACTERS])
    text = _WORD.sub(_general_word, _QUOTED.sub("…", text))
    return _LIST.sub(r"\1", text)[:_CAUSE_CHARACTERS]


def _general_word(match: re.Match[str]) -> str:
    if match["code"] or not _PATH_OR_ID.search(match[0]):
        return match[0]
    word = match[0].rstrip(":.")
    punctuation = match[0][len(word) :]
    return ("N" if _NUMBER.fullmatch(word) else "…") + punctuation


def _without_own_particulars(line: str) -> str:
    for pattern, replacement in _OWN_WORDS:
        line = pattern.sub(replacement, line)
    return line


def cause_of(error: JsonObject) -> Cause:
    """Every Python crash exits with code 1, so the type of the log's last exception tells those apart."""
    first_line, _, log = error["message"].partition("\n")
    first_line = _without_own_particulars(first_line)
    raised = _RAISED.match(first_line)
    text = raised[0][:_CAUSE_CHARACTERS] if raised else without_particulars(first_line)
    if error["kind"] == "model":
        return Cause(text, first_line)
    exceptions = list(_AFTER_TRACEBACK.finditer(log)) or list(_BY_NAME.finditer(log))
    if not exceptions or error["kind"] not in ("agent", "verifier"):
        return Cause(text, log.strip().rpartition("\n")[2])
    line, name = exceptions[-1].group("line", "name")
    if " exited with code " in text:
        text = f"{text} after {name}"
    return Cause(text, line.strip())


def wordings_of(cause: str) -> set[str]:
    """A saved link or a program may word a cause as an earlier release did, with its numbers and paths."""
    return {cause, without_particulars(_without_own_particulars(cause))}
