"""The judge's first question: did the model server, or did we, keep a reply from the attempt? Pure."""

import re
from collections import defaultdict
from typing import NamedTuple

from rollyard.common import advice
from rollyard.schemas.records import FailureKind
from rollyard.store.attempts.facts import Facts
from rollyard.store.servers.lifespans import Outage, outages
from rollyard.store.steps.call import Call, is_too_late

# A caller's leaving and its next request come over two connections, so either may be recorded first.
_REORDERING_MS = 250
_USUAL_WAIT_MARGIN_MS = 1000
# As a Session worker words an exception in its report.
_RAISED_A_TIMEOUT = re.compile(r"the \w+ raised (?P<error>[\w.]*Timeout.*)")


class Hindrance(NamedTuple):
    kind: FailureKind
    cause: str
    advice: str = ""


def hindrance(facts: Facts, timeout_seconds: int, *, has_model: bool) -> Hindrance | None:
    """What kept the attempt from a fair run, if anything did. How its program exited hides none of this."""
    if not (facts.calls or facts.has_unrecorded_call or facts.servers or facts.report.blocked_seconds):
        return None
    waits = _Waits(facts, timeout_seconds)
    for call in sorted(facts.calls, key=lambda call: call.started, reverse=True):
        if not (waits.got_reply(call) or waits.was_repeated(call) or waits.was_cut_off_by_timeout(call)):
            return waits.describe(call)
    if facts.has_unrecorded_call and not waits.was_being_served_at_timeout():
        return Hindrance("infrastructure", "it ended while one of its model calls was waiting for the Rollyard server")
    for outage in outages(facts.servers):
        if outage.end > facts.started and not waits.outlasted(outage):
            cause = "a Rollyard server was away while it ran, and may have missed one of its model calls"
            return Hindrance("infrastructure", cause)

    report = facts.report
    crashed = report.ending == "exited" and report.exit_code
    last = max(facts.calls, key=lambda call: call.started, default=None)
    if crashed and last and last.was_taken_over:
        return Hindrance("infrastructure", "it crashed after the reply to its last model call was lost")
    if last and last.overflowed_in_stream:
        return Hindrance("model", "it ended at an overflow of the context that came too late to have status 400")
    if report.blocked_seconds and (raised := _RAISED_A_TIMEOUT.match(report.message or "")):
        return _blocked(facts, f"led to {raised['error']}")
    if report.blocked_seconds and has_model and facts.stage == "agent" and not facts.calls:
        return _blocked(facts, "may have timed out its first model call before that was sent")
    return None


def _blocked(facts: Facts, effect: str) -> Hindrance:
    cause = f"other sessions blocked the event loop for {facts.report.blocked_seconds:.1f} s, which {effect}"
    return Hindrance("infrastructure", cause, advice.BLOCKED)


class _Waits:
    """How each of an attempt's waits for a model call ended."""

    def __init__(self, facts: Facts, timeout_seconds: int) -> None:
        self._facts = facts
        self._timeout = timeout_seconds * 1000
        self._deadline = facts.started + facts.held + self._timeout
        self._deaths = {span.replica: span.last_heard for span in facts.servers if span.fate != "serving"}
        self._replied = [call for call in facts.calls if self.got_reply(call)]
        self._replied_by_digest: defaultdict[str, list[Call]] = defaultdict(list)
        for call in self._replied:
            self._replied_by_digest[call.digest].append(call)

    def got_reply(self, call: Call) -> bool:
        """A refusal of the request is a reply too. A failure of the model server is not."""
        return bool(call.entry and call.caller and not call.faulted and not self._was_blocked_too_long(call))

    def was_repeated(self, call: Call) -> bool:
        """Whether the agent made the same request again, and got a reply. One made at the same time does not count."""
        over = self._ended(call)
        if call.caller is None:
            over -= _REORDERING_MS
        for repeat in self._replied_by_digest[call.digest]:
            if repeat.started >= over or (repeat.retry and repeat.started >= call.started):
                return True
        return False

    def was_cut_off_by_timeout(self, call: Call) -> bool:
        """An agent that loops until its time is up is mostly stopped in a call. That is its own doing, unless the
        call had taken longer than its others."""
        if not self._timed_out_after_a_reply() or call.faulted or self._ended(call) < self._deadline:
            return False
        usual = max(map(self._waited, self._replied)) + _USUAL_WAIT_MARGIN_MS
        return self._waited(call) <= min(usual, self._timeout / 2)

    def was_being_served_at_timeout(self) -> bool:
        """Then a call that is not on record yet is one that it was stopped in, and no sign of a stall."""
        recently = self._deadline - _USUAL_WAIT_MARGIN_MS
        return self._timed_out_after_a_reply() and any(self._ended(call) >= recently for call in self._facts.calls)

    def outlasted(self, outage: Outage) -> bool:
        """Whether the agent is known not to have stopped for want of a server."""
        after = [call for call in self._replied if self._ended(call) >= outage.end]
        if not outage.total:
            return bool(after) or any(call.retry and call.started >= outage.start for call in self._replied)
        # Only one that kept repeating the same call throughout cannot have given up on another.
        cut_off = {call.digest for call in self._facts.calls if call.started < outage.end and not self.got_reply(call)}
        return any(call.digest in cut_off for call in after)

    def describe(self, call: Call) -> Hindrance:
        waited = f"{self._waited(call) / 1000:.1f} s"
        if self._is_stranded(call):
            return Hindrance("infrastructure", "a Rollyard server died during one of its model calls")
        if call.faulted:
            return Hindrance("model", call.problem or "the model server failed one of its calls", advice.FAULTED)
        if call.left == "unserved":
            return Hindrance("infrastructure", "it gave up on a model call that was waiting for the Rollyard server")
        if call.left == "perhaps":
            return Hindrance("model", "a reply came just as it was due to give up on its model call", advice.GAVE_UP)
        if call.entry and call.caller:
            return _blocked(self._facts, "is too long for the timeout of its model calls")
        if self._facts.report.ending == "timeout":
            return Hindrance("model", f"it timed out after waiting {waited} for one model call", advice.TIMED_OUT)
        if call.caller is None:
            return Hindrance("model", f"it gave up on a model call after {waited} with no reply", advice.GAVE_UP)
        return Hindrance("model", f"it ended while a model call had had no reply for {waited}", advice.DID_NOT_WAIT)

    def _timed_out_after_a_reply(self) -> bool:
        return self._facts.report.ending == "timeout" and bool(self._replied)

    def _was_blocked_too_long(self, call: Call) -> bool:
        """A session's timer can run out while its reply lies unread. Which call a block met is not known."""
        blocked = self._facts.report.blocked_seconds
        return bool(blocked and call.timeout and is_too_late(self._waited(call) / 1000 + blocked, call.timeout))

    def _is_stranded(self, call: Call) -> bool:
        return call.ended is None and call.owner in self._deaths

    def _ended(self, call: Call) -> int:
        if call.owner and self._is_stranded(call):
            return max(call.started, self._deaths[call.owner])
        if call.ended is None and call.entry is None:
            return self._facts.reported
        return call.ended or call.started

    def _waited(self, call: Call) -> int:
        return self._ended(call) - call.started
