import pytest

from rollyard.gateway.upstream import Upstream
from tests.support.servers import ServerProcess
from tests.support.upstream import ScriptedModel


@pytest.fixture
async def model():
    async with ScriptedModel().serving() as model:
        yield model


@pytest.fixture
async def upstream():
    upstream = Upstream(placements=None)
    yield upstream
    await upstream.close()


@pytest.fixture(scope="module")
def _replica(shared_redis, tmp_path_factory):
    replica = ServerProcess(shared_redis.url, tmp_path_factory.mktemp("replica") / "log")
    yield replica
    replica.stop()


@pytest.fixture
def replica(_replica):
    """A second server on the shared Redis, which a test may kill."""
    if _replica.process is None or _replica.process.poll() is not None:
        _replica.start()
    return _replica
