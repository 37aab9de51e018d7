"""The `rollyard` command."""

import os
import signal
import sys
import warnings
from typing import NoReturn

import typer

from rollyard.cli.app import app
from rollyard.cli.output import note

_ERROR = 2


def main() -> NoReturn:
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
    # Being told to stop unwinds as Ctrl-C does, so that whatever was started is stopped.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) == signal.SIG_DFL:
            signal.signal(stop, signal.default_int_handler)
    try:
        code = app(args=sys.argv[1:] or ["--help"], prog_name="rollyard", standalone_mode=False)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 128 + signal.SIGPIPE
    except typer.TyperException as error:
        note(f"error: {error.format_message()} (see --help)")
        code = _ERROR
    except Exception as error:
        from rollyard.schemas.errors import RollyardError

        if not isinstance(error, RollyardError | OSError):
            raise
        note(f"error: {error}")
        code = _ERROR
    sys.exit(code)
