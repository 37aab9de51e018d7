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
    from rollyard.client.sandbox import AsyncSandbox, Sandbox
    from rollyard.devmodel.in_process import serve_model
    from rollyard.kube.discovery import cluster_server
    from rollyard.schemas.errors import ErrorCode, RollyardError
    from rollyard.schemas.groups import GroupBatch, RolloutGroup
    from rollyard.schemas.jobs import AddedGroup, Job, Task
    from rollyard.schemas.records import AttemptRecord, EnvStep, Event, Failure, ModelCall, Result, Rollout, RolloutPage
    from rollyard.schemas.registry import Model
    from rollyard.schemas.sandboxes import ExecResult
    from rollyard.schemas.spec import JobSpec
    from rollyard.schemas.summary import Summary
    from rollyard.sequences import TokenSequence, to_sequences

__all__ = [
    "AddedGroup",
    "AsyncRolloutStore",
    "AsyncSandbox",
    "Attempt",
    "AttemptRecord",
    "DevTaskLoader",
    "EnvStep",
    "ErrorCode",
    "Event",
    "ExecResult",
    "Failure",
    "GroupBatch",
    "Job",
    "JobSpec",
    "Model",
    "ModelCall",
    "Result",
    "Rollout",
    "RolloutGroup",
    "RolloutPage",
    "RolloutStore",
    "RollyardError",
    "Sandbox",
    "Session",
    "SessionFactory",
    "Summary",
    "Task",
    "TokenSequence",
    "cluster_server",
    "run_agent",
    "serve_model",
    "to_sequences",
]

_HOMES = {
    "agent.attempt": ["Attempt"],
    "agent.dev": ["DevTaskLoader"],
    "agent.entry": ["run_agent"],
    "agent.session": ["Session", "SessionFactory"],
    "client.asynchronous": ["AsyncRolloutStore"],
    "client.blocking": ["RolloutStore"],
    "client.sandbox": ["AsyncSandbox", "Sandbox"],
    "devmodel.in_process": ["serve_model"],
    "kube.discovery": ["cluster_server"],
    "schemas.errors": ["ErrorCode", "RollyardError"],
    "schemas.groups": ["GroupBatch", "RolloutGroup"],
    "schemas.jobs": ["AddedGroup", "Job", "Task"],
    "schemas.records": [
        "AttemptRecord",
        "EnvStep",
        "Event",
        "Failure",
        "ModelCall",
        "Result",
        "Rollout",
        "RolloutPage",
    ],
    "schemas.registry": ["Model"],
    "schemas.sandboxes": ["ExecResult"],
    "schemas.spec": ["JobSpec"],
    "schemas.summary": ["Summary"],
    "sequences": ["TokenSequence", "to_sequences"],
}

if not TYPE_CHECKING:
    # Loaded on first use, since an agent pays for its imports once per rollout.
    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"rollyard.{module}"), name)
        raise AttributeError(f"module 'rollyard' has no attribute {name!r}")
