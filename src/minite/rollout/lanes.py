"""Runs users' tools and environments beside the engine, under a time limit."""

import asyncio
import functools
import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

Call = Callable[[], Any]


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None
    timed_out: bool = False


_LATE = Outcome(timed_out=True)


class _Thread:
    """A daemon, since a thread cannot be stopped and must not keep the process from ending."""

    def __init__(self, lane: int, seconds: float, replies: SimpleQueue[Any]) -> None:
        self.calls: SimpleQueue[Call | None] = SimpleQueue()
        self.kept: dict[Any, Any] = {}
        threading.Thread(target=self._serve, args=(lane, seconds, replies), daemon=True).start()

    def _serve(self, lane: int, seconds: float, replies: SimpleQueue[Any]) -> None:
        while (call := self.calls.get()) is not None:
            replies.put((lane, self, _run(call, seconds)))
        self.kept.clear()


class Lanes:
    """Each lane is a thread that runs one call at a time.

    An environment stays in its lane, because some things, such as SQLite, work only in the thread
    that made them. All coroutines share one event loop, to which their clients may be bound.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._threads: dict[int, _Thread] = {}
        self._deadlines: dict[int, float] = {}  # In order, as all calls have the same limit.
        self._replies: SimpleQueue[tuple[int, _Thread, Outcome]] = SimpleQueue()
        _event_loop()

    @property
    def busy(self) -> bool:
        return bool(self._deadlines)

    def kept(self, lane: int) -> dict[Any, Any]:
        """For things to use again. A call that runs late may still change them, so it ends that."""
        return self._thread(lane).kept

    def start(self, lane: int, call: Call) -> None:
        self._thread(lane).calls.put(call)
        self._deadlines[lane] = time.monotonic() + self.seconds

    def finished(self, wait: bool) -> list[tuple[int, Outcome]]:
        """The calls that have ended or run late. With `wait`, at least one, if any is running."""
        ended: list[tuple[int, Outcome]] = []
        while self._deadlines:
            lane, deadline = next(iter(self._deadlines.items()))
            left = deadline - time.monotonic()
            try:
                seconds = max(left, 0) if wait and not ended else 0
                lane, thread, outcome = self._replies.get(timeout=seconds)
                if thread is not self._threads.get(lane):
                    continue
            except Empty:
                if time.monotonic() < deadline:
                    if ended or not wait:
                        break
                    continue
                outcome = _LATE
            del self._deadlines[lane]
            if outcome.timed_out:
                self._threads.pop(lane).calls.put(None)
            ended.append((lane, outcome))
        return ended

    def close(self) -> None:
        """Gives up every thread. Later calls get new ones."""
        self._deadlines.clear()
        while self._threads:
            self._threads.popitem()[1].calls.put(None)

    def _thread(self, lane: int) -> _Thread:
        if lane not in self._threads:
            self._threads[lane] = _Thread(lane, self.seconds, self._replies)
        return self._threads[lane]


def _run(call: Call, seconds: float) -> Outcome:
    """Timed here too, or a late result would count whenever the engine had been busy as long."""
    deadline = time.monotonic() + seconds
    try:
        value = call()
        if inspect.isawaitable(value):
            waiting = _awaited(value, deadline - time.monotonic())
            outcome = asyncio.run_coroutine_threadsafe(waiting, _event_loop()).result()
        else:
            outcome = Outcome(value)
    except BaseException as error:
        outcome = Outcome(error=error)
    return outcome if time.monotonic() < deadline else _LATE


async def _awaited(value: Awaitable[Any], seconds: float) -> Outcome:
    try:
        async with asyncio.timeout(seconds):
            return Outcome(await value)
    except BaseException as error:  # SystemExit would end the loop for all.
        return Outcome(error=error)


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
