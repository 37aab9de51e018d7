"""The two ways in which TRL skips tasks when it resumes from a checkpoint."""

import logging
from collections.abc import Sized
from typing import Any

_log = logging.getLogger(__name__)


def warn_of_skipped_tasks(trainer: Any) -> None:
    """Call this at a run's first training batch."""
    config, state = trainer.args, trainer.state
    reshuffles = trainer.shuffle_dataset and isinstance(trainer.train_dataset, Sized)
    within_later_epoch = state.epoch > 1 and state.epoch % 1 != 0
    if within_later_epoch and reshuffles:
        _log.warning(
            "TRL resumes at epoch %.2f with the first epoch's shuffle, so this epoch will repeat some tasks and skip "
            "others. To avoid that, shuffle the data set yourself and train with shuffle_dataset=False from the start.",
            state.epoch,
        )
    # With more iterations, a whole pass over the batch comes before or after any checkpoint.
    saves_by_step = config.save_strategy == "steps" and config.num_iterations == 1
    if saves_by_step and state.save_steps * config.gradient_accumulation_steps % config.steps_per_generation:
        _log.warning(
            "A checkpoint every %d steps can fall within a batch of rollouts. TRL resumes from it with a random part "
            "of that batch, which may skip tasks. Make save_steps * gradient_accumulation_steps a multiple of "
            "steps_per_generation (%d).",
            state.save_steps,
            config.steps_per_generation,
        )
