"""Ends this process when another rank has failed, whatever this one is doing or waiting for."""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

SILENCE_SECONDS = 60.0
"""A rank, or the store, that gives no sign of life for this long is taken for dead."""
STALL_SECONDS = 1800.0
"""A job in which no rank makes progress for this long is taken to hang."""

_BEAT_SECONDS = 1.0
_FAULT = "fault"
_ADVICE = "The same command again resumes from the last checkpoint."


class _Count:
    def __init__(self) -> None:
        self._value, self._since = 0, time.monotonic()

    def still_for(self, value: int) -> float:
        """The seconds for which the count has had this value."""
        if value != self._value:
            self._value, self._since = value, time.monotonic()
        return time.monotonic() - self._since


class Watchdog:
    """Each rank beats in the job's key-value store, and watches the next rank's beat.

    Ranks that wait for each other go on beating, so each also tells the store whenever
    `take_progress` says yes. The first fault goes into the store, where all ranks see it.
    """

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        silence: float = SILENCE_SECONDS,
        stall: float = STALL_SECONDS,
        take_progress: Callable[[], bool] = lambda: True,
    ) -> None:
        self._store = store
        self._rank = rank
        self._watched = (rank + 1) % size
        self._silence, self._stall = silence, stall
        self._take_progress = take_progress
        self._store_heard = time.monotonic()
        self._closed = threading.Event()
        # A call to a store whose host has vanished can block, so a second thread keeps the time.
        for work in (self._beat, self._watch_store):
            threading.Thread(target=work, daemon=True, name="minite-watchdog").start()

    def close(self) -> None:
        self._closed.set()

    def report(self, fault: str) -> str:
        """Tells all ranks of a fault. Returns the job's first, which may be an earlier one."""
        try:
            return self._store.compare_set(_FAULT, "", fault).decode()
        except RuntimeError:
            return fault

    def stop(self, fault: str) -> NoReturn:
        """Exits at once: an orderly exit would wait for collectives that can never end."""
        print(f"error: rank {self._rank} stops, because {fault}\n{_ADVICE}", file=sys.stderr)
        sys.stderr.flush()
        os._exit(1)

    def _beat(self) -> None:
        beats, progress = _Count(), _Count()
        while not self._closed.wait(_BEAT_SECONDS):
            try:
                self._store.add(f"beats/{self._rank}", 1)
                silent = beats.still_for(self._store.add(f"beats/{self._watched}", 0))
                stalled = progress.still_for(self._store.add("progress", self._take_progress()))
                fault = self._store.get(_FAULT).decode() if self._store.check([_FAULT]) else ""
            except RuntimeError:
                fault = "the job's store, on the host of rank 0, is gone"
            self._store_heard = time.monotonic()
            if not fault and silent > self._silence:
                fault = self.report(f"rank {self._watched} has been silent for {self._silence:g} s")
            if not fault and stalled > self._stall:
                fault = self.report(
                    f"no rank has made progress for {self._stall:g} s. If one pass takes so long, "
                    "raise MINITE_STALL_SECONDS."
                )
            if fault and not self._closed.is_set():
                self.stop(fault)

    def _watch_store(self) -> None:
        while not self._closed.wait(_BEAT_SECONDS):
            if time.monotonic() - self._store_heard > self._silence:
                self.stop(f"the host of rank 0 has been silent for {self._silence:g} s")
