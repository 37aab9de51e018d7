import pytest
from pydantic import ValidationError

from rollyard.server.settings import Settings
from tests.support.jobs import VERIFIER, Driver, http
from tests.support.servers import ADMIN_KEY, ServerProcess


async def test_an_attempt_sees_itself_without_hidden_fields_and_nothing_else(admin, shared_server):
    job = await Driver.start(admin, [{"q": 1, "answer": 2}], tasks={"hiddenFields": ["answer"]})
    lease = await job.next()
    api = f"{shared_server.url}/v1"
    assert (await http("GET", f"{api}/attempt", lease.token))[1]["input"] == {"q": 1}
    assert await http("GET", f"{api}/attempt/input", lease.token) == (200, {"q": 1})
    assert (await http("GET", f"{api}/rollouts/{lease.rollout_id}", lease.token))[0] == 403
    assert (await http("POST", f"{api}/chat/completions", lease.token, {}))[0] == 403
    for forged in (lease.token.replace(".0.agent.", ".1.agent."), lease.token.replace("ry-attempt", "ry-runner")):
        assert (await http("GET", f"{api}/attempt", forged))[0] == 401


async def test_a_hidden_field_is_hidden_in_any_letter_case(admin, shared_server):
    rows = [{"q": 1, name: 2} for name in ("answer", "Answer", "ANSWER")]
    job = await Driver.start(admin, rows, tasks={"hiddenFields": ["Answer"]})
    for _ in rows:
        lease = await job.next()
        assert await http("GET", f"{shared_server.url}/v1/attempt/input", lease.token) == (200, {"q": 1})


async def test_a_workers_key_is_good_for_one_job_and_stage(admin, shared_server):
    job, other = await Driver.start(admin, verifier=VERIFIER), await Driver.start(admin)
    key, jobs = await job.runner.make_key("agent"), f"{shared_server.url}/v1/jobs"
    await job.finish(await job.next())
    assert (await http("POST", f"{jobs}/{job.id}/leases", key, {}))[1]["leases"] == []
    assert (await http("POST", f"{jobs}/{job.id}/leases", key, {"stage": "verifier"}))[0] == 403
    assert (await http("POST", f"{jobs}/{other.id}/leases", key, {}))[0] == 403
    report = {"id": (await job.next()).id, "exit_code": 0, "result": '{"reward": 1}'}
    for claimed in (report["id"], report["id"].replace("verifier", "agent")):
        await http("POST", f"{jobs}/{job.id}/reports", key, {"reports": [report | {"id": claimed}]})
    assert (await job.status()).counts.running == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [(b"{", "not JSON"), (b'{"tasks": [{"input": {"x": NaN}}]}', "NaN"), (b'{"task": []}', "task: unknown field")],
)
async def test_a_bad_body_is_named(admin, shared_server, body, message):
    job = await Driver.start(admin, close=False)
    status, reply = await http("POST", f"{shared_server.url}/v1/jobs/{job.id}/tasks", ADMIN_KEY, body)
    assert (status, reply["error"]["code"]) == (400, "invalid")
    assert message in reply["error"]["message"]


def test_the_server_needs_a_key_to_listen_beyond_loopback():
    with pytest.raises(ValidationError, match="ROLLYARD_ADMIN_KEY"):
        Settings(host="0.0.0.0", redis_url="redis://127.0.0.1", admin_key=None)


async def test_a_server_without_a_key_refuses_other_sites(shared_redis, tmp_path):
    with ServerProcess(shared_redis.url, tmp_path / "log", admin_key="") as server:
        jobs = f"{server.url}/v1/jobs"
        assert (await http("GET", jobs))[0] == 200
        assert (await http("GET", jobs, headers={"origin": "http://other.example"}))[0] == 403
        assert (await http("GET", jobs, headers={"host": "other.example"}))[0] == 403
        assert "/v1/jobs/{job}/tasks" in (await http("GET", f"{server.url}/openapi.json"))[1]["paths"]
