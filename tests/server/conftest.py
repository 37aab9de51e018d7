import pytest

from tests.support.upstream import ScriptedModel


@pytest.fixture
async def model():
    async with ScriptedModel().serving() as served:
        yield served
