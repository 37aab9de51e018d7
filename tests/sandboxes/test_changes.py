"""What the operator is told of the sandboxes that have changed since a version."""

from tests.support.jobs import Driver
from tests.support.sandbox_routes import Routes


async def test_only_what_has_changed_is_sent_unless_the_version_is_unknown_or_too_old(admin, shared_server):
    routes = Routes(shared_server.url)
    job = await Driver.start(admin, sandboxes={"images": ["tools"]})
    [lease] = await job.lease(expires=False)
    same, ending, starting = (
        await routes.start(lease.token),
        await routes.start(lease.token),
        await routes.ask(lease.token),
    )
    version = (await routes.wanted())["version"]
    await routes.call(ending, "DELETE")
    await routes.report(starting["id"], "running", address="127.0.0.1:1")
    new = await routes.ask(lease.token)

    changes = await routes.wanted(f"?version={version}&changes=true")
    assert new["id"] in [each["id"] for each in changes["to_start"]]
    assert starting["id"] in changes["running"]
    assert ending["id"] in changes["ended"]
    assert same["id"] not in changes["running"] + changes["ended"]

    async def is_complete(query):
        wanted = await routes.wanted(query)
        return wanted["ended"] is None and same["id"] in wanted["running"]

    assert await is_complete(f"?version={version}")
    # The second is from a Redis that has since lost its data.
    for unknown in ("nonsense", f"1-{version.partition('-')[2]}", "1-" + "9" * 400):
        assert await is_complete(f"?version={unknown}&changes=true")

    warm = await Driver.start(admin, sandboxes={"warm": [{"image": "tools", "count": 1100}]})
    while len(await routes.to_start(warm.id)) < 1100:
        await routes.wanted(f"?version={(await routes.wanted())['version']}&wait_seconds=0.2")
    assert await is_complete(f"?version={version}&changes=true")
    for each in (job, warm):
        await admin.delete_job(each.id)
