"""Holds a finished job of `agent.py` to the guarantees, from the public API and the agents' own notes.

    groups = await store.add_tasks(job_id, tasks(100, seed=1))
    ...
    assert check(await gather(store, job_id, journal, groups=groups)) == []

The job needs `agent.py` as its verifier too, `maxAttempts: 1` for both stages, at most 64 samples of a task, and a
`maxLostAttempts` that the faults cannot reach.
"""

import asyncio
import json
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

ENGINE_ERROR = "this engine is broken"
_READERS = 8


def tasks(count, seed, *, seconds=0.0, calling=0.0, crashing=0.02, swallowing=0.0):
    """Rows for `agent.py`. It records `steps` events, sleeps after the first, and calls the model `calls` times.

    Each sleeps for up to `seconds`. `calling` and `crashing` are the shares that call the job's model, and that crash.
    Of those that call, `swallowing` hide every error: half of them wait a second and stop, and half retry and go on.
    A row that is given `sandbox: True` sleeps in a sandbox, and hides every error of that.
    """
    dice = random.Random(seed)
    rows = []
    for n in range(count):
        calls = 2 if dice.random() < calling else 0
        steps = max(calls, dice.choices((1, 2, 3), (18, 1, 1))[0])
        row = {"n": n, "steps": steps, "calls": calls, "crash": dice.random() < crashing}
        row["seconds"] = dice.uniform(0, seconds)
        row["swallows"] = dice.choice(["and stops", "and goes on"]) if calls and dice.random() < swallowing else None
        rows.append(row)
    return rows


class Violation(NamedTuple):
    rule: str
    detail: str


@dataclass
class Evidence:
    job: object
    rollouts: list
    attempts: dict
    """By rollout id."""
    notes: list
    """What the agents say was acknowledged to them."""
    groups: list | None
    """What `add_tasks` returned."""
    consumer: str | None
    acknowledged: list
    """The id of each group whose acknowledgement returned to `consumer`."""
    killed_sandboxes: set = field(default_factory=set)
    """Those that were killed under a command."""
    left_sandboxes: set = field(default_factory=set)
    """Those that still ran long after their owners had ended."""


async def gather(store, job, journal=None, *, groups=None, consumer=None, acknowledged=()):
    """`store` is an `AsyncRolloutStore`, and `journal` the agents' file. Notes in logs and outputs count too."""
    status = await store.get_job(job)
    rollouts = [rollout async for rollout in store.iter_rollouts(status.job_id)]
    attempts, unread = {}, iter(rollouts)

    async def read():
        for rollout in unread:
            attempts[rollout.id] = await store.list_attempts(rollout.id)

    await asyncio.gather(*(read() for _ in range(_READERS)))
    texts = [journal.read_text() if journal else "", *(each.log for tries in attempts.values() for each in tries)]
    texts += [rollout.output.get("notes", "") for rollout in rollouts if rollout.output]
    lines = {line for text in texts for line in text.splitlines() if line.startswith('{"chaos"') and line[-1] == "}"}
    notes = [json.loads(line) for line in lines if f'"rollout": "{status.job_id}.' in line]
    return Evidence(status, rollouts, attempts, notes, groups, consumer, list(acknowledged))


def check(evidence):
    """Every `Violation`."""
    rules = (_counts, _outcomes, _fairness, _engines, _budgets, _steps, _parallelism, _consumption, _sandboxes)
    return [Violation(rule.__name__[1:], detail) for rule in rules for detail in rule(evidence)]


def _counts(evidence):
    job, rollouts = evidence.job, evidence.rollouts
    states, ids = Counter(rollout.state for rollout in rollouts), Counter(rollout.id for rollout in rollouts)
    if not job.finished or states["queued"] or states["running"]:
        yield f"the job has not finished: {job.phase}, {dict(states)}"
    if +Counter(job.counts.model_dump()) != states + Counter(total=len(rollouts)):
        yield f"the job counts {job.counts}, and lists {dict(states)}"
    if Counter(rollout.sequence for rollout in rollouts) != Counter(range(1, len(rollouts) + 1)):
        yield "the rollouts did not each finish once: their sequence numbers have gaps or repeats"
    accepted = Counter(each for group in evidence.groups for each in group.rollout_ids) if evidence.groups else ids
    if ids != accepted:
        yield f"accepted and missing: {list(accepted - ids)[:5]}; listed and never accepted: {list(ids - accepted)[:5]}"
    for (n, sample), times in Counter((rollout.input["n"], rollout.sample) for rollout in rollouts).items():
        if times > 1:
            yield f"sample {sample} of task {n} is there {times} times"
    rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    if job.rewarded != len(rewards) or (rewards and abs(job.mean_reward - sum(rewards) / len(rewards)) > 1e-6):
        yield f"the job has {job.rewarded} rewards of mean {job.mean_reward}, which its rollouts do not add up to"
    calls = sum(step.kind == "model_call" for tries in evidence.attempts.values() for t in tries for step in t.steps)
    if job.usage.model_calls != calls:
        yield f"the job counts {job.usage.model_calls} model calls, and holds {calls}"


def _outcomes(evidence):
    for rollout in evidence.rollouts:
        task, error = rollout.input, rollout.error
        right = ("failed", "agent", None) if task["crash"] else ("succeeded", None, task["n"] + rollout.sample / 64)
        if (found := (rollout.state, error and error.kind, rollout.reward)) != right:
            yield f"{rollout.id} ended as {found}, not {right}: {error and error.message}"
        elif rollout.state == "succeeded":
            runs = {_author(step)["run"] for step in rollout.steps}
            if not runs == {rollout.output["run"]} == {rollout.metrics["scored_run"]}:
                yield f"the steps, output and reward of {rollout.id} are not of one attempt"


def _fairness(evidence):
    """No score without a fair run."""
    for note in evidence.notes:
        who = note["chaos"]
        for attempt in evidence.attempts[who["rollout"]] if "swallowed" in note else []:
            is_its = (attempt.stage, attempt.attempt) == (who["stage"], who["attempt"])
            if is_its and attempt.result:
                yield f"{who} swallowed {note['swallowed']}, and was judged as if it had had a fair run"


def _engines(evidence):
    """Only one endpoint of two is ever broken, so its errors need never reach an agent."""
    for rollout_id, attempts in evidence.attempts.items():
        for attempt in attempts:
            failed = [step for step in attempt.steps if step.kind == "model_call" and step.status != 200]
            if any(ENGINE_ERROR in json.dumps(step.response) for step in failed):
                yield f"attempt {attempt.attempt} of {rollout_id} got an engine's error, though another was well"


def _sandboxes(evidence):
    holders = defaultdict(set)
    for note in evidence.notes:
        who = note["chaos"]
        if "sandbox" in note:
            holders[note["sandbox"]].add((who["rollout"], who["attempt"]))
        if "runs" in note and note["runs"] != [str(who["run"])]:
            yield f"the command of {who} did not run exactly once in a fresh sandbox: {note['runs']}"
    for sandbox, attempts in holders.items():
        if len(attempts) > 1:
            yield f"sandbox {sandbox} was used twice: by {sorted(attempts)}"
    victims = {attempt for sandbox in evidence.killed_sandboxes for attempt in holders[sandbox]}
    for rollout_id, attempts in evidence.attempts.items():
        for attempt in attempts:
            was_killed = attempt.stage == "agent" and (rollout_id, attempt.attempt) in victims
            if was_killed and not (attempt.error and attempt.error.kind == "infrastructure"):
                yield f"attempt {attempt.attempt} of {rollout_id} had its sandbox killed, and was not lost"
            if not was_killed and attempt.error and "its sandbox" in attempt.error.message.splitlines()[0]:
                yield f"a sandbox of {rollout_id} that nobody killed was taken for lost: {attempt.error.message}"
    for sandbox in evidence.left_sandboxes:
        yield f"sandbox {sandbox} outlived its owner"


def _budgets(evidence):
    """Only a task's own crash is charged to it, and only once."""
    for rollout in evidence.rollouts:
        errors = [attempt.error for attempt in evidence.attempts[rollout.id] if attempt.error]
        charged = [error.message for error in errors if error.kind not in ("infrastructure", "model")]
        if len(charged) != (1 if rollout.input["crash"] else 0) or not all(
            "crashes its agent" in text for text in charged
        ):
            yield f"{rollout.id} was charged with {charged}"


def _steps(evidence):
    noted = defaultdict(list)
    for note in evidence.notes:
        noted[note["chaos"]["rollout"], note["chaos"]["stage"], note["chaos"]["attempt"]].append(note)
    for rollout in evidence.rollouts:
        attempts = evidence.attempts[rollout.id]
        if [[], *(attempt.steps for attempt in attempts if attempt.stage == "agent")][-1] != rollout.steps:
            yield f"{rollout.id} shows other steps than its last agent attempt's"
        for attempt in attempts:
            name = (rollout.id, attempt.stage, attempt.attempt)
            yield from (f"{name}: {problem}" for problem in _attempt_steps(name, attempt, noted.pop(name, [])))
        indexes = [step.data["index"] for step in rollout.steps if step.kind == "event"]
        if rollout.state == "succeeded" and len(indexes) != rollout.input["steps"]:
            yield f"{rollout.id} succeeded with steps {indexes} of {rollout.input['steps']}"
    for name in noted:
        yield f"{name}: steps were acknowledged to an attempt that is not on record"


def _attempt_steps(name, attempt, notes):
    authors = {tuple(_author(step).values()) for step in attempt.steps}
    authors |= {tuple(note["chaos"].values()) for note in notes}
    if len(authors) > 1 or any(author[:3] != name for author in authors):
        yield f"it was written to by {sorted(authors)}"
    indexes = [step.data["index"] for step in attempt.steps if step.kind == "event"]
    if indexes != list(range(len(indexes))):
        yield f"its steps are doubled, missing or out of order: {indexes}"
    if missing := {note["step"] for note in notes if "step" in note} - set(indexes):
        yield f"acknowledged steps {sorted(missing)} are gone"
    calls = [step for step in attempt.steps if step.kind == "model_call"]
    stored, seen = Counter(call.response.get("id") for call in calls), {n["call"] for n in notes if "call" in n}
    for reply in seen:
        if stored[reply] != 1:
            yield f"the reply {reply} that the agent saw is stored {stored[reply]} times"
    if attempt.result and not attempt.error and attempt.stage == "agent":
        if not notes:
            yield "it passed, and its agent noted nothing to check it against"
        for call in calls:
            if call.trainable and call.response["id"] not in seen:
                yield f"the reply {call.response['id']} is trainable, and the agent never saw it"


def _author(step):
    return (step.data if step.kind == "event" else json.loads(step.request["messages"][0]["content"]))["by"]


def _parallelism(evidence):
    by_server = []
    for rollout_id, attempts in evidence.attempts.items():
        spans = [(attempt.started_at, attempt.ended_at) for attempt in attempts if attempt.ended_at]
        if len(spans) < len(attempts) or _most_at_once(spans) > 1:
            yield f"{rollout_id} has an attempt that never ended, or had two at once"
        by_server += spans
    # An attempt was live at least from its start until it sent the last write that was acknowledged.
    by_agents = {}
    for note in sorted(evidence.notes, key=lambda note: note["sent"]):
        by_agents[note["chaos"]["run"]] = note["started"], note["sent"]
    for witness, spans in (("server", by_server), ("agents", by_agents.values())):
        if (most := _most_at_once(spans)) > evidence.job.spec.parallelism:
            yield f"by the {witness}, {most} attempts ran at once, of {evidence.job.spec.parallelism} allowed"


def _most_at_once(spans):
    most = live = 0
    for _, change in sorted(edge for start, end in spans for edge in ((start, 1), (end, -1))):
        live += change
        most = max(most, live)
    return most


def _consumption(evidence):
    """For a consumer that takes with `on_failure="keep"`."""
    if not evidence.consumer:
        return
    groups, taken = Counter({rollout.group_id for rollout in evidence.rollouts}), Counter(evidence.acknowledged)
    if taken != groups:
        yield f"never acknowledged: {list(groups - taken)[:5]}; given again after that: {list(taken - groups)[:5]}"
    ledger = evidence.job.consumers.get(evidence.consumer)
    if not ledger or (ledger.acknowledged, ledger.ready, ledger.held) != (len(groups), 0, 0):
        yield f"of {len(groups)} groups, the server says of the consumer: {ledger}"
