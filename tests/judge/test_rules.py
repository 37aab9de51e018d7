"""The judge's finer rules, on made-up facts. The attempt runs from 10 s to 40 s, or times out at 30."""

import pytest

from rollyard.schemas.runner import Report
from rollyard.schemas.spec import JobSpec
from rollyard.store.attempts.facts import Facts
from rollyard.store.attempts.judge import judge
from rollyard.store.sandboxes.state import SandboxFault
from rollyard.store.servers.lifespans import Lifespan, Place, with_gateway_expected
from rollyard.store.steps.call import Call, is_too_late

SPEC = {
    "config": {"command": ["agent"], "timeoutSeconds": 20, "onFailure": "Verify"},
    "verifier": {"command": ["verify"]},
    "tasks": {"keepOpen": True},
    "model": {"name": "policy"},
}
SERVING = Lifespan("a", 0, 40_000, "serving")


def answered(start, end, digest="x", **fields):
    fields = {"caller": "c", "entry": 1} | fields
    return Call(digest, "c", round(start * 1000), end and round(end * 1000), **fields)


def given_up(start, end, digest="x"):
    return answered(start, end, digest, caller=None, entry=None, owner="a")


def faulted(start, end, digest="x"):
    return answered(start, end, digest, failed=True, faulted=True, problem="status 500")


def verdict(calls=(), servers=(SERVING,), report=None, stage="agent", spec=SPEC, **facts):
    report = Report(**{"id": "", "exit_code": 0, "run_seconds": 1} | (report or {}))
    facts = Facts(stage, report, started=10_000, reported=40_000, calls=calls, servers=servers, **facts)
    return judge(facts, JobSpec.model_validate(spec))


def worker(number, joined, last_heard, fate):
    return Lifespan(f"{number}-{joined}", joined, last_heard, fate, place=Place("server", number))


CRASH, TIMEOUT = {"exit_code": 1}, {"ending": "timeout"}
FIRST = answered(10, 11, "first")
RESTARTED = [Lifespan("b", 0, 15_000, "died"), Lifespan("a", 20_000, 40_000, "serving")]
GATEWAY_STOPPED = Lifespan("g", 0, 25_000, "stopped", "gateway")
ONE_DIED = [SERVING, Lifespan("b", 0, 15_000, "died")]
SIBLING = worker(0, 0, 40_000, "serving")
STRANDED = answered(14, None, entry=None, owner="b")
EVICTED = SandboxFault("its sandbox was lost: evicted")
SAME_CONTAINER = SPEC | {"verifier": {"command": ["verify"], "sameContainer": True}}

LOST = {
    "the last separate gateway had stopped": {
        "calls": [FIRST],
        "servers": with_gateway_expected([SERVING, GATEWAY_STOPPED], 40_000),
    },
    "no separate gateway had ever served": {"servers": with_gateway_expected([SERVING], 40_000)},
    "a twin that began with it is no retry": {"calls": [faulted(12, 13), answered(12.001, 14)]},
    "nor is the twin of one that it gave up on": {"calls": [given_up(12, 13), answered(12.001, 14)]},
    "the retry failed too": {"calls": [faulted(12, 13), faulted(13, 14)]},
    "an earlier answer to the same request": {"calls": [answered(11, 12), given_up(12, 13)]},
    "a block that may have kept it from calling": {"report": {"blocked_seconds": 1.1}},
    "a reply that a neighbour kept it from": {
        "calls": [answered(12, 12.1, timeout=2)],
        "report": {"blocked_seconds": 3},
    },
    "a call that is not in Redis yet": {"calls": [FIRST], "has_unrecorded_call": True},
    "a timeout in a call slower than its others": {"calls": [FIRST, given_up(25, 30.1)], "report": TIMEOUT},
    "a timeout with a call long unrecorded": {"calls": [FIRST], "report": TIMEOUT, "has_unrecorded_call": True},
    "a timeout after it had given up": {"calls": [FIRST, given_up(12, 12.5)], "report": TIMEOUT},
    "no server was up, and it made no call": {"servers": RESTARTED},
    "no server was up, and it went on": {"calls": [FIRST, answered(21, 22)], "servers": RESTARTED},
    "no server was up, and it retried some call": {"calls": [answered(20, 21, retry=True)], "servers": RESTARTED},
    "a replica died with its call": {"calls": [FIRST, STRANDED, answered(25, 26, "next")], "servers": ONE_DIED},
    "a replica died, and it called no more": {"calls": [FIRST], "servers": ONE_DIED},
    "a worker had long been stalled": {"servers": [SIBLING, worker(1, 0, 4000, "died")]},
    "a worker had long been draining alone": {"servers": [SIBLING, worker(1, 0, 4000, "stopped")]},
    "a stalled worker was replaced after its last call": {
        "calls": [FIRST],
        "servers": [SIBLING, worker(1, 0, 4000, "died"), worker(1, 20_000, 40_000, "serving")],
    },
    "a verifier gave up on a call": {"calls": [given_up(12, 13)], "stage": "verifier"},
    "its sandbox was lost": {"calls": [FIRST], "sandbox_fault": EVICTED},
    "its sandbox was lost, and it crashed": {"calls": [FIRST], "sandbox_fault": EVICTED, "report": CRASH},
    "its sandbox was lost, and it timed out": {"calls": [FIRST], "sandbox_fault": EVICTED, "report": TIMEOUT},
    "a verifier's own sandbox was lost": {"sandbox_fault": EVICTED, "stage": "verifier"},
    "an agent's container was lost": {"calls": [FIRST], "sandbox_fault": EVICTED, "spec": SAME_CONTAINER},
}
ITS_OWN = {
    "an unmarked retry": {"calls": [faulted(12, 13), answered(13, 14)]},
    "one that overtook the news of its leaving": {"calls": [given_up(12, 13), answered(12.99, 14)]},
    "a marked retry": {"calls": [faulted(12, 13), answered(12.5, 14, retry=True)]},
    "a block well within its patience": {"calls": [answered(12, 13, timeout=60)], "report": {"blocked_seconds": 3}},
    "a timeout just as it made a call": {"calls": [answered(29, 30)], "report": TIMEOUT, "has_unrecorded_call": True},
    "a timeout in a call like its others": {"calls": [FIRST, given_up(29.5, 30.1)], "report": TIMEOUT},
    "it retried past a dead replica": {"calls": [FIRST, answered(16, 17, retry=True)], "servers": ONE_DIED},
    "it repeated a stranded call": {"calls": [STRANDED, answered(21, 22)], "servers": RESTARTED},
    "a replica died, and it went on": {"calls": [FIRST, answered(21, 22)], "servers": ONE_DIED},
    "a replica died long before": {"calls": [FIRST], "servers": [SERVING, Lifespan("b", 0, 4000, "died")]},
    "a stalled worker had been replaced": {
        "servers": [SIBLING, worker(1, 0, 1000, "died"), worker(1, 9000, 40_000, "serving")],
    },
    "a stalled worker's whole server had gone": {
        "servers": [SERVING, worker(0, 0, 9000, "stopped"), worker(1, 0, 1000, "died")],
    },
    "a server's workers stopped one after the other": {
        "servers": [SERVING, worker(0, 0, 25_000, "stopped"), worker(1, 0, 25_300, "stopped")],
    },
    "one has stopped, and the other is about to": {"servers": [SERVING, SIBLING, worker(1, 0, 39_900, "stopped")]},
    "it crashed, and a replica had joined": {
        "calls": [FIRST],
        "report": CRASH,
        "servers": [SERVING, Lifespan("b", 20_000, 40_000, "serving")],
    },
    "it crashed during a rolling upgrade": {
        "calls": [FIRST],
        "report": CRASH,
        "servers": [Lifespan("b", 0, 25_000, "stopped"), Lifespan("a", 20_000, 40_000, "serving")],
    },
    "it crashed while a separate gateway was scaled down": {
        "calls": [FIRST],
        "report": CRASH,
        "servers": with_gateway_expected([SERVING, GATEWAY_STOPPED, SERVING._replace(address="gateway")], 40_000),
    },
    "it crashed, and its job has no model": {"report": CRASH, "spec": SPEC | {"model": None}},
}


@pytest.mark.parametrize("case", LOST)
def test_lost(case):
    assert verdict(**LOST[case]).outcome == "lost"


@pytest.mark.parametrize("case", ITS_OWN)
def test_its_own(case):
    assert verdict(**ITS_OWN[case]).outcome == "passed"


@pytest.mark.parametrize(
    ("facts", "outcome"),
    [
        ({"sandbox_fault": EVICTED, "stage": "verifier", "spec": SAME_CONTAINER}, "restart"),
        ({"sandbox_fault": SandboxFault("no such image", refused=True)}, "unrunnable"),
        ({"sandbox_fault": EVICTED, "report": {"ending": "released"}}, "released"),
    ],
)
def test_other_faults_of_sandboxes(facts, outcome):
    assert verdict(**facts).outcome == outcome


def test_an_engine_without_tool_calls_fails_an_agent_that_it_has_answered():
    refused = answered(12, 13, failed=True, problem='"auto" tool choice requires --enable-auto-tool-choice')
    assert verdict([FIRST, refused]).outcome == "failed"


def test_exit_code_137_is_explained():
    assert "too much memory" in verdict([FIRST], report={"exit_code": 137}).ending["error"]["message"]


def test_a_note_of_the_first_release_is_read():
    call = Call.parse('x|c|{"owner":"a","started":12000,"held":5}')
    assert verdict([call]).outcome == "lost"


@pytest.mark.parametrize(("timeout", "latest"), [(0.5, 0.25), (1, 0.5), (3, 2.5), (8, 7.2), (600, 599)])
def test_the_latest_reply_that_counts_as_received(timeout, latest):
    assert not is_too_late(latest - 0.01, timeout)
    assert is_too_late(latest + 0.01, timeout)
