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
_JSON_MESSAGE = re.compile(r"""\{.*?["'](?:message|detail|error)["']: ?(["'])(?P<message>(?:\\.|(?!\1).)*).*""")
_QUOTED = re.compile(r"""(?<!\w)b?(["'])(?:\\.|(?!\1)[^\\])*(?:\1|\\?$)""")
# These numbers say what went wrong, and not where or how much.
_WORD = re.compile(r"(?P<code>\b(?i:status|code|signal|errno|http):? -?[0-9]{1,3}\b)|[^\s()\[\]{},;]*[^\s()\[\]{},;:.]")
_NUMBER = re.compile(r"-?[0-9][0-9.]*")
_PATH_OR_ID = re.compile(r"[0-9/\\]")
_LIST = re.compile(r"([N…])(?:, ?[N…](?!\w))+")


class Cause(NamedTuple):
    text: str
    log_line: str


def without_particulars(text: str) -> str:
    """With N for each number, and an ellipsis for each quoted value, path, address and id."""
    text = _JSON_MESSAGE.sub(r"\g<message>", text[:_READ_CHARACTERS])
    text = _WORD.sub(_general_word, _QUOTED.sub("…", text))
    return _LIST.sub(r"\1", text)[:_CAUSE_CHARACTERS]


def _general_word(word: re.Match[str]) -> str:
    if word["code"] or not _PATH_OR_ID.search(word[0]):
        return word[0]
    return "N" if _NUMBER.fullmatch(word[0]) else "…"


def cause_of(error: JsonObject) -> Cause:
    """Every Python crash exits with code 1, so the type of the log's last exception tells those apart."""
    first_line, _, log = error["message"].partition("\n")
    for pattern, replacement in _OWN_WORDS:
        first_line = pattern.sub(replacement, first_line)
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
