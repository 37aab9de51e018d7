"""Rollyard collects reinforcement-learning rollouts. The names in `__all__` are its whole public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollyard.agent.attempt import Attempt
    from rollyard.agent.dev import DevTaskLoader
    from rollyard.agent.entry import run_agent
    from rollyard.agent.session import Session, SessionFactory
    from rollyard.client.asynchronous import AsyncRolloutStore
    from rollyard.client.blocking import RolloutStore
    from rollyard.schemas.errors import ErrorCode, RollyardError
    from rollyard.schemas.groups import GroupBatch, RolloutGroup
    from rollyard.schemas.jobs import Group, Job, Task
    from rollyard.schemas.records import AttemptRecord, EnvStep, Event, ModelCall, Result, Rollout
    from rollyard.schemas.registry import Model
    from rollyard.schemas.spec import JobSpec
    from rollyard.sequences import TokenSequence, to_sequences

__all__ = [
    "AsyncRolloutStore",
    "Attempt",
    "AttemptRecord",
    "DevTaskLoader",
    "EnvStep",
    "ErrorCode",
    "Event",
    "Group",
    "GroupBatch",
    "Job",
    "JobSpec",
    "Model",
    "ModelCall",
    "Result",
    "Rollout",
    "RolloutGroup",
    "RolloutStore",
    "RollyardError",
    "Session",
    "SessionFactory",
    "Task",
    "TokenSequence",
    "run_agent",
    "to_sequences",
]

_HOMES = {
    "agent.attempt": ["Attempt"],
    "agent.dev": ["DevTaskLoader"],
    "agent.entry": ["run_agent"],
    "agent.session": ["Session", "SessionFactory"],
    "client.asynchronous": ["AsyncRolloutStore"],
    "client.blocking": ["RolloutStore"],
    "schemas.errors": ["ErrorCode", "RollyardError"],
    "schemas.groups": ["GroupBatch", "RolloutGroup"],
    "schemas.jobs": ["Group", "Job", "Task"],
    "schemas.records": ["AttemptRecord", "EnvStep", "Event", "ModelCall", "Result", "Rollout"],
    "schemas.registry": ["Model"],
    "schemas.spec": ["JobSpec"],
    "sequences": ["TokenSequence", "to_sequences"],
}

if not TYPE_CHECKING:
    # Loaded on first use, since an agent pays for its imports once per rollout.
    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"rollyard.{module}"), name)
        raise AttributeError(f"module 'rollyard' has no attribute {name!r}")
