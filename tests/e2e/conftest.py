"""These tests need ROLLYARD_E2E_CONTEXT, and images built beforehand. ROLLYARD_E2E_VALUES names a values file."""

import pytest

from tests.support.cluster import installed


@pytest.fixture(scope="session")
def release():
    with installed("--set", "stubModel.enabled=true") as release:
        yield release
