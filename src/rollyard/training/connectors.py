"""A trainer's own pieces of a pipeline."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from rollyard.schemas.errors import RollyardError
from rollyard.schemas.groups import RolloutGroup

Connector: TypeAlias = Callable[[list[RolloutGroup]], Iterable[RolloutGroup]]
"""From groups to the groups to go on with."""

LearnerConnector: TypeAlias = Callable[[Any, Any], Connector | Sequence[Connector]]
"""From `(observation_space, action_space)` to a connector or a list of them."""


def build_connectors(learner_connector: LearnerConnector, observation_space: Any, action_space: Any) -> list[Connector]:
    if not _takes(learner_connector, 2):
        raise RollyardError(
            "learner_connector must be a callable of (observation_space, action_space). "
            "To pass a connector, write `lambda observation_space, action_space: connector`"
        )
    made = learner_connector(observation_space, action_space)
    connectors = list(made) if isinstance(made, Sequence) else [made]
    for connector in connectors:
        if not _takes(connector, 1):
            raise RollyardError(
                f"learner_connector must return a callable of (groups) or a list of them, not {connector!r}"
            )
    return connectors


def as_groups(given: object, what: str) -> list[RolloutGroup]:
    groups = list(given) if isinstance(given, Iterable) else None
    if groups is None or not all(isinstance(group, RolloutGroup) for group in groups):
        raise RollyardError(
            f"{what} must be a list of RolloutGroup and nothing else, such as `take_groups(...).groups`; "
            f"this {type(given).__name__} is not"
        )
    return groups


def _takes(function: Any, arguments: int) -> bool:
    # Judged by signature, so that a TypeError from inside the function stays the function's own.
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except TypeError:
        return False
    except ValueError:
        pass  # Compiled functions may have no signature.
    return True
