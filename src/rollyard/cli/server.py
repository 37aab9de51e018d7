"""Which server a command talks to."""

import os
import shlex
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from rollyard.cli.defaults import DEFAULT_DATA_DIR
from rollyard.cli.output import note
from rollyard.client.asynchronous import AsyncRolloutStore
from rollyard.client.blocking import RolloutStore
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.spec import RolloutJob

PATIENCE = 60.0


@dataclass(frozen=True)
class Server:
    """A URL, a data directory, or else a cluster; and the namespace in which to find jobs there."""

    url: str | None = None
    data_dir: Path | None = None
    context: str | None = None
    namespace: str | None = None

    @classmethod
    def choose(
        cls,
        url: str | None = None,
        data_dir: Path | None = None,
        context: str | None = None,
        namespace: str | None = None,
        *,
        local: bool = False,
    ) -> Self:
        """Flags come first, then $ROLLYARD_URL, ./.rollyard and the kubeconfig. `local` rules the kubeconfig out."""
        given = [flag for flag in (url, data_dir, context) if flag is not None]
        if len(given) > 1:
            raise RollyardError("choose one server: --url, --data-dir, or a cluster with --context")
        if given or (namespace is not None and not local):
            if not given and os.environ.get("ROLLYARD_URL"):
                note("Using the kubeconfig's cluster, since --namespace was given. For ROLLYARD_URL, add --url.")
            return cls(url, data_dir, context, namespace)
        if url := os.environ.get("ROLLYARD_URL"):
            if local or DEFAULT_DATA_DIR.is_dir():
                note(f"Using {url}, from ROLLYARD_URL.")
            return cls(url=url, namespace=namespace)
        if local or DEFAULT_DATA_DIR.is_dir():
            if not local and _has_kubeconfig():
                note(f"Using ./{DEFAULT_DATA_DIR}. For the cluster, pass --context or --namespace.")
            return cls(data_dir=DEFAULT_DATA_DIR, namespace=namespace)
        if not _has_kubeconfig():
            raise RollyardError(f"there is no ./{DEFAULT_DATA_DIR} and no kubeconfig; pass --data-dir or --url")
        return cls()

    @property
    def is_cluster(self) -> bool:
        return self.url is None and self.data_dir is None

    @property
    def exists(self) -> bool:
        """False for a data directory that has yet to be made."""
        return self.data_dir is None or (self.data_dir / "server.json").is_file()

    def in_namespace(self, namespace: str | None) -> Self:
        return replace(self, namespace=namespace)

    def for_manifest(self, manifest: RolloutJob) -> Self:
        """In the job file's namespace, if it has one."""
        own = manifest.metadata.namespace
        if own and self.namespace and own != self.namespace:
            raise RollyardError(f"the job file says namespace {own}, and --namespace says {self.namespace}")
        return self.in_namespace(self.namespace or own or None)

    def command(self, *words: object) -> str:
        """A `rollyard` command line for this server, ready to paste."""
        flags = {"--url": self.url, "--data-dir": self.data_dir, "--context": self.context, "-n": self.namespace}
        line = ["rollyard", *words]
        for flag, value in flags.items():
            if value is not None:
                line += [flag, value]
        return shlex.join(map(str, line))

    def locate(self, *, create: bool = False) -> AbstractContextManager[tuple[str, str | None]]:
        """The server's URL and key. Only with `create` is a new data directory made."""
        if self.url is not None:
            return nullcontext((self.url, os.environ.get("ROLLYARD_ADMIN_KEY")))
        if self.data_dir is None:
            from rollyard.kube.discovery import cluster_server

            return cluster_server(self.context, self.namespace)
        from rollyard.local.embedded import embedded_server

        if not create and not self.exists:
            raise RollyardError(f"there is no data directory at {self.data_dir}; `rollyard run` makes one")
        return embedded_server(self.data_dir)

    def wait_for_operator(self, name: str) -> None:
        """So that a command can follow `kubectl apply` at once."""
        if self.is_cluster:
            from rollyard.kube.resources import wait_for_operator

            wait_for_operator(name, self.context, self.namespace)

    def client(self, url: str, key: str | None, patience: float = PATIENCE) -> AsyncRolloutStore:
        """For the server that `locate` found. A data directory's client can tell a death from an outage."""
        if self.data_dir:
            return AsyncRolloutStore.open(self.data_dir, namespace=self.namespace)
        return AsyncRolloutStore.connect(url, key=key, patience=patience, namespace=self.namespace)

    @contextmanager
    def store(self, *, create: bool = False) -> Iterator[RolloutStore]:
        with self.locate(create=create) as (url, key), RolloutStore(self.client(url, key)) as store:
            yield store


def _has_kubeconfig() -> bool:
    files = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    return any(Path(file).expanduser().is_file() for file in files)
