"""`fetch ROUTE FILE`: download what does not fit in the pod's own manifest, a big input or a transcript."""

import os
import signal
import sys
from pathlib import Path

from rollyard.worker.api import AttemptApi


def main(route: str, file: str) -> None:
    # A container's first process ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("the pod was stopped"))
    api = AttemptApi(os.environ["ROLLYARD_URL"], os.environ["ROLLYARD_TOKEN"])
    Path(file).write_bytes(api.request("GET", route))


if __name__ == "__main__":
    main(*sys.argv[1:])
