"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

JobFile = Annotated[Path, Argument(metavar="JOB.yaml", help="A file that holds a RolloutJob.")]
JobName = Annotated[
    str, Argument(metavar="JOB", help="A job's id, or a name, meaning the newest of that name in the namespace.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Host = Annotated[str, Option(help="The address to listen on.")]
Url = Annotated[
    str | None,
    Option(
        "--url",
        help="A running server; its key is $ROLLYARD_ADMIN_KEY, or in $ROLLYARD_KEY_FILE. Default: $ROLLYARD_URL.",
    ),
]
DataDir = Annotated[Path | None, Option("--data-dir", help="A data directory on this machine. Default: ./.rollyard.")]
_Context = Annotated[str | None, Option("--context", help="A kubeconfig context whose cluster runs Rollyard.")]
_Namespace = Annotated[
    str | None,
    Option("--namespace", "-n", help="The job's namespace: a cluster's, unless --url or --data-dir is given."),
]

_SERVER_OPTIONS = {"url": Url, "data_dir": DataDir, "context": _Context, "namespace": _Namespace}


def with_server(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options that choose a server, and passes the choice as its first argument."""

    @functools.wraps(command)
    def call(**arguments: Any) -> None:
        from rollyard.cli.server import Server

        server = Server.choose(**{name: arguments.pop(name) for name in _SERVER_OPTIONS})
        command(server, **arguments)

    _, *own = inspect.signature(command).parameters.values()
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _SERVER_OPTIONS.items()
    ]
    call.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *shared]}
    return call
