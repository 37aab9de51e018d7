import functools

import pytest

from tests.harnesses.rig import SETTINGS, run_episode


@pytest.fixture(params=SETTINGS)
def episode(request, tmp_path):
    """`run_episode`, with each template and on each generation path."""
    return functools.partial(run_episode, tmp_path, request.param)
