"""What `helm test` runs: the server is ready, takes the admin key, and refuses a caller without it."""

import os
import sys
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def expect(wanted: int, what: str, path: str, headers: dict[str, str]) -> None:
    url = os.environ["ROLLYARD_URL"] + path
    try:
        status = urlopen(Request(url, headers=headers), timeout=20).status
    except HTTPError as error:
        status = error.code
    except OSError as error:
        sys.exit(f"FAILED: {what}: {url} did not answer ({error}). Look at the server's and Redis's pods.")
    if status != wanted:
        sys.exit(f"FAILED: {what}: {url} answered {status}, not {wanted}. Read the server's log.")
    print(f"ok: {what}")


expect(200, "the server is ready", "/readyz", {})
expect(200, "the admin key works", "/v1/jobs", {"Authorization": f"Bearer {os.environ['ROLLYARD_ADMIN_KEY']}"})
expect(401, "a caller without a key is refused", "/v1/jobs", {})
