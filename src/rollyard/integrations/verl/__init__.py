"""A job as the source of rollouts for verl's trainer, which loads `RolloutManager` by its import path."""

from rollyard.integrations.verl.manager import RolloutManager

__all__ = ["RolloutManager"]
