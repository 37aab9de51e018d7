from datetime import UTC, datetime, timedelta

from rollyard.schemas.status import JobStatus
from rollyard_operator.problems import Problem
from rollyard_operator.status import events, with_phase

NOW = datetime(2030, 1, 1, tzinfo=UTC)
LATER = NOW + timedelta(minutes=1)
STUCK = Problem("Unschedulable", "no node")


def test_an_unchanged_job_gives_no_write_and_no_event():
    first = with_phase(JobStatus(), "Running", STUCK, loaded=True, now=NOW)
    read_back = JobStatus.model_validate(first.model_dump(mode="json", exclude_none=True))
    assert with_phase(read_back, "Running", STUCK, loaded=True, now=LATER) == first
    assert events(JobStatus(), first) == [("Warning", *STUCK)]
    assert events(first, first) == []


def test_only_the_conditions_that_changed_get_a_new_time():
    stalled = with_phase(JobStatus(), "Running", STUCK, loaded=True, now=NOW)
    failed = with_phase(stalled, "Failed", STUCK, loaded=True, now=LATER)
    changed = {each.type: each.status for each in failed.conditions if each.last_transition_time == LATER}
    assert changed == {"Failed": "True", "Stalled": "False"}
    assert (stalled.completion_time, failed.completion_time) == (None, LATER)


def test_a_programs_text_is_bounded_and_has_no_terminal_codes():
    problem = Problem("InvalidTasks", "\x1b[31mfirst\x07\r" + "x" * 100_000 + "last")
    message = with_phase(JobStatus(), "Failed", problem, loaded=False, now=NOW).message
    assert message.startswith("firstx")
    assert message.endswith("xlast")
    assert len(message) < 1024
