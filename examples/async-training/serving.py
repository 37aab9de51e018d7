"""Serve the policy and run the agent, for training and for evaluation alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from policy import MODEL, Policy

import rollyard


@contextmanager
def running(store: rollyard.RolloutStore, job: str, policy: Policy, version: int) -> Iterator[None]:
    """Run the open job `job`, whose model has the same name, starting from the policy's weights as `version`."""
    spec = {
        "isolation": "Session",
        "config": {"command": ["python", "agent.py"]},
        "tasks": {"keepOpen": True},
        "parallelism": 16,
        "model": {"name": job},
    }
    with rollyard.serve_model(policy.served, policy.tokenizer) as url:
        # With a tokenizer, the gateway sends token ids, so an interrupted call can go on from its own tokens.
        store.add_model(rollyard.Model(name=job, endpoints=[url], tokenizer=MODEL))
        with store.updating_weights(job, version=version, rolled_back=True):
            policy.publish()
        if job not in [known.name for known in store.list_jobs()]:
            store.create_job(job, spec)
        with store.running_here(job, Path(__file__).parent):
            yield
