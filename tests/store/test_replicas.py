import asyncio

from rollyard import AsyncRolloutStore
from tests.support.jobs import Driver, http
from tests.support.servers import ADMIN_KEY, ServerProcess


async def test_two_replicas_behave_as_one(admin, shared_redis, tmp_path):
    with ServerProcess(shared_redis.url, tmp_path / "log") as server:
        async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY) as other:
            here = await Driver.start(admin, [], close=False, samplesPerTask=2)
            there = Driver(other, await other.get_job(here.name))
            leasing = asyncio.create_task(there.next())
            ending = asyncio.create_task(other.wait_for_job(here.id, timeout=30))
            taking = asyncio.create_task(other.take_groups(here.id, "trainer", 1))
            await admin.add_tasks(here.id, [{"q": 1}])
            await other.close_job(here.id)
            leases = [await leasing, await here.next()]
            assert [lease.sample for lease in leases] in ([0, 1], [1, 0])
            assert await here.lease() == await there.lease() == []

            for lease, (one, two) in zip(leases, [(here, there), (there, here)], strict=True):
                for replica, name in ((one, "first"), (two, "second")):
                    assert (await replica.post(lease, "steps", {"steps": [{"kind": "event", "name": name}]}))[0] == 200
                assert list(await two.runner.heartbeat([lease.id])) == [lease.id]
                await one.finish(lease, {"reward": 1})
                await two.finish(lease, {"reward": 0})
                assert (await two.post(lease, "steps", {"steps": [{"kind": "event", "name": "late"}]}))[0] >= 400
            assert (await ending).mean_reward == 1
            rollouts = await here.rollouts()
            batch = await taking
            assert rollouts == await there.rollouts() == batch.groups[0].rollouts
            assert [[step.name for step in rollout.steps] for rollout in rollouts] == [["first", "second"]] * 2
            await other.acknowledge(batch)
            assert (await admin.take_groups(here.id, "trainer", 1)).groups == []

            # The other replica has only just read the job, so it must not answer from what it remembers.
            job = f"{server.url}/v1/jobs/{here.id}"
            asks = [("GET", url, None) for url in (job, f"{job}/rollouts", f"{job}/results", f"{job}/leases")]
            asks += [
                ("GET", f"{server.url}/v1/{leaf}", None) for leaf in (f"jobs/{here.name}", f"rollouts/{rollouts[0].id}")
            ]
            asks += [("POST", f"{job}/close", None), ("PATCH", job, {"parallelism": 2})]
            json = {"content-type": "application/json"}
            assert {(await http(method, url, ADMIN_KEY, body, json))[0] for method, url, body in asks} == {200}
            await admin.delete_job(here.id)
            assert {(await http(method, url, ADMIN_KEY, body, json))[0] for method, url, body in asks} == {404}
            assert here.id not in [each.job_id for each in await other.list_jobs()]
            assert shared_redis.client.keys(f"*{here.id}*") == []
    assert "Traceback" not in server.log.read_text()
