"""Hands calls of one reward function to worker processes, and ends those that take too long."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

from minite.rewards.answers import Answer
from minite.rewards.functions import Traits
from minite.rewards.scores import Score
from minite.support.errors import InputError
from minite.support.terminal import named

LEAST_IMPORT_SECONDS = 30.0
# A process costs more to start than a quick function takes for a whole step.
_GROW_AFTER_SECONDS = 0.5

_Key = tuple[int, ...]


class Setup(NamedTuple):
    name: str
    settings: dict[str, Any]
    seconds: float
    retries: int


class _Worker:
    """A process that first loads the function, and then answers one call at a time."""

    def __init__(self, folder: str) -> None:
        self.connection, theirs = Pipe()
        package_root = str(Path(__file__).parents[2])
        python_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), package_root]))
        arguments = [str(theirs.fileno()), str(os.getpid())]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "minite.rewards.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,  # What a function prints must not spoil --json.
                cwd=folder,
                env=os.environ | {"PYTHONPATH": python_path},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the trainer's to handle.
            )
        self.deadline: float | None = None
        """None while it is idle."""
        self.call: _Key | None = None
        """None while it loads."""

    def send(self, request: Any, seconds: float) -> None:
        with contextlib.suppress(ConnectionError):  # Reading the reply tells that it has ended.
            self.connection.send(request)
        self.deadline = time.monotonic() + seconds

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.connection.close()


class Pool:
    """Up to `size` workers. All but the first start only once calls have to wait."""

    def __init__(self, setup: Setup, size: int) -> None:
        self._setup, self._size = setup, size
        self._folder = os.getcwd()
        self._is_math = setup.name == "math"  # Its workers limit their own CPU time and memory.
        self._import_seconds = max(setup.seconds, LEAST_IMPORT_SECONDS)
        self._workers: list[_Worker] = []
        self._traits: Traits | None = None
        self._calls: dict[_Key, list[Answer]] = {}
        self._waiting: deque[_Key] = deque()
        self._replies: dict[_Key, list[Score] | None] = {}
        self.run([])

    @property
    def traits(self) -> Traits:
        assert self._traits is not None
        return self._traits

    def begin(self, calls: Sequence[list[Answer]]) -> None:
        """Gets on with these and earlier calls, without waiting. `run` takes up their replies."""
        self._queue(calls)
        if len(self._replies) < len(self._calls):
            with self._closing_on_failure():
                self._hand_out(least_workers=1)
                self._replies |= self._collect(until=0)
                self._hand_out(least_workers=1)

    def run(self, calls: Sequence[list[Answer]]) -> list[list[Score] | None]:
        """Each call's scores, or None if it ran into a limit."""
        self._queue(calls)
        grow_at = time.monotonic() + _GROW_AFTER_SECONDS
        with self._closing_on_failure():
            while (left := len(self._calls) - len(self._replies)) or self._traits is None:
                may_grow = time.monotonic() >= grow_at
                self._hand_out(max(1, min(self._size, left) * may_grow))
                self._replies |= self._collect(math.inf if may_grow else grow_at)
        replies, self._calls, self._replies = self._replies, {}, {}
        return [replies[_key(call)] for call in calls]

    def close(self) -> None:
        self._calls, self._replies = {}, {}
        self._waiting.clear()
        while self._workers:
            self._workers.pop().kill()

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # A reply that is still to come would answer the next request.
            self.close()
            raise

    def _queue(self, calls: Sequence[list[Answer]]) -> None:
        for call in calls:
            if (key := _key(call)) not in self._calls:
                self._calls[key] = call
                self._waiting.append(key)

    def _hand_out(self, least_workers: int) -> None:
        for worker in self._workers:
            if worker.deadline is None and self._waiting:
                worker.call = self._waiting.popleft()
                seconds = math.inf if self._is_math else self._setup.seconds
                worker.send(self._calls[worker.call], seconds)
        while len(self._workers) < least_workers:
            self._start_worker()

    def _start_worker(self) -> None:
        self._workers.append(_Worker(self._folder))
        seconds = math.inf if self._is_math else self._import_seconds
        self._workers[-1].send(([*sys.path, self._folder], self._setup), seconds)

    def _collect(self, until: float) -> dict[_Key, list[Score] | None]:
        """Waits for the next reply or deadline, and returns the calls that have ended."""
        deadlines = {w: w.deadline for w in self._workers if w.deadline is not None}
        seconds = min(until, *deadlines.values()) - time.monotonic()
        wait([w.connection for w in deadlines], None if seconds == math.inf else max(seconds, 0))
        ended = {}
        for worker, deadline in deadlines.items():
            has_replied = worker.connection.poll()
            if not has_replied and time.monotonic() < deadline:
                continue
            reply = self._receive(worker) if has_replied else None
            worker.deadline = None
            if worker.call is None:
                self._check_loaded(reply)
                continue
            ended[worker.call] = reply
            if reply is None:
                self._workers.remove(worker)
                worker.kill()
        return ended

    def _receive(self, worker: _Worker) -> Any:
        try:
            reply = worker.connection.recv()
        except (EOFError, ConnectionError):
            status = worker.process.wait()
            if self._is_math and worker.call is not None:
                return None
            cause = " It was killed, perhaps for lack of memory." * (status == -signal.SIGKILL)
            reply = InputError(
                f"the reward {self._setup.name} ended its process, with status {status}.{cause}"
            )
        if isinstance(reply, InputError):
            raise reply
        return reply

    def _check_loaded(self, traits: Traits | None) -> None:
        name = self._setup.name
        if traits is None:
            raise InputError(
                f"importing the reward {name} took over {self._import_seconds:g} s. If it is only "
                f"slow, raise {named('reward_time_limit')}."
            )
        if self._traits not in (None, traits):
            raise InputError(
                f"the code of the reward {name} was edited while it was in use, so a new worker "
                "would score by other rules than the first. Start the command again."
            )
        self._traits = traits


def _key(call: list[Answer]) -> _Key:
    """The same for the very same answers. Their ids last while the pool holds the call."""
    return tuple(map(id, call))
