"""Jobs and their consumers under faults. The seed fixes the tasks and the faults, but not their timing."""

import asyncio
import math
import re
import time
from collections import Counter, defaultdict

from rollyard import AsyncRolloutStore
from tests.chaos import checker, faults
from tests.chaos.rig import Rig
from tests.chaos.topologies import BUSY_NODE, Single
from tests.chaos.workloads import STUCK_SECONDS, Witness, Workload
from tests.support.servers import ADMIN_KEY

_FAULTS_AT_ONCE = 2
_NUMBER = re.compile("[0-9.]+")


async def run(folder, rollouts, plan, seed, say=print, topology=Single):
    """`rollouts` under Session isolation, and for each fault of the plan two under Process and one in a sandbox.

    Returns a tally and the violations.
    """
    fault_count = len(plan)
    async with Rig.running(folder, seed, topology=topology) as rig:
        started, portions = time.monotonic(), 2 * fault_count
        rows = checker.tasks(math.ceil(rollouts / 4), seed, seconds=0.5, calling=0.2, swallowing=0.75)
        job_id = await rig.start_job("Session", 160, samples=4, node=BUSY_NODE)
        sessions = Workload(rig.store, job_id, rows, portions)
        rows = checker.tasks(fault_count, seed, seconds=2, calling=0.5, swallowing=0.5)
        processes = Workload(rig.store, await rig.start_job("Process", 2, samples=2), rows, fault_count)
        rows = [row | {"sandbox": True} for row in checker.tasks(fault_count, seed, seconds=2)]
        job_id = await rig.start_job("Session", 2, samples=1, sandboxes={"warm": [{"image": "tools", "count": 1}]})
        rig.sandboxed = Workload(rig.store, job_id, rows, fault_count)
        workloads = [sessions, processes, rig.sandboxed]
        if any(fault in faults.NEED_A_WITNESS for fault, _ in plan):
            rig.witness = Witness(rig.store, await rig.start_job("Session", 8, samples=1, agents=1))
            workloads.append(rig.witness)
        async with asyncio.TaskGroup() as group:
            consumers = [group.create_task(each.consume(16 if each is sessions else 1)) for each in workloads]
            tally = await _break_things(rig, sessions, processes, plan, rollouts, say)
            await asyncio.gather(*(workload.finish() for workload in workloads))
            await asyncio.wait_for(asyncio.gather(*consumers), STUCK_SECONDS)
        tally["seconds under faults"] = round(time.monotonic() - started)
        tally["server replies dropped"] = rig.front.dropped
        tally["Redis replies dropped"] = rig.redis.proxy.dropped if isinstance(rig.redis, Single) else 0
        tally["errors from an engine"] = sum(engine.errors for engine in rig.engines)
        tally["archive files"] = len(rig.archive_files())

        say(f"checking, at {time.monotonic() - started:.0f} s")
        violations = rig.violations
        async with AsyncRolloutStore.connect(rig.servers[0].url, key=ADMIN_KEY) as direct:
            for workload in workloads:
                evidence = await workload.evidence(direct, rig.journal)
                if workload is rig.sandboxed:
                    evidence.killed_sandboxes = rig.killed_sandboxes
                    evidence.left_sandboxes = await rig.left_sandboxes()
                violations += checker.check(evidence)
                tally.update(_tally(evidence))
        violations += await rig.clear()
        tally["seconds in all"] = round(time.monotonic() - started)
        return tally, violations


async def _break_things(rig, sessions, processes, plan, rollouts, say):
    tally, portion, started = Counter(), rollouts / len(plan), time.monotonic()
    room, parts = asyncio.Semaphore(_FAULTS_AT_ONCE), defaultdict(asyncio.Lock)

    async def suffer(fault, dice, part):
        # With tasks on their way in, so that submission meets the faults too.
        await asyncio.gather(sessions.feed(), fault(rig, dice))
        part.release()
        room.release()

    async with asyncio.TaskGroup() as group:
        for number, (fault, dice) in enumerate(plan, 1):
            await room.acquire()
            await (part := parts[faults.PART_BROKEN_BY[fault]]).acquire()
            await sessions.reach(lambda counts: counts.queued <= portion)
            await asyncio.gather(sessions.feed(), processes.feed())
            if fault not in faults.FEED_THEIR_OWN:
                await rig.sandboxed.feed()
            counts = await sessions.reach(lambda counts: counts.running or not counts.queued)
            state = f"{counts.running} running and {counts.finished} finished"
            say(f"{number} of {len(plan)}, at {time.monotonic() - started:.0f} s: {fault.__name__}, with {state}")
            tally.update({"faults": 1, fault.__name__: 1, "faults that met running attempts": min(1, counts.running)})
            group.create_task(suffer(fault, dice, part))
            await asyncio.sleep(dice.uniform(0, 1))
    return tally


def _tally(evidence):
    attempts = [attempt for tries in evidence.attempts.values() for attempt in tries]
    errors = [attempt.error for attempt in attempts if attempt.error and attempt.error.kind != "agent"]
    return Counter(f"lost: {_NUMBER.sub('#', error.message.splitlines()[0])}" for error in errors) + Counter(
        {
            "rollouts": len(evidence.rollouts),
            "rollouts that were to crash": len([rollout for rollout in evidence.rollouts if rollout.input["crash"]]),
            "attempts": len(attempts),
            "attempts lost": len(errors),
            "steps acknowledged": len([note for note in evidence.notes if "step" in note or "call" in note]),
            "sandboxes used": len([note for note in evidence.notes if "sandbox" in note]),
            "errors swallowed": len([note for note in evidence.notes if "swallowed" in note]),
            "model calls acknowledged": len([note for note in evidence.notes if "call" in note]),
            "groups acknowledged": len(evidence.acknowledged),
        }
    )
