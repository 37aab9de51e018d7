"""The judge's first question: did the model server, or did we, keep a reply from the attempt? Pure."""

import re
from collections import defaultdict

from rollyard.schemas.records import Failure
from rollyard.store.attempts.facts import Facts
from rollyard.store.servers.lifespans import Outage, outages
from rollyard.store.steps.call import Call, is_too_late

# A caller's leaving and its next request come over two connections, so either may be recorded first.
_REORDERING_MS = 250
_USUAL_WAIT_MARGIN_MS = 1000
_RAISED_A_TIMEOUT = re.compile(r"the \w+ raised (?P<error>[\w.]*Timeout.*)")


def hindrance(facts: Facts, timeout_seconds: int) -> Failure | None:
    """What kept the attempt from a fair run, if anything did. How its program exited hides none of this."""
    waits = _Waits(facts)
    for call in sorted(facts.calls, key=lambda call: call.started, reverse=True):
        if waits.got_reply(call) or waits.was_repeated(call) or waits.was_cut_off_by_timeout(call, timeout_seconds):
            continue
        return waits.describe(call)
    if facts.has_unrecorded_call:
        return _ours("it ended while one of its model calls was waiting for the Rollyard server")
    for outage in outages(facts.servers):
        if outage.end > facts.started and not waits.outlasted(outage):
            return _ours("a Rollyard server was away while it ran, and may have missed one of its model calls")

    report = facts.report
    crashed = report.ending == "exited" and report.exit_code
    last = max(facts.calls, key=lambda call: call.started, default=None)
    if crashed and last and last.caller != last.first_caller:
        return _ours("it crashed after the reply to its last model call was lost")
    if report.blocked_seconds and (raised := _RAISED_A_TIMEOUT.match(report.message or "")):
        blocked = f"other sessions blocked the event loop for {report.blocked_seconds:.1f} s"
        return _ours(f"{blocked}, which led to {raised['error']}")
    return None


def _ours(message: str) -> Failure:
    return Failure(kind="infrastructure", message=message)


def _models(message: str) -> Failure:
    return Failure(kind="model", message=message)


class _Waits:
    """How each of an attempt's waits for a model call ended."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._deaths = {span.replica: span.last_heard for span in facts.servers if span.fate != "serving"}
        self._replied = [call for call in facts.calls if self.got_reply(call)]
        self._replied_by_digest: defaultdict[str, list[Call]] = defaultdict(list)
        for call in self._replied:
            self._replied_by_digest[call.digest].append(call)

    def got_reply(self, call: Call) -> bool:
        """A refusal of the request is a reply too. A failure of the model server is not."""
        return bool(call.entry and call.caller and not call.faulted and not self._came_late(call))

    def was_repeated(self, call: Call) -> bool:
        """Whether the agent made the same request again, and got a reply. One made at the same time does not count."""
        given_up = self._ended(call) - _REORDERING_MS if call.caller is None else self._ended(call)
        return any(
            repeat.started >= (call.started if repeat.retry else given_up)
            for repeat in self._replied_by_digest[call.digest]
        )

    def was_cut_off_by_timeout(self, call: Call, timeout_seconds: int) -> bool:
        """An agent that loops until its time is up is mostly stopped in a call. That is its own doing, unless the
        call had taken longer than its others."""
        facts = self._facts
        deadline = facts.started + facts.held + timeout_seconds * 1000
        if facts.report.ending != "timeout" or call.faulted or not self._replied or self._ended(call) < deadline:
            return False
        usual = max(map(self._waited, self._replied)) + _USUAL_WAIT_MARGIN_MS
        return self._waited(call) <= min(usual, timeout_seconds * 1000 / 2)

    def outlasted(self, outage: Outage) -> bool:
        """Whether the agent is known not to have stopped for want of a server."""
        after = [call for call in self._replied if self._ended(call) >= outage.end]
        if not outage.total:
            return bool(after) or any(call.retry and call.started >= outage.start for call in self._replied)
        # Only one that kept repeating the same call throughout cannot have given up on another.
        cut_off = {call.digest for call in self._facts.calls if call.started < outage.end and not self.got_reply(call)}
        return any(call.digest in cut_off for call in after)

    def describe(self, call: Call) -> Failure:
        waited = f"{self._waited(call) / 1000:.1f} s"
        if self._is_stranded(call):
            return _ours("a Rollyard server died during one of its model calls")
        if call.faulted:
            return _models(call.problem or "the model server failed one of its calls")
        if call.entry and call.caller:
            return _models(
                f"a model call's reply came at the end of the {call.timeout:g} s that it was willing to wait"
            )
        if self._facts.report.ending == "timeout":
            return _models(f"it timed out after waiting {waited} for one model call")
        if call.caller is None:
            return _models(f"it gave up on a model call after {waited} with no reply")
        return _models(f"it ended while a model call had had no reply for {waited}")

    def _came_late(self, call: Call) -> bool:
        waited_seconds = self._waited(call) / 1000 + self._facts.report.blocked_seconds
        return call.timeout is not None and is_too_late(waited_seconds, call.timeout)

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
