"""`artifacts fetch FOLDER NAME...` before a verifier, and `artifacts collect FOLDER SIGNAL NAME...` beside an agent."""

import os
import signal
import sys
import time
from pathlib import Path

from rollyard.worker.artifacts import download, upload

_POLL_SECONDS = 0.1


def main(action: str, folder: str, *rest: str) -> None:
    url, token = os.environ["ROLLYARD_URL"], os.environ["ROLLYARD_TOKEN"]
    # A container's first process ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("the pod was stopped"))
    if action == "fetch":
        download(url, token, folder, list(rest))
        return
    go, *names = rest
    while not Path(go).read_bytes():
        time.sleep(_POLL_SECONDS)
    if problem := upload(url, token, folder, names):
        Path("/dev/termination-log").write_text(problem)


if __name__ == "__main__":
    main(*sys.argv[1:])
