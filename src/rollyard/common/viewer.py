"""The key that a browser holds. It can only read, so a link that leaks does not give away the key it came from."""

import hmac

VIEWER_PREFIX = "view-"
TEAM_KEY_PREFIX = "ryk-"
ONLY_READ_HEADER = "x-rollyard-only-read"
"""Lowers a caller's rights to reading. It is for a browser's requests that go on under another key."""


def viewer_key(key: str) -> str:
    # The server finds a team's key by the id that comes before its dot.
    team_key_id = key.partition(".")[0] + "." if key.startswith(TEAM_KEY_PREFIX) else ""
    return VIEWER_PREFIX + team_key_id + hmac.digest(key.encode(), b"dashboard", "sha256")[:20].hex()
