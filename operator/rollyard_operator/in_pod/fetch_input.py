"""`fetch_input FILE`: download an input that is too big for the pod's own manifest."""

import http.client
import os
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

_PATIENCE_SECONDS = 600


def main(file: str) -> None:
    url = os.environ["ROLLYARD_URL"] + "/v1/attempt/input"
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {os.environ['ROLLYARD_TOKEN']}"})
    # A cluster may inject proxy variables, but the server is inside it.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            with opener.open(request, timeout=60) as response:
                Path(file).write_bytes(response.read())
            return
        except (OSError, http.client.HTTPException) as error:
            refused = isinstance(error, urllib.error.HTTPError) and error.code < 500
            if refused or time.monotonic() > give_up_at:
                sys.exit(f"cannot fetch the task from {url}: {error}")
        time.sleep(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
