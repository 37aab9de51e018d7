"""Steps on their way to the server."""

import threading
from collections import deque
from collections.abc import Callable

from rollyard.worker.api import RefusedError

_BATCH_BYTES = 1 << 20
_DELAY_SECONDS = 0.5


class StepBuffer:
    """Sends steps in order and in batches. Only `flush` waits."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self.used = False
        self.problem: str | None = None
        self._send = send
        self._steps: deque[bytes] = deque()
        self._batches = 0
        self._timer: threading.Timer | None = None
        self._sending = threading.Lock()

    @property
    def pending(self) -> bool:
        return bool(self._steps) or self._sending.locked()

    def add(self, step: bytes) -> None:
        self.used = True
        self._steps.append(step)
        if not self._timer:
            timer = self._timer = threading.Timer(_DELAY_SECONDS, self.flush)
            timer.daemon = True
            timer.start()

    def flush(self) -> None:
        with self._sending:
            timer, self._timer = self._timer, None
            if timer:
                timer.cancel()
            # Only what is here now: a session that was given up on may never stop adding.
            steps = deque(self._steps.popleft() for _ in range(len(self._steps)))
            while steps:
                batch = [steps.popleft()]
                size = len(batch[0])
                while steps and (size := size + len(steps[0])) <= _BATCH_BYTES:
                    batch.append(steps.popleft())
                self._batches += 1
                try:
                    self._send(b'{"id":"run_agent %d","steps":[%b]}' % (self._batches, b",".join(batch)))
                except RefusedError as error:
                    self.problem = self.problem or f"a recorded step was not kept: {error}"
