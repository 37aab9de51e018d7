"""`rollyard model`, and the model of a `rollyard run`."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from rollyard.cli.output import note, report, say_json, say_table
from rollyard.cli.server import Server
from rollyard.client.blocking import RolloutStore
from rollyard.schemas.errors import RollyardError, explain
from rollyard.schemas.registry import Model
from rollyard.schemas.spec import JobSpec

_CONNECT_SECONDS = 5
# Shown only if a model has one.
_OPTIONAL_COLUMNS = ("NAMESPACE", "ADAPTER", "TOKENIZER", "ROUTED EXPERTS")
_HOW = "pass --model-url URL, or --local-model NAME (`stub` needs no download)"


def checked(**fields: Any) -> Model:
    try:
        return Model(**fields)
    except ValidationError as error:
        raise RollyardError(f"the model's {explain(error.errors())}") from None


def as_the_server_finds(tokenizer: str | None) -> str | None:
    """A folder by its absolute path, since the server has a working directory of its own."""
    if tokenizer and (folder := Path(tokenizer).expanduser()).is_dir():
        return str(folder.absolute())
    return tokenizer


def add(server: Server, model: Model, check: bool, as_json: bool) -> None:
    with server.store(create=True) as store:
        store.add_model(model.model_copy(update={"namespace": server.namespace}), check=check)
        # The server decides whose it is.
        model = next((listed for listed in store.list_models() if listed.name == model.name), model)
    where = f" in namespace {model.namespace}" if model.namespace else ""
    report(as_json, _shown(model), f"Registered model {model.name}{where} at {', '.join(model.endpoints)}.")


def list_models(server: Server, as_json: bool) -> None:
    with server.store() as store:
        models = store.list_models()
    if as_json:
        say_json([_shown(model) for model in models])
    elif models:
        rows = [_row(model) for model in models]
        shown = [title for title in rows[0] if title not in _OPTIONAL_COLUMNS or any(row[title] for row in rows)]
        say_table([shown, *([row[title] or "-" for title in shown] for row in rows)])
    else:
        note("No models.")


def _row(model: Model) -> dict[str, str | None]:
    return {
        "NAME": model.name,
        "NAMESPACE": model.namespace,
        "ENGINE": model.engine,
        "SERVED NAME": model.served_name,
        "ADAPTER": model.adapter,
        "TOKENIZER": model.tokenizer,
        "ROUTED EXPERTS": "yes" if model.routed_experts else None,
        "ENDPOINTS": " ".join(model.endpoints),
    }


def _shown(model: Model) -> dict[str, Any]:
    return model.model_dump(mode="json", exclude={"api_key"})


@dataclass(frozen=True)
class ModelFlags:
    """What `rollyard run` was told of the job's model."""

    local: str | None
    url: str | None
    engine: str | None
    tokenizer: str | None
    adapter: str | None

    def check(self, spec: JobSpec) -> None:
        if self.local and self.url:
            raise RollyardError("pass one of --local-model and --model-url, not both")
        if self.engine and not self.url:
            raise RollyardError("--engine describes --model-url, which is missing")
        if self.adapter and not self.url:
            raise RollyardError("--adapter describes --model-url, which is missing")
        if self.tokenizer and not (self.local or self.url):
            raise RollyardError("--tokenizer describes --model-url or --local-model; pass one of them")
        if not spec.model_names and (self.local or self.url):
            raise RollyardError("the job uses no model; add `model: {name: policy}` to its spec, or drop the flag")
        if self.url:
            self._at(spec.model_names[0], self.url)

    @contextmanager
    def provide(
        self, server: Server, store: RolloutStore, spec: JobSpec, *, awaits_trainer: bool = False
    ) -> Iterator[None]:
        """While entered, the job's models are registered and were seen to answer. The flags describe its first.

        With `awaits_trainer` and no flag, the policy is left for a trainer to register once its engines are up.
        `server` is in the job's namespace. A model of that namespace stays its own, and a new one is the store's.
        """
        listed = store.list_models(namespace=server.namespace) if spec.model_names else []
        registered = {model.name: model for model in listed}
        with ExitStack() as held:
            first = None
            names = spec.model_names
            if awaits_trainer and spec.model and not (self.local or self.url):
                names = [name for name in names if name != spec.model.name]
                if spec.model.name not in registered:
                    note(f"The model {spec.model.name} is not registered. No attempt starts until a trainer adds it.")
            for name in names:
                if first is None:
                    first = self._provide_first(server, store, name, registered.get(name), held)
                elif name in registered:
                    _check_reachable(server, registered[name], f"run `{server.command('model', 'add', name, 'URL')}`")
                elif self.local or self.url:
                    note(f"The model {name} is not registered, so {first.name}'s server stands in for it in this run.")
                    held.enter_context(_registered(store, _stand_in(first, name)))
                else:
                    add = server.command("model", "add", name, "URL")
                    raise RollyardError(f"the job's model {name!r} is not registered; run `{add}`")
            yield

    def _provide_first(
        self, server: Server, store: RolloutStore, name: str, current: Model | None, held: ExitStack
    ) -> Model:
        owner = current.namespace if current else None
        if self.local:
            _check_replaceable(server, store, current)
            url = held.enter_context(_served(self.local, server.data_dir))
            return held.enter_context(_registered(store, self._at(name, url, owner)))
        if not self.url:
            if current is None:
                raise RollyardError(f"the job's model {name!r} is not registered; {_HOW}")
            _check_reachable(server, current, _HOW)
            return current
        model = self._at(name, self.url, owner)
        if current and current.endpoints == model.endpoints:
            _check_reachable(server, current, _HOW)
            model = checked(**current.model_dump(by_alias=False) | self._given())
            if (model.tokenizer, model.adapter) != (current.tokenizer, current.adapter):
                _check_replaceable(server, store, current)
        else:
            _check_replaceable(server, store, current)
        if model != current:
            store.add_model(model)
        return model

    def _at(self, name: str, url: str, namespace: str | None = None) -> Model:
        return checked(name=name, namespace=namespace, endpoints=[url], **self._given())

    def _given(self) -> dict[str, str]:
        fields = {"engine": self.engine, "tokenizer": as_the_server_finds(self.tokenizer), "adapter": self.adapter}
        return {name: value for name, value in fields.items() if value}


def _stand_in(model: Model, name: str) -> Model:
    return model.model_copy(update={"name": name, "adapter": None, "routed_experts": False})


@contextmanager
def _registered(store: RolloutStore, model: Model) -> Iterator[Model]:
    store.add_model(model)
    try:
        yield model
    finally:
        with suppress(RollyardError):
            store.remove_model(model.name, namespace=model.namespace)


@contextmanager
def _served(name: str, data_dir: Path | None) -> Iterator[str]:
    from rollyard.local.model import local_model

    note(f"Starting the model {name}...")
    with TemporaryDirectory(prefix="rollyard-") as scratch, local_model(name, data_dir or Path(scratch)) as url:
        yield url


def _check_replaceable(server: Server, store: RolloutStore, current: Model | None) -> None:
    """Replacing a model that others use would send their calls to a different one, unnoticed."""
    if current is None:
        return
    where = f"the model {current.name!r} is already registered at {', '.join(current.endpoints)}"
    if server.url is not None:
        cure = server.command("model", "remove", current.name)
        if server.namespace and not current.namespace:
            cure = server.command("model", "add", current.name, "URL")
            raise RollyardError(f"{where}; drop the flag, and to give the namespace its own, first run `{cure}`")
        raise RollyardError(f"{where}; drop the flag to use it, or first run `{cure}`")
    for other in store.list_jobs():
        uses_it = current.name in other.spec.model_names and current.namespace in (None, other.namespace)
        if uses_it and other.counts.running and any(map(_answers, current.endpoints)):
            raise RollyardError(f"{where}, and job {other.name} is using it; wait, or pass another --data-dir")


def _check_reachable(server: Server, model: Model, cure: str) -> None:
    # What a server elsewhere can reach cannot be told from here.
    here = server.url is None or urlsplit(server.url).hostname in ("localhost", "127.0.0.1", "::1")
    if here and not any(map(_answers, model.endpoints)):
        raise RollyardError(
            f"cannot reach the model {model.name!r} at {', '.join(model.endpoints)}; start it, or {cure}"
        )


def _answers(url: str) -> bool:
    parts = urlsplit(url)
    address = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
    with suppress(OSError), socket.create_connection(address, _CONNECT_SECONDS):
        return True
    return False
