"""The key that a browser holds. It can only read, so a link that leaks does not give away the key it came from."""

import hmac


def viewer_key(key: str) -> str:
    return "view-" + hmac.digest(key.encode(), b"dashboard", "sha256")[:20].hex()
