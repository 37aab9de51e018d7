"""A trainer is killed again and again, and resumes from its checkpoint. Each task must be trained on exactly once."""

import asyncio
import json
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

from tests.chaos import checker
from tests.chaos.checker import Violation
from tests.chaos.rig import Rig
from tests.chaos.trainer import BATCH, POINTS, STEPPING
from tests.support.servers import ADMIN_KEY
from tests.support.upstream import vllm_reply

_TRAINER = Path(__file__).with_name("trainer.py")
_STUCK_SECONDS = 300
_TASKS_AHEAD = 8 * BATCH


async def run(folder, kills, seed, say=print):
    """Returns a tally and the violations."""
    dice, tally, started = random.Random(seed), Counter(), time.monotonic()
    (folder / "steps").mkdir()
    (folder / "engine").write_text("initial")

    async def answer(_):
        return vllm_reply((folder / "engine").read_text())

    async with Rig.running(folder, seed) as rig:
        for engine in rig.engines:
            engine.answer = answer
        job_id = await rig.start_job("Session", 16, samples=2)

        async def add_tasks():
            """Enough that the trainer cannot run out of them before it dies."""
            count = _TASKS_AHEAD - tally["tasks"] + sum(map(len, _history(folder).values()))
            rows = checker.tasks(count, dice.random(), seconds=0.3, calling=1, crashing=0)
            await rig.store.add_tasks(job_id, [row | {"n": tally["tasks"] + row["n"]} for row in rows])
            tally["tasks"] += len(rows)

        async def live(doom):
            """Whether it was killed."""
            passes = dice.randrange(4) if doom in STEPPING else 0
            arguments = [rig.url, ADMIN_KEY, job_id, folder, dice.random(), doom, passes]
            process = await asyncio.create_subprocess_exec(sys.executable, _TRAINER, *map(str, arguments))
            try:
                code = await asyncio.wait_for(process.wait(), _STUCK_SECONDS)
            finally:
                if process.returncode is None:
                    process.kill()
            assert code in (0, -signal.SIGKILL), f"the trainer crashed with {code}"
            return code != 0

        dooms = []
        while tally["kills"] < kills:
            dooms = dooms or dice.sample(POINTS, len(POINTS))
            await add_tasks()
            if await live(dooms[-1]):
                tally.update(["kills", f"killed {dooms[-1]}"])
                say(f"{tally['kills']}: killed {dooms.pop()}, with {len(_history(folder))} steps saved")
        await live("never")

        status = (await rig.store.get_job(job_id)).consumers["trainer"]
        history = _history(folder)
        groups = [group for step in history.values() for group in step]
        every_step = [json.loads(path.read_text()) for path in (folder / "steps").iterdir() if not path.suffix]
        tally["steps in the surviving history"] = len(history)
        tally["groups trained on in abandoned histories"] = sum(map(len, every_step)) - len(groups)
        tally["groups run again"] = len([group for group in groups if group["rerun"]])
        tally.update({f"dropped as {reason}": count for reason, count in status.dropped.items()})
        tally["reruns skipped"], tally["archive files"] = status.skipped, len(rig.archive_files())
        violations = check(history, tally["tasks"])
        if (status.acknowledged, status.held, status.ready, status.given_up) != (tally["tasks"], 0, 0, {}):
            violations.append(Violation("counts", f"the consumer ended as {status}"))
        violations += await rig.clear()
    tally["seconds in all"] = round(time.monotonic() - started)
    return tally, violations


def _history(folder):
    """The groups of each step that the saved weights were made by, in order."""
    steps = json.loads((folder / "saved").read_text())["steps"] if (folder / "saved").exists() else []
    return {step: json.loads((folder / "steps" / step).read_text()) for step in steps}


def check(history, tasks):
    violations, trained, ancestors = [], Counter(), {"initial"}
    for step, groups in history.items():
        for group in groups:
            trained[group["task"]] += 1
            if not (group["trainable"] and group["sampled_by"] and ancestors.issuperset(group["sampled_by"])):
                violations.append(Violation("weights", f"{group} is not from the weights of this history"))
        ancestors.add(step)
    wrong = [task for task in range(tasks) if trained[task] != 1]
    return violations + [Violation("once", f"task {task} was trained on {trained[task]} times") for task in wrong]
