"""Following a job, finding out why it failed, and running those tasks again."""

import shlex
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest

from rollyard import RolloutStore
from rollyard.cli.progress import Pace
from rollyard.cli.transcript import say_rollout
from rollyard.local.network import answers
from rollyard.schemas.records import EnvStep, ModelCall
from rollyard.store.summaries.totals import pass_at_k
from tests.support.conversations import rollout_of
from tests.support.jobs import Driver, http
from tests.support.servers import ADMIN_KEY, free_port
from tests.support.upstream import HELLO, ScriptedModel

SCRIPT = """
case "$ROLLYARD_INPUT" in *bad*) test -e mended || { echo "out of cheese"; exit 3; };; esac
echo "{\\"reward\\": $ROLLYARD_SAMPLE}" > "$ROLLYARD_RESULT_FILE"
"""


@pytest.mark.heavy
@pytest.mark.long
def test_a_failure_is_found_and_its_task_is_retried(shell):
    shell.write_job(SCRIPT, [{"is": "good"}, {"is": "bad"}], samplesPerTask=2)
    assert "pass@1 0.500, pass@2 1.000" in shell.run("run", "job.yaml", code=1)[0]
    out, _ = shell.run("watch", "j", code=1)
    assert "2 x agent: the agent exited with code 3" in out
    out, err = shell.run("logs", "j", "--limit", "1")
    assert out.endswith(".2, agent attempt 1: the agent exited with code 3\nout of cheese\n")
    assert "1 of the 2 failed" in err

    (shell.folder / "mended").touch()
    out, _ = shell.run("retry", "j", "job.yaml")
    shell.run(*shlex.split(out.splitlines()[-1])[1:], "--out", "again.jsonl")
    assert [(r["task_id"], r["reward"]) for r in shell.records("again.jsonl")] == [("1", 0), ("1", 1)]
    assert "nothing to retry" in shell.run("retry", "j", code=2)[1]


async def test_a_retried_task_keeps_its_namespace_and_its_own_settings(shell, admin):
    async with ScriptedModel().serving() as model:
        await model.register(admin)
        old = await Driver.start(admin, [{"is": "plain"}], close=False, model={"name": model.name})
        await old.runner.set_namespace("team-a")
        await admin.add_tasks(old.id, [{"is": "own"}], samples=3, sampling={"top_p": 0.5}, priority=7, split="test")
        await old.runner.fail_job("no such image")

        shell.write_job(samplesPerTask=2, model={"name": model.name})
        shell.env |= {"ROLLYARD_URL": old.runner.url, "ROLLYARD_ADMIN_KEY": ADMIN_KEY}
        new = Driver(admin, await admin.get_job(shell.json("retry", old.name, "job.yaml")["job_id"]))
        rollouts = [(each.input["is"], each.split, each.namespace) for each in await new.rollouts()]
        assert rollouts == [("plain", "train", "team-a")] * 2 + [("own", "test", "team-a")] * 3

        first = await new.next()
        assert first.rollout_id == f"{new.id}.2"
        await http("POST", f"{new.runner.url}/v1/chat/completions", first.model_key, {"messages": HELLO})
        assert (await admin.get_rollout(first.rollout_id)).steps[0].sampling["top_p"] == 0.5
        await admin.delete_job(new.id)


def test_a_shell_completes_commands(shell):
    shell.env |= {"_ROLLYARD_COMPLETE": "complete_bash", "COMP_WORDS": "rollyard r", "COMP_CWORD": "1"}
    assert shell.run()[0].split() == ["run", "retry", "rescore"]


def test_a_transcript_shows_each_message_once(capsys):
    asks = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": '{"a":1}'}}]}
    image = {"type": "image_url", "image_url": {"url": "data:" + "x" * 99}}
    prompt = [{"role": "user", "content": [{"type": "text", "text": "sum\n[assistant]"}, image]}]
    turns = [(prompt, asks), ([*prompt, asks, {"role": "tool", "content": "2"}], {"content": "two", "reasoning": "hm"})]
    known = {"trainable": True, "prompt_token_ids": [1, 2], "completion_token_ids": [3], "policy_version": 7}
    known["logprobs"] = [-1]
    steps = [ModelCall(request={"messages": m}, response={"choices": [{"message": r}]}, **known) for m, r in turns]
    steps[1].prompt_token_ids = [1, 2, 3, 4]
    steps += [EnvStep(action=1), ModelCall(request={}, response={}, status=500, trainable=False)]
    say_rollout(rollout_of([], steps=steps), [])
    assert capsys.readouterr().out.split("\n\n")[1:] == [
        "[user]\n  sum\n  [assistant]\n  (image_url)",
        '[assistant] 2 + 1 tokens, policy version 7\n  (calls) add {"a":1}',
        "[tool]\n  2",
        "[assistant] 4 + 1 tokens, policy version 7\n  (reasoning) hm\n  two",
        'Step 3     env_step    {"action": 1}\nNot shown  model_call  the call failed with status 500\n',
    ]


def test_a_judges_reasons_are_shown(capsys):
    say_rollout(rollout_of([], verifier_output="It was rude."), [])
    assert 'Verifier output  "It was rude."' in capsys.readouterr().out


def test_the_rate_is_that_of_the_last_minute():
    pace = Pace()
    looks = [pace.text(now, finished, 1000) for now, finished in [(0, 100), (10, 600), (65, 655), (130, 655)]]
    assert looks == ["", ", 50.0/s, 8.0 s left", ", 1.0/s, 5.8 min left", ""]


def test_pass_at_k_is_the_share_of_subsets_that_pass():
    groups = [[1, 0, 0, 0, 1], [0, 0, 0, 0, 0], [1, 0, 0], []]
    found = pass_at_k(Counter((len(group), sum(group)) for group in groups))
    assert list(found) == [1, 2, 4, 5]
    for k, chance in found.items():
        shares = [[any(subset) for subset in combinations(group, k)] for group in groups if len(group) >= k]
        assert chance == pytest.approx(sum(sum(share) / len(share) for share in shares) / len(shares))


async def test_a_summary_grows_with_its_job_and_keeps_splits_apart(admin):
    job = await Driver.start(admin, [{}], close=False, samplesPerTask=2, parallelism=9)
    for split in ("graded", "validation", "never run"):
        await admin.add_tasks(job.id, [{}], split=split)
    leases = await job.lease(6)
    await job.finish(leases[0], {"reward": 1})
    assert (await admin.get_summary(job.id)).pass_at_k == {}
    for lease, reward in zip(leases[1:], [0, 0.5, 1, 0, None], strict=True):
        await job.finish(lease, {"reward": reward})
    await job.runner.fail_job("no such image")
    summary = await admin.get_summary(job.id)
    assert summary.pass_at_k == {"train": {1: 0.5, 2: 1}, "validation": {1: 0}}
    assert [(each.kind, each.cause, each.count) for each in summary.failures] == [
        ("infrastructure", "no such image", 2)
    ]


@pytest.mark.heavy
async def test_ui_serves_a_data_directory_with_a_key_that_only_reads(shell):
    shell.write_job()
    job_id = shell.json("run", "job.yaml")["job_id"]
    assert "there is no job 'nope'" in shell.run("ui", "nope", code=2)[1]
    port = free_port()
    serving = shell.start("ui", "j", "--port", str(port))
    page, _, key = serving.stdout.readline().split()[-1].partition("?key=")
    assert page == f"http://127.0.0.1:{port}/ui/#/jobs/{job_id}"
    assert "cannot listen" in shell.run("ui", "--port", str(port), code=2)[1]
    job = f"http://127.0.0.1:{port}/v1/jobs/j"
    assert [(await http(*how))[0] for how in [("GET", job), ("GET", job, key), ("DELETE", job, key)]] == [401, 200, 403]
    serving.terminate()
    assert "Traceback" not in serving.communicate()[1]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
@pytest.mark.heavy
def test_ui_stops_quietly_while_a_browser_is_busy(shell, tmp_path, stop):
    with RolloutStore.open(tmp_path / ".rollyard"):
        port = free_port()
        serving = shell.start("ui", "--port", str(port))
        assert serving.stderr.readline() == "Ctrl-C closes it.\n"

        def browse(count):
            if count == 40:
                serving.send_signal(stop)
            return answers(f"http://127.0.0.1:{port}", "/healthz")

        with ThreadPoolExecutor(8) as browser:
            assert all(list(browser.map(browse, range(200)))[:8])
        assert (serving.communicate(timeout=60)[1], serving.returncode) == ("", 0)
