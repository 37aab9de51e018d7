"""`run_agent`, which finds out from the environment how it is being run."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from rollyard.agent.attempt import mistake
from rollyard.agent.session import Agent, Session, SessionFactory

if TYPE_CHECKING:
    from rollyard.agent.dev import DevTaskLoader


def run_agent(agent: Agent, /, *, loader: DevTaskLoader | None = None) -> None:
    """Run an agent or a verifier: a function of the `Attempt`, plain or async, or a `SessionFactory`.

    Under Pod and Process isolation this runs one attempt, and under Session as many as the job has for this process.
    With a `loader` it runs the loader's tasks, and needs no server.
    """
    is_class = isinstance(agent, type) and issubclass(agent, SessionFactory | Session)
    if is_class or not (callable(agent) or isinstance(agent, SessionFactory)):
        raise mistake(f"run_agent takes a function or an instance of a SessionFactory, not {agent!r}")
    if loader is not None:
        loader._run(agent)
    elif os.environ.get("ROLLYARD_WORKER_KEY"):
        from rollyard.agent.pool import run_pool

        run_pool(agent)
    elif os.environ.get("ROLLYARD_INPUT_FILE"):
        from rollyard.agent.single import run_once

        run_once(agent)
    else:
        raise mistake(
            "no job started this program, so run_agent has no task. Run it with `rollyard run JOB.yaml`, "
            "or debug it with run_agent(agent, loader=rollyard.DevTaskLoader([{...}]))"
        )
