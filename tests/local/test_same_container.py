"""`verifier.sameContainer` on this machine, against the real server and real sandboxes."""

import asyncio
import os
import signal
import subprocess

import pytest

from rollyard import AsyncRolloutStore
from rollyard.local.embedded import embedded_server
from rollyard.local.runner import local_runner
from rollyard.store.rollouts.stored import StoredRollout
from tests.support.jobs import http
from tests.support.processes import is_alive, pids_in

REWARD = """echo '{"reward": %s}' > "$ROLLYARD_RESULT_FILE\""""


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONLY_THE_SERVERS", "secret")
        with embedded_server(folder):
            patch.undo()
            yield folder


@pytest.fixture
async def store(data_dir):
    async with AsyncRolloutStore.open(data_dir) as store:
        yield store


async def submit(store, agent, verifier, rows=({},), *, config=(), verifying=(), tasks=(), **spec):
    spec["config"] = {"command": ["sh", "-c", agent], "maxAttempts": 1, **dict(config)}
    spec["verifier"] = {"command": ["sh", "-c", verifier], "sameContainer": True, "maxAttempts": 1, **dict(verifying)}
    job = await store.create_job("test", {"tasks": {"keepOpen": True, **dict(tasks)}, "parallelism": 16, **spec})
    await store.add_tasks(job.job_id, rows)
    return await store.close_job(job.job_id)


async def finish(store, job, workdir):
    """The job's rollouts, by task."""
    async with local_runner(store, job, workdir) as runner:
        await store.wait_for_job(job.job_id, timeout=60)
        runner.check()
    return {rollout.task_id: rollout async for rollout in store.iter_rollouts(job.job_id)}


async def stages(store, rollout):
    return [(attempt.stage, attempt.attempt, bool(attempt.error)) for attempt in await store.list_attempts(rollout.id)]


async def test_the_verifier_sees_the_agents_work_and_the_agent_has_its_contract(store, tmp_path, monkeypatch):
    monkeypatch.setenv("INHERITED", "it's $(so)")
    (tmp_path / "project").mkdir()
    (tmp_path / "project/given").write_text("given ")
    agent = """
        cat given set-up "$ROLLYARD_INPUT_FILE" > work; echo kept > "$ROLLYARD_ARTIFACTS/patch"; touch ~/mine
        echo one; echo two >&2; echo "$INHERITED $OWN $ONLY_THE_SERVERS$ROLLYARD_WORKER_KEY."
        echo '{"reward": 9, "output": "mine"}' > "$ROLLYARD_RESULT_FILE"
    """
    verifier = f"""cat work "$ROLLYARD_INPUT_FILE" "$ROLLYARD_ARTIFACTS/patch"; ls ~; echo "$OWN."; {REWARD % 0.5}"""
    setup = ["sh", "-c", "printf 'set up ' > set-up"]
    config = {"workspace": "project", "setup": setup, "artifacts": ["patch", "absent"], "env": {"OWN": "own"}}
    job = await submit(store, agent, verifier, [{"q": 1, "a": 2}], config=config, tasks={"hiddenFields": ["a"]})

    [rollout] = (await finish(store, job, tmp_path)).values()
    assert (rollout.reward, rollout.output, rollout.artifacts) == (0.5, "mine", {"patch": 5})
    agents, verifiers = await store.list_attempts(rollout.id)
    assert agents.log == "one\ntwo\nit's $(so) own .\n"
    given = '{"task":{"q":1,"a":2},"output":"mine","stop_reason":"completed"}'
    assert verifiers.log == f'given set up {{"q":1}}{given}kept\nmine\n.\n'
    assert [file.name for file in (tmp_path / "project").iterdir()] == ["given"]


@pytest.mark.heavy
async def test_each_way_for_an_agent_to_end(store, tmp_path):
    (tmp_path / "agent.sh").write_text("#!/bin/sh\nexit 3")
    (tmp_path / "agent.sh").chmod(0o700)
    commands = {
        "relative": ["./agent.sh"],
        "polite": ["sh", "-c", "trap 'echo asked; exit' TERM; sleep 600 & wait"],
        "deaf": ["sh", "-c", "trap '' TERM; sleep 600"],
        "missing": ["no-such-program"],
        "pipe": ["sh", "-c", 'mkfifo "$ROLLYARD_RESULT_FILE"'],
        "large": ["sh", "-c", 'head -c 1048577 /dev/zero > "$ROLLYARD_RESULT_FILE"'],
        "link": ["sh", "-c", 'ln -s "$PWD/agent.sh" "$ROLLYARD_ARTIFACTS/patch"'],
    }
    job = await submit(
        store,
        "unused",
        REWARD % 0,
        [{"id": name, "command": command} for name, command in commands.items()],
        config={"timeoutSeconds": 2, "onFailure": "Verify", "artifacts": ["patch"]},
        tasks={"idField": "id", "commandField": "command"},
    )
    rollouts = await finish(store, job, tmp_path)
    agents = {name: (await store.list_attempts(rollout.id))[0] for name, rollout in rollouts.items()}

    assert [name for name, rollout in rollouts.items() if rollout.reward != 0] == ["missing"]
    assert "no-such-program" in rollouts["missing"].error.message
    assert (rollouts["relative"].stop_reason, agents["relative"].exit_code) == ("crashed", 3)
    assert rollouts["polite"].stop_reason == "timeout"
    assert "asked" in agents["polite"].log
    assert (rollouts["deaf"].stop_reason, agents["deaf"].exit_code) == ("timeout", 137)
    assert "the result file cannot be read" in agents["pipe"].error.message
    assert "the result file is over 1 MiB" in agents["large"].error.message
    assert "symbolic link" in agents["link"].error.message
    assert not rollouts["link"].artifacts


@pytest.mark.heavy
async def test_nothing_that_an_earlier_program_left_running_or_wrote_counts(store, tmp_path):
    leave = "nohup sleep 600 >/dev/null 2>&1 & echo $! >> pids"
    verifier = f"""
        for pid in $(cat pids); do kill -0 $pid 2>/dev/null && exit 7; done
        if [ "$ROLLYARD_ATTEMPT" = 1 ]; then {leave}; {REWARD % 1}; exit 1; fi
    """
    job = await submit(store, f"{leave}; {REWARD % 1}", verifier, verifying={"maxAttempts": 2})
    [rollout] = (await finish(store, job, tmp_path)).values()
    assert (rollout.state, rollout.reward) == ("succeeded", None)
    assert [attempt.exit_code for attempt in await store.list_attempts(rollout.id)] == [0, 1, 0]


@pytest.mark.heavy
async def test_a_container_keeps_its_place_while_its_verifier_waits_to_be_retried(store, tmp_path):
    """On a full cluster, an agent that took the place would wait for ever for that container's room."""
    verifier = "echo verifier >> order; test -e failed-once || { touch failed-once; exit 1; }"
    job = await submit(store, "echo agent >> order", verifier, [{}, {}], verifying={"maxAttempts": 2}, parallelism=1)
    await finish(store, job, tmp_path)
    assert (tmp_path / "order").read_text().split() == ["agent", "verifier", "verifier", "agent", "verifier"]


@pytest.mark.heavy
async def test_a_lost_container_sends_its_rollout_back_to_the_agent(store, tmp_path):
    url, key = store._transport.url, store._transport.key
    # A command's parent is its sandbox's daemon.
    die = "kill -9 $PPID; exit"
    agent = f"""
        [ "$ROLLYARD_INPUT$ROLLYARD_ATTEMPT" = '{{"id":"agent"}}1' ] && {{ {die}; }}
        echo "{{\\"output\\": $ROLLYARD_ATTEMPT}}" > "$ROLLYARD_RESULT_FILE"
    """
    verifier = f"""
        case "$ROLLYARD_INPUT" in *always*|*'"verifier"}},"output":1'*) {REWARD % 0}; {die};; esac
        {REWARD % 1}
    """
    rows = [{"id": name} for name in ("agent", "verifier", "always")]
    job = await submit(store, agent, verifier, rows, config={"maxLostAttempts": 2}, tasks={"idField": "id"})
    rollouts = await finish(store, job, tmp_path)

    assert await stages(store, rollouts["agent"]) == [("agent", 1, True), ("agent", 2, False), ("verifier", 1, False)]
    again = [("agent", 1, False), ("verifier", 1, True), ("agent", 2, False)]
    assert await stages(store, rollouts["verifier"]) == [*again, ("verifier", 2, False)]
    assert (rollouts["verifier"].reward, rollouts["verifier"].output, rollouts["verifier"].attempt) == (1, 2, 2)
    assert await stages(store, rollouts["always"]) == [*again, ("verifier", 2, True)]
    assert (rollouts["always"].reward, rollouts["always"].error.kind) == (None, "infrastructure")
    _, shown = await http("GET", f"{url}/v1/rollouts/{rollouts['verifier'].id}/transcript", key)
    assert (shown["attempt"], len(shown["attempts"])) == (3, 4)
    summary = await store.get_summary(job.job_id)
    assert (summary.rollouts, [failure.count for failure in summary.failures]) == (3, [1])


def test_a_lost_episodes_verifier_leaves_no_artifact_in_the_record():
    tries = [{"stage": "agent"}, {"stage": "verifier", "artifacts": {"report": 1}}]
    assert list(StoredRollout(0, {"tries": tries}).artifacts("agent", "verifier")) == ["report"]
    assert not StoredRollout(0, {"tries": [*tries, {"stage": "agent"}]}).artifacts("agent", "verifier")


@pytest.mark.heavy
async def test_another_runner_scores_the_work_that_a_killed_one_left(store, tmp_path):
    (tmp_path / "project").mkdir()
    verifier = f"""
        cd "$ROLLYARD_JOB_DIR"
        if [ "$ROLLYARD_ATTEMPT" = 1 ]; then echo $$ > pids; exec sleep 600; fi
        kill -0 "$(cat pids)" || test ! -e "$OLDPWD/work" || {REWARD % 1}
    """
    job = await submit(store, "touch work", verifier, config={"workspace": "project"})
    async with local_runner(store, job, tmp_path) as runner:
        [first] = await asyncio.to_thread(pids_in, tmp_path / "pids")
        child = subprocess.check_output(["pgrep", "-P", str(runner._worker.process.pid)])
        os.kill(int(child), signal.SIGKILL)
    assert is_alive(first)
    [rollout] = (await finish(store, job, tmp_path)).values()
    assert (rollout.reward, rollout.attempt) == (1, 1)
