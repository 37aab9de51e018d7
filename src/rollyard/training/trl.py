"""A job's rollouts, as TRL's `GRPOTrainer` takes them."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from rollyard.client.blocking import RolloutStore
from rollyard.common.sampling import NEUTRAL
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import Rollout
from rollyard.sequences import TokenSequence, to_sequences
from rollyard.training.trl_forward import forward_by_sequence, overridden_methods
from rollyard.training.trl_resume import warn_of_skipped_tasks
from rollyard.training.trl_rows import Row, empty_row, episode_row
from rollyard.training.usable import why_left_out

__all__ = ["GRPORollouts"]

_log = logging.getLogger(__name__)
_MAX_EMPTY_BATCHES = 5


class GRPORollouts:
    """Pass this as a `GRPOTrainer`'s `rollout_func`, and its `reward` among the `reward_funcs`.

    `job` is an open job with a model, whose policy version is kept at the trainer's step. `load_weights(trainer)` is
    called in every process whenever that step has changed, while the model's calls are held; leave it out if the
    endpoint follows the weights by itself. `timeout` bounds the wait for one batch, in seconds.

    Every sequence of an episode trains, unless the trainer overrides one of TRL's methods that read a batch's ids.
    `whole_episodes` decides that instead: True for every sequence, False for the one with most sampled tokens.
    """

    def __init__(
        self,
        store: RolloutStore,
        job: str,
        *,
        load_weights: Callable[[Any], object] | None = None,
        timeout: float | None = None,
        whole_episodes: bool | None = None,
    ) -> None:
        _require_trl()
        if not isinstance(store, RolloutStore):
            raise RollyardError(f"GRPORollouts takes a RolloutStore, not {type(store).__name__}")
        found = store.get_job(job)
        if found.closed or found.finished:
            raise RollyardError(f"job {found.name} takes no more tasks; create one with `tasks.keepOpen: true`")
        if found.spec.model is None:
            raise RollyardError(f"job {found.name} has no model to train; set its `model.name`")
        self._store = store
        self._job = found.job_id
        self._model = found.spec.model.name
        self._namespace = found.namespace
        self._load_weights = load_weights
        self._timeout = timeout
        self._whole_episodes = whole_episodes
        self._why_one_sequence: str | None = None
        self._trainer: Any = None
        self._has_trained = False
        self._version: int | None = None
        self._left_out: list[bool] = []
        self._empty_batches = 0
        self._warned_of_logprobs = False

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """One row for each prompt, in order. Every process of the trainer must make this call together."""
        from accelerate.utils import broadcast_object_list, gather_object

        self._attach(trainer)
        self._publish_weights(trainer)
        if trainer.model.training and not self._has_trained and trainer.accelerator.is_main_process:
            self._has_trained = True
            warn_of_skipped_tasks(trainer)
        # TRL slices a group across processes, so one of them collects for all.
        all_prompts = gather_object(prompts)
        rows = self._collect(all_prompts, trainer) if trainer.accelerator.is_main_process else []
        [rows] = broadcast_object_list([rows])
        self._left_out = [row.rollout_reward is None for row in rows]
        start = trainer.accelerator.process_index * len(prompts)
        return {key: [getattr(row, key) for row in rows[start : start + len(prompts)]] for key in Row._fields}

    @staticmethod
    def reward(
        rollout_reward: list[float | None],
        rollout_sequences: list[int],
        log_metric: Callable[[str, float], None],
        **_: Any,
    ) -> list[float | None]:
        """The reward function: each rollout's own reward, or None for one that is left out."""
        for reward, sequences in zip(rollout_reward, rollout_sequences, strict=True):
            log_metric("rollouts/left_out", 1.0 if reward is None else 0.0)
            log_metric("rollouts/with_breaks", 1.0 if sequences > 1 else 0.0)
        return rollout_reward

    def _attach(self, trainer: Any) -> None:
        if trainer is self._trainer:
            return
        if trainer.tools:
            raise RollyardError("GRPOTrainer ignores the loss mask when it has tools; give them to the agent instead")
        self._why_one_sequence = _why_one_sequence(trainer, self._whole_episodes)
        if self._why_one_sequence is None:
            forward_by_sequence(trainer)
        calculate = trainer._calculate_rewards

        def calculate_and_leave_out(*args: Any, **kwargs: Any) -> Any:
            # TRL leaves a row out only if every reward function gives None. Otherwise it adds our None up as 0.
            rewards = calculate(*args, **kwargs)
            rewards[self._left_out] = float("nan")
            return rewards

        trainer._calculate_rewards = calculate_and_leave_out
        trainer.add_callback(_when_training_ends(lambda: self._publish_weights(trainer, changed=True)))
        self._trainer = trainer
        self._has_trained = False
        self._version = None

    def _publish_weights(self, trainer: Any, *, changed: bool = False) -> None:
        step = trainer.state.global_step
        if step == self._version and not changed:
            return
        hold: AbstractContextManager[None] = nullcontext()
        if trainer.accelerator.is_main_process:
            # Only a checkpoint starts above step 0. A new run that is behind has more likely taken another's model.
            resumed = 0 < step < self._store.get_policy_version(self._model, namespace=self._namespace)
            hold = self._store.updating_weights(
                self._model, version=step, rolled_back=resumed, namespace=self._namespace
            )
        with hold:
            if self._load_weights:
                trainer.accelerator.wait_for_everyone()
                self._load_weights(trainer)
                trainer.accelerator.wait_for_everyone()
        self._version = step

    def _collect(self, prompts: list[Any], trainer: Any) -> list[Row]:
        training = trainer.model.training
        samples = trainer.num_generations if training else trainer.num_generations_eval
        distinct = prompts[::samples]
        if prompts != [prompt for prompt in distinct for _ in range(samples)]:
            raise RollyardError(f"each prompt must come {samples} times in a row, as GRPOTrainer's sampler gives them")
        groups = self._store.add_tasks(
            self._job,
            [prompt if isinstance(prompt, Mapping) else {"prompt": prompt} for prompt in distinct],
            samples=samples,
            sampling=_sampling(trainer.args),
            split="train" if training else "validation",
        )
        ids = [rollout_id for group in groups for rollout_id in group.rollout_ids]
        try:
            rollouts = self._store.wait_for_rollouts(ids, timeout=self._timeout)
        except BaseException:
            # Nobody will read them, and they would hold up the next batch.
            with suppress(RollyardError):
                self._store.cancel_rollouts(ids)
            raise
        self._check_logprobs(rollouts, trainer.args)
        episodes = [to_sequences(rollout) for rollout in rollouts]
        rows = [self._row(rollout, sequences, trainer) for rollout, sequences in zip(rollouts, episodes, strict=True)]
        self._report_tokens(episodes, rows, trainer)
        if all(row.rollout_reward is None for row in rows):
            self._empty_batches += 1
        else:
            self._empty_batches = 0
        if self._empty_batches >= _MAX_EMPTY_BATCHES:
            raise RollyardError(
                f"{self._empty_batches} batches in a row had no rollout to train on; "
                f"rollout {rollouts[0].id} {why_left_out(rollouts[0], episodes[0])}"
            )
        return rows

    def _row(self, rollout: Rollout, sequences: list[TokenSequence], trainer: Any) -> Row:
        if reason := why_left_out(rollout, sequences):
            _log.warning("Rollout %s is left out of training. It %s", rollout.id, reason)
            return empty_row(rollout, filler=trainer.eos_token_ids[0])
        whole = self._why_one_sequence is None
        return episode_row(rollout, sequences, whole=whole, mask_truncated=trainer.mask_truncated_completions)

    def _report_tokens(self, episodes: list[list[TokenSequence]], rows: list[Row], trainer: Any) -> None:
        counts = [[sum(sequence.loss_mask) for sequence in sequences] for sequences in episodes]
        sampled = sum(sum(episode) for episode in counts)
        trained = sum(sum(row.env_mask) for row in rows if not _masked_by_trl(row, trainer))
        trainer._log_metric("rollouts/sampled_tokens", sampled)
        trainer._log_metric("rollouts/trained_tokens", trained)
        trainer._log_metric("rollouts/tokens_left_out", 1 - trained / sampled if sampled else 0.0)
        split = [episode for episode, row in zip(counts, rows, strict=True) if row.rollout_sequences > 1]
        if split and self._why_one_sequence:
            lost = sum(sum(episode) - max(episode) for episode in split)
            _log.warning(
                "%d of this batch's %d sampled tokens (%.0f%%) are left out of training. %d of its %d episodes have "
                "several sequences, and only one of each trains, because %s",
                lost,
                sampled,
                100 * lost / sampled,
                len(split),
                len(rows),
                self._why_one_sequence,
            )

    def _check_logprobs(self, rollouts: list[Rollout], config: Any) -> None:
        """TRL's own logprobs are after temperature, and two of its options compare them with the engine's."""
        corrects = config.use_vllm and config.vllm_importance_sampling_correction
        compares = corrects or config.off_policy_mask_threshold is not None
        if self._warned_of_logprobs or not compares or config.temperature == 1:
            return
        calls = (step for rollout in rollouts for step in rollout.steps if step.kind == "model_call")
        if any(call.logprobs_kind == "raw" for call in calls):
            self._warned_of_logprobs = True
            _log.warning(
                "The logprobs of model %s are recorded as from before temperature, and TRL compares them with its own "
                "at temperature %s. That biases the loss. Start vLLM with --logprobs-mode processed_logprobs and "
                "register the model with logprobsKind: processed, or train at temperature 1, or turn off "
                "vllm_importance_sampling_correction and off_policy_mask_threshold.",
                self._model,
                config.temperature,
            )


def _why_one_sequence(trainer: Any, whole_episodes: bool | None) -> str | None:
    if whole_episodes is not None:
        return None if whole_episodes else "GRPORollouts was given whole_episodes=False."
    if overridden := overridden_methods(trainer):
        return (
            f"{type(trainer).__name__} overrides {', '.join(overridden)}. If it runs its models only through "
            "_get_per_token_logps_and_entropies, give GRPORollouts whole_episodes=True."
        )
    return None


def _masked_by_trl(row: Row, trainer: Any) -> bool:
    ends = [*trainer.eos_token_ids, trainer._tokenizer.pad_token_id]
    return bool(trainer.mask_truncated_completions) and row.completion_ids[-1] not in ends


def _when_training_ends(call: Callable[[], None]) -> Any:
    """By then the trainer holds its last weights, or has gone back to its best without changing its step."""
    from transformers import TrainerCallback

    callback = TrainerCallback()
    callback.on_train_end = lambda *_, **__: call()
    return callback


def _require_trl() -> None:
    advice = "Run `pip install '.[trl]'` in Rollyard's checkout."
    try:
        import trl
    except ImportError as error:
        raise RollyardError(f"Training with TRL needs the `trl` extra ({error}). {advice}") from error
    if tuple(int(part) for part in trl.__version__.split(".")[:2]) < (1, 20):
        raise RollyardError(f"Training with TRL needs its version 1.20, not {trl.__version__}. {advice}")


def _sampling(config: Any) -> dict[str, Any]:
    """The loss assumes the trainer's settings, so even a neutral one overrides the job's and the agent's."""
    overrides = config.generation_kwargs or {}
    sampling = {}
    for name, neutral in NEUTRAL.items():
        value = overrides.get(name, getattr(config, name, None))
        sampling[name] = neutral if value is None else value
    if sampling["top_k"] == 0:  # That is off in TRL, but SGLang refuses it.
        sampling["top_k"] = NEUTRAL["top_k"]
    return sampling
