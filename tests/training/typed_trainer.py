"""For mypy, in strict mode, where an ignore that is not needed is an error."""

from typing import Any, assert_type

from gymnasium.spaces import Box, Discrete

from rollyard import GroupBatch, RolloutGroup, RolloutStore, Task
from rollyard.training import (
    Connector,
    EpisodeBatch,
    EpisodePipeline,
    LearnerConnector,
    TaskFeeder,
    TokenBatch,
    TokenPipeline,
)


def keep(groups: list[RolloutGroup]) -> list[RolloutGroup]:
    return groups


class Normalise:
    def __init__(self, observation_space: Box, action_space: Discrete[Any]) -> None: ...

    def __call__(self, groups: list[RolloutGroup]) -> list[RolloutGroup]:
        return groups


def several(observation_space: Box, action_space: Discrete[Any]) -> list[Normalise]:
    return [Normalise(observation_space, action_space)]


def one_argument(env: Any) -> Connector:
    return keep


def no_connector(observation_space: Any, action_space: Any) -> int:
    return 1


def check(groups: list[RolloutGroup], given: LearnerConnector) -> None:
    assert_type(TokenPipeline(learner_connector=given)(groups), TokenBatch)
    assert_type(EpisodePipeline(learner_connector=several)(groups), EpisodeBatch)
    EpisodePipeline(learner_connector=Normalise)
    TokenPipeline(learner_connector=lambda observation_space, action_space: keep)
    TokenPipeline(learner_connector=lambda observation_space, action_space: [keep, keep])
    TokenPipeline(learner_connector=one_argument)  # type: ignore[arg-type]
    EpisodePipeline(learner_connector=one_argument)  # type: ignore[arg-type]
    EpisodePipeline(learner_connector=no_connector)  # type: ignore[arg-type]


def feed(store: RolloutStore, rows: list[dict[str, str]], tasks: tuple[Task, ...]) -> None:
    assert_type(next(TaskFeeder(store, "job", "trainer", rows, in_flight=8).batches(4, rerun=["stale"])), GroupBatch)
    TaskFeeder(store, "job", "trainer", tasks, in_flight=8)
    TaskFeeder(store, "job", "trainer", iter(rows), in_flight=8)  # type: ignore[arg-type]
