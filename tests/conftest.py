import os
import signal

import pytest
from hypothesis import settings
from prometheus_client.metrics import MetricWrapperBase

from rollyard import AsyncRolloutStore
from rollyard.gateway import metrics as call_metrics
from tests.support.servers import ADMIN_KEY, ServerProcess, chosen_redis

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# A shell's background jobs ignore Ctrl-C, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs all that the tests need, so a skip there is a failure. Only GSM8K's files are not its to install."""
    report = yield
    if report.skipped and os.environ.get("ROLLYARD_TEST_NO_SKIPS") and "GSM8K" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with chosen_redis(tmp_path_factory.mktemp("redis")) as process:
        yield process


@pytest.fixture(scope="session")
def shared_server(shared_redis, tmp_path_factory):
    """One server for every test that leaves it in health. Tests keep apart by the names of their jobs and models."""
    log = tmp_path_factory.mktemp("server") / "log"
    with ServerProcess(shared_redis.url, log) as process:
        yield process
    assert "Traceback" not in log.read_text()


@pytest.fixture
async def admin(shared_server):
    async with AsyncRolloutStore.connect(shared_server.url, key=ADMIN_KEY) as store:
        yield store


@pytest.fixture
def no_models_counted():
    """A process labels only so many models, and earlier tests in this one have used some of them."""
    call_metrics._meters.clear()
    for metric in vars(call_metrics).values():
        if isinstance(metric, MetricWrapperBase):
            metric.clear()
