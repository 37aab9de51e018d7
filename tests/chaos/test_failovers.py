"""Faults of Redis's nodes and of an engine; and the same where they must do harm, to show that the checker sees it."""

import pytest

from tests.chaos import faults
from tests.chaos.run import run
from tests.chaos.topologies import BUSY_NODE, Cluster, Sentinel, Single
from tests.chaos.workloads import Witness
from tests.support.upstream import ScriptedModel, until

pytestmark = [pytest.mark.heavy, pytest.mark.long, pytest.mark.timeout(600)]


async def suffer(folder, topology, *kinds, rollouts=128):
    tally, violations = await run(folder, rollouts, faults.plan(kinds, len(kinds), seed=1), seed=1, topology=topology)
    assert all(tally[fault.__name__] for fault in kinds)
    return tally, violations


@pytest.mark.parametrize(
    ("topology", "kinds"),
    [
        (Single, [faults.fail_over_behind_one_address, faults.break_an_engine]),
        (Sentinel, faults.ONLY_ON["sentinel"]),
        (Cluster, faults.ONLY_ON["cluster"]),
    ],
    ids=["single", "sentinel", "cluster"],
)
async def test_nothing_is_lost_and_work_goes_on(tmp_path, topology, kinds):
    tally, violations = await suffer(tmp_path, topology, *kinds)
    assert violations == []
    assert bool(tally["errors from an engine"]) == (faults.break_an_engine in kinds)


class NotWaitingForReplicas(Sentinel):
    async def start(self):
        await super().start()
        self.settings["redis_min_replicas"] = 0


async def test_writes_that_no_replica_had_are_missed(tmp_path):
    _, violations = await suffer(tmp_path, NotWaitingForReplicas, faults.lose_the_primary_and_its_disk, rollouts=512)
    assert {violation.rule for violation in violations} & {"steps", "counts"}


class EveryJobOnOneNode(Cluster):
    def job_id_on(self, node):
        return super().job_id_on(BUSY_NODE)


async def test_a_job_that_waits_for_a_dead_node_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(Witness, "patience_seconds", 2)
    _, violations = await suffer(tmp_path, EveryJobOnOneNode, faults.kill_a_cluster_node, rollouts=8)
    assert [violation.rule for violation in violations] == ["progress"]


async def test_an_engines_errors_that_reach_agents_are_seen(tmp_path, monkeypatch):
    async def register_only_itself(model, store, **_):
        await register(model, store)

    async def break_the_only_engine(rig, _):
        rig.model.is_broken = True
        await until(lambda: rig.model.errors)
        rig.model.is_broken = False

    register = ScriptedModel.register
    monkeypatch.setattr(ScriptedModel, "register", register_only_itself)
    monkeypatch.setitem(faults.PART_BROKEN_BY, break_the_only_engine, "engines")
    _, violations = await suffer(tmp_path, Single, break_the_only_engine)
    assert {violation.rule for violation in violations} == {"engines"}
