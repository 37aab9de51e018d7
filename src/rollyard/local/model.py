"""A development model server that lives as long as its user."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rollyard.local.children import Program, failure, owned, python_module
from rollyard.local.network import answers, listen, url_of
from rollyard.schemas.errors import RollyardError


@contextmanager
def local_model(name: str, log_dir: Path) -> Iterator[str]:
    """The model's base URL, ending in /v1, once it has loaded. There is no deadline: a download takes what it takes."""
    log = log_dir / "model.log"
    with ExitStack() as held:
        with listen() as listener:
            url = url_of(listener)
            descriptor = listener.fileno()
            command = python_module("rollyard.devmodel", name, "--fd", str(descriptor))
            try:
                log_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
                process = held.enter_context(owned(Program(command, files=[descriptor], grace_seconds=2), log))
            except OSError as error:
                raise RollyardError(f"cannot start the model {name} with its log in {log_dir}: {error}") from None
        while not answers(url, "/health"):
            if process.returncode is not None:
                raise failure(f"the model {name} did not start", log)
            time.sleep(0.05)
        yield f"{url}/v1"
