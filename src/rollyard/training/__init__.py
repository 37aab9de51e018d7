"""Feeding tasks to a job, and turning its groups into padded NumPy batches. The names in `__all__` are public."""

try:
    import numpy  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"rollyard.training needs the `training` extra ({error}). "
        "Run `pip install '.[training]'` in Rollyard's checkout."
    ) from error

from rollyard.training.connectors import Connector, LearnerConnector
from rollyard.training.episodes import EpisodeBatch, EpisodePipeline
from rollyard.training.epochs.feeder import TaskFeeder
from rollyard.training.tokens import TokenBatch, TokenPipeline

__all__ = [
    "Connector",
    "EpisodeBatch",
    "EpisodePipeline",
    "LearnerConnector",
    "TaskFeeder",
    "TokenBatch",
    "TokenPipeline",
]
