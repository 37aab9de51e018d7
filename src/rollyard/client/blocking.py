"""`AsyncRolloutStore`'s methods without `await`, run on an event loop of their own."""

import functools
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from rollyard.client.asynchronous import DEFAULT_PATIENCE, AsyncRolloutStore
from rollyard.client.loop import LoopThread
from rollyard.client.sandbox import PendingSandbox, Sandbox, SandboxOptions

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[AsyncRolloutStore, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["RolloutStore", P], T]:
    def call(self: "RolloutStore", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._loop.wait(method(self._store, *args, **kwargs))

    functools.update_wrapper(call, method)
    return call


def _iterating(
    method: Callable[Concatenate[AsyncRolloutStore, P], AsyncIterator[T]],
) -> Callable[Concatenate["RolloutStore", P], Iterator[T]]:
    def call(self: "RolloutStore", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        items = method(self._store, *args, **kwargs)

        async def take() -> T | None:
            return await anext(items, None)

        while (item := self._loop.wait(take())) is not None:
            yield item

    functools.update_wrapper(call, method)
    return call


def _entering(
    method: Callable[Concatenate[AsyncRolloutStore, P], AbstractAsyncContextManager[T]],
) -> Callable[Concatenate["RolloutStore", P], AbstractContextManager[T]]:
    @contextmanager
    def call(self: "RolloutStore", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        manager = method(self._store, *args, **kwargs)
        value = self._loop.wait(manager.__aenter__())
        try:
            yield value
        except BaseException as error:
            self._loop.wait(manager.__aexit__(type(error), error, error.__traceback__))
            raise
        self._loop.wait(manager.__aexit__(None, None, None))

    functools.update_wrapper(call, method)
    return call


class RolloutStore:
    """Jobs, tasks and rollouts on a Rollyard server. It is safe to share between threads, and works in a notebook.

    Wherever a method takes `job`, it is a job's id, or a name, which means the newest job of that name.
    A store with a `namespace` finds, lists and creates jobs there. Without one, a name that several have is refused.
    Every failure is a `RollyardError`. Use the store in `with`, or `close` it.
    """

    def __init__(self, store: AsyncRolloutStore) -> None:
        self._store = store
        self._loop = LoopThread()
        try:
            self._loop.wait(store.__aenter__())
        except BaseException:
            self.close()
            raise

    @classmethod
    def connect(
        cls, url: str, *, key: str | None = None, patience: float = DEFAULT_PATIENCE, namespace: str | None = None
    ) -> Self:
        """Use the server at `url`.

        `key` defaults to $ROLLYARD_ADMIN_KEY, then to the file that $ROLLYARD_KEY_FILE names, and then, if `url` is a
        Kubernetes Service's, to the pod's own token.

        Once the server has answered, a call waits out an outage of up to `patience` seconds.
        """
        return cls(AsyncRolloutStore.connect(url, key=key, patience=patience, namespace=namespace))

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, namespace: str | None = None) -> Self:
        """Use the data directory at `path`, starting its server or attaching to the one that is running."""
        return cls(AsyncRolloutStore.open(path, namespace=namespace))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the store's sandboxes, and let go of the server. An embedded one stops when its last user has."""
        self._loop.close(self._store.close)

    def sandbox(self, image: str, **options: Unpack[SandboxOptions]) -> Sandbox:
        """Start a container of `image` to run commands in. Use it in `with`, or `close` it.

        It also ends when the store is closed, or soon after this process dies.
        """

        # On the store's loop, which is what keeps threads from racing.
        async def ask() -> PendingSandbox:
            return self._store.sandbox(image, **options)

        return self._loop.wait(ask()).__enter__()

    create_job = _blocking(AsyncRolloutStore.create_job)
    get_job = _blocking(AsyncRolloutStore.get_job)
    get_summary = _blocking(AsyncRolloutStore.get_summary)
    list_jobs = _blocking(AsyncRolloutStore.list_jobs)
    update_job = _blocking(AsyncRolloutStore.update_job)
    close_job = _blocking(AsyncRolloutStore.close_job)
    cancel_job = _blocking(AsyncRolloutStore.cancel_job)
    delete_job = _blocking(AsyncRolloutStore.delete_job)
    wait_for_job = _blocking(AsyncRolloutStore.wait_for_job)
    add_tasks = _blocking(AsyncRolloutStore.add_tasks)
    iter_rollouts = _iterating(AsyncRolloutStore.iter_rollouts)
    get_rollout_page = _blocking(AsyncRolloutStore.get_rollout_page)
    wait_for_rollouts = _blocking(AsyncRolloutStore.wait_for_rollouts)
    cancel_rollouts = _blocking(AsyncRolloutStore.cancel_rollouts)
    exclude_rollout = _blocking(AsyncRolloutStore.exclude_rollout)
    get_snapshot = _blocking(AsyncRolloutStore.get_snapshot)
    take_groups = _blocking(AsyncRolloutStore.take_groups)
    acknowledge = _blocking(AsyncRolloutStore.acknowledge)
    release = _blocking(AsyncRolloutStore.release)
    checkpoint = _blocking(AsyncRolloutStore.checkpoint)
    rewind = _blocking(AsyncRolloutStore.rewind)
    remove_consumer = _blocking(AsyncRolloutStore.remove_consumer)
    iter_results = _iterating(AsyncRolloutStore.iter_results)
    get_rollout = _blocking(AsyncRolloutStore.get_rollout)
    list_attempts = _blocking(AsyncRolloutStore.list_attempts)
    get_artifact = _blocking(AsyncRolloutStore.get_artifact)
    create_key = _blocking(AsyncRolloutStore.create_key)
    list_keys = _blocking(AsyncRolloutStore.list_keys)
    revoke_key = _blocking(AsyncRolloutStore.revoke_key)
    add_model = _blocking(AsyncRolloutStore.add_model)
    list_models = _blocking(AsyncRolloutStore.list_models)
    remove_model = _blocking(AsyncRolloutStore.remove_model)
    get_policy_version = _blocking(AsyncRolloutStore.get_policy_version)
    updating_weights = _entering(AsyncRolloutStore.updating_weights)
    running_here = _entering(AsyncRolloutStore.running_here)
