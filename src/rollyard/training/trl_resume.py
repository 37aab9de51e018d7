"""The two ways in which TRL skips tasks when it resumes from a checkpoint."""

import logging
from collections.abc import Iterable, Sized
from typing import Any

_log = logging.getLogger(__name__)


def keep_task_order(trainer: Any) -> None:
    """Call this before `trainer.train`, so that a resumed run takes its tasks in the order of an unbroken one.

    Without it, TRL shuffles the epoch in which it resumes as it did the first. It then skips as many batches as it had
    trained on, which hold other tasks.
    """
    from transformers import TrainerCallback

    if _keeps_task_order(trainer):
        return
    make_sampler = trainer._get_train_sampler
    sampler: Iterable[int] = ()  # A streamed data set has none.

    def make_and_keep_sampler(*args: Any, **kwargs: Any) -> Any:
        nonlocal sampler
        sampler = make_sampler(*args, **kwargs)
        return sampler

    # Giving the sampler a `set_epoch` would not do: with several processes, a resumed run never calls it.
    class DrawPastShuffles(TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            for _ in range(int(trainer.state.epoch)):
                next(iter(sampler), None)

    trainer.add_callback(DrawPastShuffles())
    trainer._get_train_sampler = make_and_keep_sampler
    trainer._rollyard_keeps_task_order = True


def _keeps_task_order(trainer: Any) -> bool:
    return hasattr(trainer, "_rollyard_keeps_task_order")


def warn_of_skipped_tasks(trainer: Any) -> None:
    """Call this at a run's first training batch."""
    config, state = trainer.args, trainer.state
    reshuffles = trainer.shuffle_dataset and isinstance(trainer.train_dataset, Sized)
    within_later_epoch = state.epoch > 1 and state.epoch % 1 != 0
    if within_later_epoch and reshuffles and not _keeps_task_order(trainer):
        _log.warning(
            "TRL resumes at epoch %.2f with the first epoch's shuffle, so this epoch will repeat some tasks and skip "
            "others. To avoid that, call rollyard.training.trl.keep_task_order(trainer) before trainer.train.",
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
