"""One timeout over several long polls."""

import math
import time

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.runner import MAX_WAIT_SECONDS


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._at = time.monotonic() + (math.inf if timeout is None else timeout)

    @property
    def wait_seconds(self) -> float:
        """How long the next request may wait."""
        return min(MAX_WAIT_SECONDS, max(0, self._at - time.monotonic()))

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._at

    def error(self, missing: str) -> RollyardError:
        return RollyardError(f"after {self._timeout} s, {missing}", ErrorCode.TIMEOUT)
