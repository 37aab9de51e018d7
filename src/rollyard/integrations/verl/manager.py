"""The agent loop manager that verl's trainer calls for each batch."""

import atexit
import logging
from collections import defaultdict
from contextlib import ExitStack, suppress
from typing import Any, Self

from rollyard.client.blocking import RolloutStore
from rollyard.integrations.connection import find_server
from rollyard.integrations.verl.config import ESTIMATORS, Config, logprobs_kind, max_length, read_settings, sampling
from rollyard.integrations.verl.episodes import Episode, Omissions, for_training, for_validation
from rollyard.integrations.verl.prompts import GROUP_PREFIX, Prompt, read_prompt, shows_ground_truth
from rollyard.integrations.verl.transfer import put_groups, rows_of
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import Rollout
from rollyard.schemas.registry import Model

_log = logging.getLogger(__name__)
_MAX_EMPTY_BATCHES = 5
_NAMED_EPISODES = 5


class RolloutManager:
    """Runs verl's prompts as the tasks of an open job, on verl's own engines.

    Name it in `actor_rollout_ref.rollout.agent.agent_loop_manager_class`. docs/trainers.md describes it.
    """

    def __init__(self, config: Config, engines: list[str]) -> None:
        self._config = config
        self._engines = engines
        self._settings = read_settings(config)
        self._version: int | None = None
        self._empty_groups = 0
        settings = self._settings
        with ExitStack() as held:
            url, key = held.enter_context(find_server(settings.url, settings.context, settings.namespace))
            self._store = held.enter_context(RolloutStore.connect(url, key=key, namespace=settings.namespace))
            self._job = self._store.get_job(settings.job)
            if self._job.closed or self._job.finished:
                raise RollyardError(f"job {settings.job} takes no more tasks; create one with `tasks.keepOpen: true`")
            if self._job.spec.model is None:
                raise RollyardError(f"job {settings.job} has no model to train; set its `model.name`")
            self._model = self._job.spec.model.name
            # verl never closes its manager.
            atexit.register(_close_at_exit, held.pop_all())

    @classmethod
    def create(cls, config: Any, llm_client: Any, **_: Any) -> Self:
        """verl calls this once its engines are up and hold the first weights."""
        import ray
        from omegaconf import OmegaConf

        # The client has no public way to list its servers. The load balancer knows them by their HTTP addresses.
        addresses = ray.get(llm_client._load_balancer.get_all_servers.remote())
        return cls(OmegaConf.to_container(config, resolve=True), [f"http://{address}" for address in addresses])

    def generate_sequences(self, prompts: Any) -> None:
        """Put the batch's episodes into verl's TransferQueue.

        It returns when all have ended. So no call is in flight when verl puts its engines to sleep, and an error here
        stops the trainer, which would otherwise poll for ever.
        """
        rows = rows_of(prompts)
        validate = bool(rows[0].get("validate", False))
        step = int(rows[0]["global_steps"])
        rollout_config = self._config["actor_rollout_ref"]["rollout"]
        samples = rollout_config["val_kwargs"]["n"] if validate else rollout_config["n"]
        prompt_key = self._config["data"]["prompt_key"]
        batch = [read_prompt(row, prompt_key=prompt_key, samples=samples, validate=validate) for row in rows]

        if self._version is None and shows_ground_truth(batch[0], self._job.spec):
            _log.warning(
                "The agents of job %s can read reward_model.ground_truth. Add reward_model to its tasks.hiddenFields.",
                self._job.name,
            )

        # Step n samples from the weights of n - 1 updates, and is validated after its own.
        version = step if validate else step - 1
        self._publish(version)
        rollouts = self._run(batch, validate)

        omitted = Omissions()
        groups = [(prompt, self._episodes(rollouts[prompt.uid], validate, omitted)) for prompt in batch]
        _report(omitted, f"{'Validation at step' if validate else 'Step'} {step}", batch, self._config)
        self._check_progress([episodes for _, episodes in groups], validate, omitted)
        put_groups(groups, validate=validate, step=step, version=version)

    def _publish(self, version: int) -> None:
        if version == self._version:
            return
        if self._version is None:
            self._take_over(version)
        else:
            # verl has loaded the weights by now, while no episode was running.
            with self._store.updating_weights(self._model, version=version, namespace=self._job.namespace):
                pass
        self._version = version

    def _take_over(self, version: int) -> None:
        """Make the model this run's engines, in place of those of a run that was killed."""
        store = self._store
        namespace = self._job.namespace
        old = next((model for model in store.list_models(namespace=namespace) if model.name == self._model), None)
        current = store.get_policy_version(self._model, namespace=namespace) if old else 0
        if version == 0 and current > 0 and self._job.counts.total == 0:
            raise RollyardError(
                f"model {self._model} is at version {current}, but this run and job {self._job.name} are both new, "
                "so the model is another run's; give the job a `model.name` of its own"
            )
        # They would call the engines while those sleep. Queued ones first, since they may start meanwhile.
        for state in ("queued", "running"):
            left = store.iter_rollouts(self._job.job_id, state=state, steps=False)
            store.cancel_rollouts([rollout.id for rollout in left if rollout.group_id.startswith(GROUP_PREFIX)])
        model = Model(
            name=self._model,
            namespace=old.namespace if old else None,
            endpoints=self._engines,
            engine=self._config["actor_rollout_ref"]["rollout"]["name"],
            tokenizer=self._settings.tokenizer,
            logprobs_kind=logprobs_kind(self._config),
        )
        store.add_model(model)
        with store.updating_weights(self._model, version=version, rolled_back=True, namespace=namespace):
            pass

    def _run(self, batch: list[Prompt], validate: bool) -> dict[str, list[Rollout]]:
        """Each prompt's finished rollouts, by its uid."""
        alike = defaultdict(list)
        for prompt in batch:
            alike[prompt.samples, prompt.greedy].append(prompt.task)
        ids: list[str] = []
        try:
            for (samples, greedy), tasks in alike.items():
                added = self._store.add_tasks(
                    self._job.job_id,
                    tasks,
                    samples=samples,
                    sampling=sampling(self._config, validate=validate, greedy=greedy),
                    split="validation" if validate else "train",
                )
                ids += [rollout_id for group in added for rollout_id in group.rollout_ids]
            finished = self._store.wait_for_rollouts(ids, timeout=self._settings.timeout)
        except BaseException:
            # Nobody will read them, and their engines are about to go.
            with suppress(RollyardError):
                self._store.cancel_rollouts(ids)
            raise
        by_uid = defaultdict(list)
        for rollout in finished:
            by_uid[rollout.group_id.removeprefix(GROUP_PREFIX)].append(rollout)
        return by_uid

    def _episodes(self, rollouts: list[Rollout], validate: bool, omitted: Omissions) -> list[Episode]:
        if validate:
            return for_validation(rollouts, omitted)
        estimator = ESTIMATORS[self._config["algorithm"]["adv_estimator"]]
        return for_training(rollouts, estimator, max_length(self._config), omitted)

    def _check_progress(self, groups: list[list[Episode]], validate: bool, omitted: Omissions) -> None:
        """verl can replace empty groups without end, and fails obscurely on an empty validation batch."""
        if any(groups):
            if not validate:
                self._empty_groups = 0
            return
        rollout_id, reason = next(iter(omitted.episodes.items()))
        if validate:
            raise RollyardError(f"no episode of a validation batch was scored; rollout {rollout_id} {reason}")
        self._empty_groups += len(groups)
        if self._empty_groups >= _MAX_EMPTY_BATCHES * self._config["data"]["train_batch_size"]:
            raise RollyardError(
                f"{self._empty_groups} groups in a row had no episode to train on; rollout {rollout_id} {reason}"
            )


def _close_at_exit(held: ExitStack) -> None:
    # The last step of closing wants a new thread, which Python refuses by now.
    with suppress(RuntimeError):
        held.close()


def _report(omitted: Omissions, when: str, batch: list[Prompt], config: Config) -> None:
    if omitted.episodes:
        named = list(omitted.episodes.items())[:_NAMED_EPISODES]
        _log.warning(
            "%s leaves out %d of %d episodes, such as: %s",
            when,
            len(omitted.episodes),
            sum(prompt.samples for prompt in batch),
            "; ".join(f"rollout {rollout_id} {reason}" for rollout_id, reason in named),
        )
    if omitted.tokens_past_limit:
        _log.warning(
            "%s does not train on %d of %d sampled tokens, which lie past token %d of their sequences. "
            "Raise data.max_response_length, or lower actor_rollout_ref.rollout.max_model_len to that limit.",
            when,
            omitted.tokens_past_limit,
            omitted.sampled_tokens,
            max_length(config),
        )
    if omitted.tokens_in_other_sequences:
        _log.warning(
            "%s does not train on %d of %d sampled tokens, since %s takes only one sequence of each episode. "
            "With algorithm.adv_estimator=grpo, all are trained on.",
            when,
            omitted.tokens_in_other_sequences,
            omitted.sampled_tokens,
            config["algorithm"]["adv_estimator"],
        )
