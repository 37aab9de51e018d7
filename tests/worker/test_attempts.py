"""What one attempt gets, and what is left of it."""

import json
import sys

import pytest

from rollyard.worker.processes import MAX_RESULT_BYTES
from rollyard.worker.programs import LOG_TAIL_BYTES
from tests.support.processes import eventually, is_alive, pids_in

pytestmark = [pytest.mark.usefixtures("worker"), pytest.mark.parametrize("python", ["ours", "3.9"], indirect=True)]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")

COPY_INPUT = 'cp "$ROLLYARD_INPUT_FILE" "$ROLLYARD_RESULT_FILE"; '


def test_the_contract(scripted, tmp_path):
    row = json.dumps({"q": "$(HOME) $$ 'a' \"b\"\n🙂"}, ensure_ascii=False)
    first = scripted.add(COPY_INPUT + "env", input=row, env={"MINE": "é$$"}, model="policy", model_key="model-key")
    large_row = json.dumps({"q": "🙂" * 10_000}, ensure_ascii=False)
    large = scripted.add(COPY_INPUT + "env; exit 3", input=large_row)

    report = scripted.report(first)
    env = dict(line.split("=", 1) for line in report.log.splitlines())
    assert (report.ending, report.exit_code, report.message, report.result) == ("exited", 0, None, row)
    assert (env["MINE"], env["PWD"]) == ("é$$", str(tmp_path))
    assert env.pop("ROLLYARD_ARTIFACTS").startswith(str(tmp_path / "scratch"))
    assert {
        name: value
        for name, value in env.items()
        if name.startswith(("ROLL", "OPENAI", "ANTHROPIC", "GEMINI", "GOOGLE_GEMINI")) and "FILE" not in name
    } == {
        "OPENAI_BASE_URL": f"{scripted.url}/v1",
        "OPENAI_API_KEY": "model-key",
        "ANTHROPIC_BASE_URL": scripted.url,
        "ANTHROPIC_API_KEY": "model-key",
        "GOOGLE_GEMINI_BASE_URL": scripted.url,
        "GEMINI_API_KEY": "model-key",
        "ROLLYARD_MODEL": "policy",
        "ROLLYARD_INPUT": row,
        "ROLLYARD_URL": scripted.url,
        "ROLLYARD_TOKEN": "token",
        "ROLLYARD_ROLLOUT_ID": "r",
        "ROLLYARD_SAMPLE": "2",
        "ROLLYARD_ATTEMPT": "1",
        "ROLLYARD_SPLIT": "train",
    }
    report = scripted.report(large)
    assert (report.exit_code, report.result) == (3, large_row)
    assert not any(name in report.log for name in ("ROLLYARD_INPUT=", "OPENAI", "ANTHROPIC", "ROLLYARD_MODEL"))
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize("launcher", [["env", "GEMINI_API_KEY=mine"]])
def test_an_inherited_key_for_google_still_reaches_google(scripted):
    attempt = scripted.add("env | grep GEMINI; exit 1", model="policy", model_key="model-key")
    assert scripted.report(attempt).log.split() == ["GEMINI_API_KEY=mine"]


def test_bad_programs_and_results_are_named(scripted):
    causes = {
        scripted.add(["no-such-program"]): "cannot start 'no-such-program': No such file",
        scripted.add(["echo", "a\0b"]): "null byte",
        scripted.add(f'head -c {MAX_RESULT_BYTES + 1} /dev/zero > "$ROLLYARD_RESULT_FILE"'): "over 1 MiB",
        scripted.add(r"""printf '\377' > "$ROLLYARD_RESULT_FILE" """): "not UTF-8",
        scripted.add('mkfifo "$ROLLYARD_RESULT_FILE"'): "not a regular file",
    }
    noisy = scripted.add(r"head -c 50000000 /dev/zero; printf '\377 the end' >&2; kill -9 $$")
    for attempt, cause in causes.items():
        report = scripted.report(attempt)
        assert (report.ending, report.result) == ("exited", None)
        assert cause in report.message
    report = scripted.report(noisy)
    assert (report.exit_code, len(report.log), report.log[-9:]) == (137, LOG_TAIL_BYTES, "\ufffd the end")


@linux_only
def test_descendants_end_with_their_own_attempt_only(scripted, tmp_path):
    def daemons(name):
        record = f"sh -c 'echo $$ >> {name}.pids; exec sleep 600' &"
        return f"({record} setsid {record} setsid env -i {record}); until [ -e {name}.go ]; do sleep 0.02; done"

    early, late = scripted.add(daemons("early")), scripted.add(daemons("late"))
    early_pids, late_pids = pids_in(tmp_path / "early.pids", 3), pids_in(tmp_path / "late.pids", 3)
    (tmp_path / "early.go").touch()
    assert scripted.report(early).exit_code == 0
    assert all(map(is_alive, late_pids))
    # The one that shed its session and its environment could still be the other attempt's.
    assert sum(map(is_alive, early_pids)) <= 1
    (tmp_path / "late.go").touch()
    scripted.report(late)
    assert not any(map(is_alive, early_pids + late_pids))


@linux_only
def test_a_daemon_that_exits_is_seen_to_be_gone(scripted):
    attempt = scripted.add("pid=$(sleep 0.1 > /dev/null & echo $!); while kill -0 $pid; do sleep 0.02; done")
    assert scripted.report(attempt).ending == "exited"


def test_setup_runs_first_and_its_failure_is_not_the_agents(scripted):
    def with_setup(script, **fields):
        return scripted.add('cat "$ROLLYARD_ARTIFACTS/made"', setup=["sh", "-c", script], **fields)

    good = with_setup(COPY_INPUT + 'echo $ROLLYARD_SAMPLE > "$ROLLYARD_ARTIFACTS/made"')
    bad, slow = with_setup("echo no disk; exit 4"), with_setup("sleep 600", timeout_seconds=1)
    good, bad, slow = map(scripted.report, (good, bad, slow))
    assert (good.exit_code, good.log, good.result) == (0, "2\n", None)
    assert (bad.ending, bad.message, bad.log) == ("lost", "config.setup failed: it exited with code 4", "no disk\n")
    assert (slow.ending, slow.message) == ("lost", "config.setup did not end within the timeout of 1 s")


def test_a_timeout_asks_and_then_kills(scripted, tmp_path):
    polite = scripted.add("trap 'echo tidied; exit 0' TERM; sleep 600 & wait", timeout_seconds=1)
    stubborn = scripted.add("trap '' TERM; sleep 600 & echo $! > pids; wait", timeout_seconds=1)
    assert (scripted.report(polite).ending, scripted.report(polite).log) == ("timeout", "tidied\n")
    assert (scripted.report(stubborn).ending, scripted.report(stubborn).exit_code) == ("timeout", 137)
    eventually(lambda: not is_alive(*pids_in(tmp_path / "pids")))
