"""Ctrl-C and SIGTERM, put off until the weights and the logs are in step with each other."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

from minite.distributed.ranks import Ranks

# Time to finish an update and save a large model. A run that takes longer is stuck.
GRACE_SECONDS = 600


class Stopped(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


class StopSignals:
    """Raises Stopped only inside `interruptible`. A second Ctrl-C ends the process at once, and
    so does the end of the grace that SIGTERM gives.

    Several ranks must all stop at the same place, so they do so only as they enter such a block.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._pending: int | None = None
        self._interruptible = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *error: object) -> None:
        if signal.SIGALRM in self._previous:
            signal.alarm(0)
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For work that changes nothing that a checkpoint holds."""
        self._interruptible = self._ranks.size == 1
        try:
            if pending := next(filter(None, self._ranks.gather(self._pending)), None):
                raise Stopped(pending)
            yield
        finally:
            self._interruptible = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if number == signal.SIGTERM and signal.SIGALRM not in self._previous:
            # Without a handler the kernel ends the process, whatever it is waiting for.
            self._previous[signal.SIGALRM] = signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(GRACE_SECONDS)
        self._pending = number
        if self._interruptible:
            self._interruptible = False
            raise Stopped(number)
