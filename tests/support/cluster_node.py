"""What only the test cluster offers: building an image in a test, and a network with no route out."""

import subprocess
from pathlib import Path

import pytest

from tests.support.cluster import chosen_context

_TESTCLUSTER = Path(__file__).parents[2] / "scripts/testcluster/testcluster"


def require_testcluster():
    if chosen_context() != "testcluster":
        pytest.skip("needs the test cluster of scripts/testcluster")


def build(tag, folder, *options):
    require_testcluster()
    done = subprocess.run([_TESTCLUSTER, "build", tag, *options, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def on_node(*command, env, cwd):
    """Runs a command where it can reach the cluster and nothing else."""
    require_testcluster()
    return subprocess.run([_TESTCLUSTER, "exec", *command], env=env, cwd=cwd, capture_output=True, text=True)
