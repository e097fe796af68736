"""Ctrl-C and SIGTERM, put off until the weights and the logs are in step with each other."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self


class Stopped(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


class StopSignals:
    """Raises Stopped only inside `interruptible`. A second Ctrl-C ends the process at once."""

    def __init__(self) -> None:
        self._pending: int | None = None
        self._interruptible = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For work that changes nothing that a checkpoint holds."""
        self._interruptible = True
        try:
            if self._pending is not None:
                raise Stopped(self._pending)
            yield
        finally:
            self._interruptible = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        self._pending = number
        if self._interruptible:
            self._interruptible = False
            raise Stopped(number)
