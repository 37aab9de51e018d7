"""Agent Lightning, the nearest peer: installing it in an environment of its own, and running its programs."""

import json
import os
import secrets
import shutil
import subprocess
import tempfile
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import BUILD, accepts, background, free_port, run, say, wait_until
from rollyard.schemas.errors import RollyardError

VERSION = "1.0.2"
NAME = f"Agent Lightning {VERSION}"
_HOME = BUILD / f"agentlightning-{VERSION}"
_PYTHON = _HOME / "bin/python"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def install() -> None:
    """Install the peer with its required dependencies and no extras, unless that is done."""
    done = _HOME / "installed"
    if done.exists():
        return
    say(f"Installing {NAME} in {_HOME}")
    shutil.rmtree(_HOME, ignore_errors=True)
    BUILD.mkdir(parents=True, exist_ok=True)
    if shutil.which("micromamba"):
        run("micromamba", "create", "--yes", "--prefix", _HOME, "--channel", "conda-forge", "python=3.12", "pip")
    elif shutil.which("uv"):
        run("uv", "venv", "--seed", "--python", "3.12", _HOME)
    else:
        raise RollyardError(f"{NAME} needs Python 3.12: install micromamba or uv, which can supply it")
    run(_PYTHON, "-m", "pip", "install", f"agentlightning=={VERSION}")
    done.touch()


@dataclass
class Program:
    process: subprocess.Popen[str]
    log: Path

    def wait_until(self, check: Callable[[], bool], what: str, *, every: float = 0.25) -> None:
        def while_alive() -> bool:
            if self.process.poll() is not None:
                raise RollyardError(f"{NAME}'s {self.log.stem} exited:\n{self.log.read_text()[-3000:]}")
            return check()

        wait_until(while_alive, f"{NAME}'s {self.log.stem} to {what}", every=every)


@dataclass
class Server:
    program: Program
    url: str
    key: str

    def call(self, route: str, body: Any = None) -> Any:
        """GET the route, or POST `body` to it."""
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        with _DIRECT.open(urllib.request.Request(self.url + route, data, headers), timeout=120) as reply:
            return json.load(reply)


@contextmanager
def server(*settings: str, host: str = "127.0.0.1") -> Iterator[Server]:
    """A new server on a free port. A setting is the peer's own `name=value`, such as `default_proxy.model_name=M`."""
    port = free_port(host)
    key = f"key{secrets.token_hex(16)}"
    with _start("server", f"host={host}", f"port={port}", f"key={key}", *settings) as program:
        program.wait_until(lambda: accepts(host, port), "start")
        yield Server(program, f"http://{host}:{port}", key)


@contextmanager
def controller(of: Server, *settings: str, python_path: Path | None = None) -> Iterator[Program]:
    """A controller that has begun to poll the server, so that its own start is not timed."""
    address = f"agl_server.url={of.url}", f"agl_server.key={of.key}"
    with _start("controller", *address, *settings, python_path=python_path) as program:
        program.wait_until(lambda: "GET /api/rollouts?" in of.program.log.read_text(), "start")
        yield program


@contextmanager
def _start(name: str, *settings: str, python_path: Path | None = None) -> Iterator[Program]:
    # Its calls must go direct, and it may cache bytecode as our image does.
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy") and not k.startswith("PYTHON")}
    if python_path:
        env["PYTHONPATH"] = str(python_path)
    command: list[str | Path] = [_PYTHON, "-m", f"agentlightning.{name}", *settings]
    # It writes an `outputs` folder where it runs.
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, f"{name}.log")
        with log.open("w") as output, background(command, cwd=folder, env=env, stdout=output, stderr=output) as process:
            yield Program(process, log)
