"""A job's rollouts, as TRL's `GRPOTrainer` takes them."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

from rollyard.client.blocking import RolloutStore
from rollyard.common.sampling import NEUTRAL
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import Rollout
from rollyard.sequences import TokenSequence, to_sequences

__all__ = ["GRPORollouts"]

_log = logging.getLogger(__name__)
_MAX_EMPTY_BATCHES = 5


class _Row(NamedTuple):
    """One rollout, under the keys that TRL reads or passes on to reward functions."""

    prompt_ids: list[int]
    completion_ids: list[int]
    logprobs: list[float]
    env_mask: list[int]
    rollout_id: str
    rollout_reward: float | None
    rollout_sequences: int
    rollout_truncated: bool


class GRPORollouts:
    """Pass this as a `GRPOTrainer`'s `rollout_func`, and its `reward` among the `reward_funcs`.

    `job` is an open job with a model, whose policy version is kept at the trainer's step. `load_weights(trainer)` is
    called in every process whenever that step has changed, while the model's calls are held; leave it out if the
    endpoint follows the weights by itself. `timeout` bounds the wait for one batch, in seconds.
    """

    def __init__(
        self,
        store: RolloutStore,
        job: str,
        *,
        load_weights: Callable[[Any], object] | None = None,
        timeout: float | None = None,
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
        self._load_weights = load_weights
        self._timeout = timeout
        self._trainer: Any = None
        self._version: int | None = None
        self._left_out: list[bool] = []
        self._empty_batches = 0
        self._warned_of_logprobs = False

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """One row for each prompt, in order. Every process of the trainer must make this call together."""
        from accelerate.utils import broadcast_object_list, gather_object

        self._attach(trainer)
        self._publish_weights(trainer)
        # TRL slices a group across processes, so one of them collects for all.
        all_prompts = gather_object(prompts)
        rows = self._collect(all_prompts, trainer) if trainer.accelerator.is_main_process else []
        [rows] = broadcast_object_list([rows])
        self._left_out = [row.rollout_reward is None for row in rows]
        start = trainer.accelerator.process_index * len(prompts)
        return {key: [getattr(row, key) for row in rows[start : start + len(prompts)]] for key in _Row._fields}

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
        """TRL leaves a row out only if every reward function gives None. Otherwise it adds our None up as 0."""
        if trainer is self._trainer:
            return
        if trainer.tools:
            raise RollyardError("GRPOTrainer ignores the loss mask when it has tools; give them to the agent instead")
        calculate = trainer._calculate_rewards

        def calculate_and_leave_out(*args: Any, **kwargs: Any) -> Any:
            rewards = calculate(*args, **kwargs)
            rewards[self._left_out] = float("nan")
            return rewards

        trainer._calculate_rewards = calculate_and_leave_out
        trainer.add_callback(_when_training_ends(lambda: self._publish_weights(trainer, changed=True)))
        self._trainer = trainer
        self._version = None

    def _publish_weights(self, trainer: Any, *, changed: bool = False) -> None:
        step = trainer.state.global_step
        if step == self._version and not changed:
            return
        hold: AbstractContextManager[None] = nullcontext()
        if trainer.accelerator.is_main_process:
            # Only a checkpoint starts above step 0. A new run that is behind has more likely taken another's model.
            resumed = 0 < step < self._store.get_policy_version(self._model)
            hold = self._store.updating_weights(self._model, version=step, rolled_back=resumed)
        with hold:
            if self._load_weights:
                trainer.accelerator.wait_for_everyone()
                self._load_weights(trainer)
                trainer.accelerator.wait_for_everyone()
        self._version = step

    def _collect(self, prompts: list[Any], trainer: Any) -> list[_Row]:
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
        filler = trainer.eos_token_ids[0]
        rows = [_row(rollout, filler, mask_truncated=trainer.mask_truncated_completions) for rollout in rollouts]
        if all(row.rollout_reward is None for row in rows):
            self._empty_batches += 1
        else:
            self._empty_batches = 0
        if self._empty_batches >= _MAX_EMPTY_BATCHES:
            raise RollyardError(
                f"{self._empty_batches} batches in a row had no rollout to train on; "
                f"rollout {rollouts[0].id} {_why_left_out(rollouts[0], to_sequences(rollouts[0]))}"
            )
        return rows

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
                "at temperature %s. That biases the loss, unless vLLM runs with --logprobs-mode processed_logprobs. "
                "Train at temperature 1, or turn off vllm_importance_sampling_correction and "
                "off_policy_mask_threshold.",
                self._model,
                config.temperature,
            )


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


def _why_left_out(rollout: Rollout, sequences: list[TokenSequence]) -> str | None:
    if rollout.excluded is not None:
        return f"was excluded: {rollout.excluded}"
    if rollout.state != "succeeded":
        cause = rollout.error and rollout.error.message.partition("\n")[0]
        return f"failed: {cause}" if rollout.state == "failed" else f"was {rollout.state}"
    if rollout.reward is None:
        return "has no reward"
    if not sequences:
        calls = [step for step in rollout.steps if step.kind == "model_call"]
        return f"has no trainable tokens: {calls[-1].untrainable_reason if calls else 'it made no model call'}"
    if any(sequence.images for sequence in sequences):
        return "has images, which TRL does not take from a rollout_func; train on those with TokenPipeline"
    return None


def _row(rollout: Rollout, filler: int, *, mask_truncated: bool = False) -> _Row:
    sequences = to_sequences(rollout)
    if reason := _why_left_out(rollout, sequences):
        _log.warning("Rollout %s is left out of training. It %s", rollout.id, reason)
        # TRL wants a row for every prompt, and a token in every row.
        return _Row(
            prompt_ids=[filler],
            completion_ids=[filler],
            logprobs=[0.0],
            env_mask=[0],
            rollout_id=rollout.id,
            rollout_reward=None,
            rollout_sequences=0,
            rollout_truncated=rollout.truncated,
        )
    # A row holds one sequence. Joining them would train tokens after a context that they were not sampled after.
    kept = max(sequences, key=lambda sequence: sum(sequence.loss_mask))
    start = kept.loss_mask.index(1)
    mask = kept.loss_mask[start:]
    if mask_truncated and kept.truncated:
        # TRL looks only at a row's last token, and so would miss a cut in an earlier turn.
        mask = [0] * len(mask)
    return _Row(
        prompt_ids=kept.token_ids[:start],
        completion_ids=kept.token_ids[start:],
        logprobs=kept.logprobs[start:],
        env_mask=mask,
        rollout_id=rollout.id,
        rollout_reward=rollout.reward,
        rollout_sequences=len(sequences),
        rollout_truncated=rollout.truncated,
    )
