"""python -m rollyard.devmodel NAME. A failure to start is the last line on stderr, with exit code 2."""

import argparse
import contextlib
import os
import socket
import sys

from rollyard.devmodel.engine import Engine
from rollyard.devmodel.serving import create_server
from rollyard.devmodel.stub import stub_engine
from rollyard.local.network import listen, url_of
from rollyard.schemas.errors import RollyardError


def _load(name: str) -> Engine:
    if name == "stub":
        return stub_engine()
    # Agents share these cores, and torch's threads would otherwise spin while they wait for one another.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        from rollyard.devmodel.huggingface import load_engine
    except ImportError as error:
        raise RollyardError(
            f"Serving {name} needs the `model` extra ({error}). Run `pip install '.[model]'` in Rollyard's checkout, "
            "or use the model `stub`, which needs nothing."
        ) from error
    return load_engine(name)


def main() -> int:
    parser = argparse.ArgumentParser("python -m rollyard.devmodel", description="Serve a model for development.")
    parser.add_argument("name", metavar="NAME", help="stub, a Hugging Face model id, or a model's folder")
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--port", type=int, default=8000, help="default: %(default)s; 0 takes a free one")
    where.add_argument("--fd", type=int, help="an inherited listening socket")
    args = parser.parse_args()
    try:
        listener = listen(args.host, args.port) if args.fd is None else socket.socket(fileno=args.fd)
        engine = _load(args.name)
    except RollyardError as error:
        print(" ".join(str(error).split()), file=sys.stderr)
        return 2
    what = "the stub (fixed rules, not a language model)" if args.name == "stub" else args.name
    print(f"Serving {what} at {url_of(listener)}/v1", file=sys.stderr, flush=True)
    create_server(engine).run([listener])
    return 0


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(main())
