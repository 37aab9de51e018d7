"""Keeping a job supplied with a data set's tasks, and its trainer with batches.

The server counts the groups in flight and remembers which were trained on. The feeder only knows which row is next,
and every run adds the same groups under the same ids. So it does not matter how far a run got after its checkpoint.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from rollyard.client.blocking import RolloutStore
from rollyard.client.checks import checked
from rollyard.client.deadline import Deadline, backlog
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.groups import DropReason, GroupBatch, OnFailure, Take
from rollyard.schemas.jobs import AddedGroup, Consumer, Job
from rollyard.training.epochs.checkpoint import Checkpoint, Run, read_checkpoint
from rollyard.training.epochs.dataset import Dataset, Rows
from rollyard.training.epochs.schedule import Plan, Schedule

_log = logging.getLogger(__name__)

# A take does not return when it drops a group, so this is how long a dropped group's place can stay empty.
_TAKE_SECONDS = 0.25


class TaskFeeder:
    """Adds `rows` to an open job for `epochs` epochs, each in an order of its own that `seed` decides.

    `in_flight` groups at a time have been added and not yet acknowledged or dropped. With the batch's size, training is
    synchronous. With more, rollouts go on while the trainer trains.

    A row is skipped for good once every rollout of it was solved in `skip_solved_after` epochs in a row, or none was in
    `skip_unsolved_after`. A rollout is solved if its reward is at least `solved_reward`; a failed one is neither.

    With a `checkpoint`, the consumer is rewound to it. A consumer has one feeder, which is for one thread.
    """

    def __init__(
        self,
        store: RolloutStore,
        job: str,
        consumer: str,
        rows: Rows,
        *,
        in_flight: int,
        epochs: int = 1,
        seed: int = 0,
        samples: int | None = None,
        sampling: Mapping[str, Any] | None = None,
        skip_solved_after: int | None = None,
        skip_unsolved_after: int | None = None,
        solved_reward: float = 1.0,
        checkpoint: str | None = None,
    ) -> None:
        _check_count("in_flight", in_flight)
        _check_count("epochs", epochs)
        found = store.get_job(job)
        _check_open(found)
        self._store = store
        self._in_flight = in_flight
        self._dataset = Dataset(rows, found.spec)
        with checked():
            plan = Plan(
                rows=len(rows),
                seed=seed,
                samples=found.spec.samples_per_task if samples is None else samples,
                sampling=dict(sampling or {}),
                skip_solved_after=skip_solved_after,
                skip_unsolved_after=skip_unsolved_after,
                solved_reward=solved_reward,
            )
            self._run = Run(job_id=found.job_id, consumer=consumer, dataset_digest=self._dataset.digest, plan=plan)
        if checkpoint is None:
            _check_untrained(found, consumer)
            self._schedule = Schedule(plan, epochs, None)
            # This frees the batch of a run that died in its first step.
            store.rewind(store.checkpoint(found.job_id, consumer))
        else:
            saved = read_checkpoint(checkpoint, self._run)
            self._schedule = Schedule(plan, epochs, saved.progress)
            store.rewind(saved.consumer_checkpoint)

    @property
    def skipped_rows(self) -> list[int]:
        """The indexes of the rows that have been skipped so far."""
        return self._schedule.skipped_rows()

    def checkpoint(self) -> str:
        """Text to save with the weights, after acknowledging the batches that they were trained on."""
        of_consumer = self._store.checkpoint(self._run.job_id, self._run.consumer)
        saved = Checkpoint(run=self._run, progress=self._schedule.progress(), consumer_checkpoint=of_consumer)
        return saved.model_dump_json()

    def batches(
        self,
        groups: int,
        *,
        timeout: float | None = None,
        max_staleness: int | None = None,
        drop_equal_rewards: bool = False,
        on_failure: OnFailure = "drop_group",
        straggler_seconds: float | None = None,
        rerun: Sequence[DropReason] = ("stale",),
        steps: bool = True,
    ) -> Iterator[GroupBatch]:
        """Batches of `groups` groups, until the last epoch has ended. The last may be short, and none is empty.

        Pass each to `store.acknowledge`. The options are those of `take_groups`, and `timeout` is for each batch.
        """
        _check_count("groups", groups)
        options: dict[str, Any] = {
            "max_staleness": max_staleness,
            "drop_equal_rewards": drop_equal_rewards,
            "on_failure": on_failure,
            "straggler_seconds": straggler_seconds,
            "rerun": rerun,
        }
        with checked():
            Take(groups=groups, **options)
        if groups > self._in_flight:
            raise RollyardError(f"in_flight={self._in_flight} would never let {groups} groups be ready; raise it")
        take = partial(self._store.take_groups, self._run.job_id, self._run.consumer, steps=steps, **options)
        while batch := self._next_batch(take, groups, Deadline(timeout)):
            yield batch
        self._warn_of_untrained()

    def _next_batch(self, take: partial[GroupBatch], groups: int, deadline: Deadline) -> GroupBatch | None:
        while True:
            job, consumer = self._top_up()
            wanted = groups
            if not self._schedule.upcoming(1):
                wanted = min(groups, consumer.pending + consumer.ready)
                if wanted == 0:
                    return None
            elif consumer.held + groups > self._in_flight:
                raise RollyardError(
                    f"{consumer.held} groups are not acknowledged, so in_flight={self._in_flight} has no room for "
                    f"{groups} more; pass each batch to store.acknowledge, or raise in_flight"
                )
            try:
                batch = take(wanted, timeout=min(_TAKE_SECONDS, deadline.wait_seconds))
            except RollyardError as error:
                if error.code != ErrorCode.TIMEOUT:
                    raise
                if deadline.passed:
                    raise deadline.error(f"{consumer.ready} of {wanted} groups are ready; {backlog(job)}") from None
                continue
            try:
                # What this take dropped is replaced now, and not only after the training step.
                self._top_up()
            except BaseException:
                self._store.release(batch)
                raise
            return batch

    def _top_up(self) -> tuple[Job, Consumer]:
        """Add what there is room for, and return the state after that."""
        while True:
            job, consumer = self._status()
            # Counted anew each time: a row may be skipped, or have been added by the run that died.
            room = self._in_flight - consumer.pending - consumer.ready - consumer.held
            if room <= 0 or not self._feed(self._schedule.upcoming(room)):
                return job, consumer

    def _feed(self, rows: list[int]) -> bool:
        """Add or skip these rows in order, as far as can be decided yet. False if not even the first can."""
        streaks = self._new_streaks(rows) if self._schedule.needs_rewards else dict.fromkeys(rows, 0)
        self._add(self._schedule.epoch, [row for row, streak in streaks.items() if not self._schedule.skips(streak)])
        self._schedule.advance(streaks)
        return bool(streaks)

    def _new_streaks(self, rows: list[int]) -> dict[int, int]:
        """Each row's streak, up to the first whose group of the epoch before has not finished.

        Only the stored rewards of that group count, whatever became of it, so every run decides alike.
        """
        streaks = {}
        # Adding the groups again only gives their ids.
        for row, group in zip(rows, self._add(self._schedule.epoch - 1, rows), strict=True):
            try:
                rollouts = self._store.wait_for_rollouts(group.rollout_ids, timeout=0, steps=False)
            except RollyardError as error:
                if error.code != ErrorCode.TIMEOUT:
                    raise
                break
            rewards = [rollout.reward if rollout.state == "succeeded" else None for rollout in rollouts]
            streaks[row] = self._schedule.next_streak(row, rewards)
        return streaks

    def _add(self, epoch: int, rows: list[int]) -> list[AddedGroup]:
        tasks = [self._dataset.task(epoch, row) for row in rows]
        plan = self._run.plan
        return self._store.add_tasks(self._run.job_id, tasks, samples=plan.samples, sampling=plan.sampling)

    def _status(self) -> tuple[Job, Consumer]:
        job = self._store.get_job(self._run.job_id)
        _check_open(job)
        if self._run.consumer not in job.consumers:
            raise RollyardError(f"consumer {self._run.consumer} was removed from job {job.name}", ErrorCode.NOT_FOUND)
        return job, job.consumers[self._run.consumer]

    def _warn_of_untrained(self) -> None:
        job, consumer = self._status()
        untrained = {reason: count - consumer.rerun.get(reason, 0) for reason, count in consumer.dropped.items()}
        if reasons := [f"{reason} {count:,}" for reason, count in untrained.items() if count > 0]:
            message = "The epochs of job %s have ended. Groups acknowledged: %s. Dropped and not run again: %s."
            _log.warning(message, job.name, f"{consumer.acknowledged:,}", ", ".join(reasons))


def _check_count(name: str, value: int) -> None:
    if type(value) is not int or value < 1:
        raise RollyardError(f"{name} must be a whole number of 1 or more, not {value!r}")


def _check_open(job: Job) -> None:
    if job.closed or job.finished:
        state = f"has ended as {job.phase}" if job.finished else "is closed"
        cause = f" ({job.message})" if job.message else ""
        advice = "A feeder needs a job with tasks.keepOpen that stays open until training has ended"
        raise RollyardError(f"job {job.name} {state}{cause}. {advice}", ErrorCode.CONFLICT)


def _check_untrained(job: Job, consumer: str) -> None:
    if consumer in job.consumers and job.consumers[consumer].acknowledged:
        raise RollyardError(
            f"consumer {consumer} of job {job.name} has already trained on {job.consumers[consumer].acknowledged:,} "
            "groups; pass the checkpoint that was saved with the weights, or begin another run in a new job",
            ErrorCode.CONFLICT,
        )
