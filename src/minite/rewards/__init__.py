"""Rewards, under a time limit. docs/rewards.md describes the built-in ones and users' own."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Self

from minite.rewards.answers import Answer
from minite.rewards.functions import BUILT_IN
from minite.support.errors import InputError

__all__ = ["BUILT_IN", "Answer", "Reward"]

MATH_SECONDS = 5.0
FUNCTION_SECONDS = 60.0


class Reward:
    """The reward called `name`: a built-in, `file.py:function` or `package.module:function`.

    `time_limit` is CPU seconds for one answer under `math`, and otherwise wall-clock seconds for
    one call. `settings` are what a slime function gets as `args`. Any thread may call it. Close it
    when done.
    """

    def __init__(
        self, name: str, time_limit: float | None = None, settings: Mapping[str, Any] | None = None
    ) -> None:
        self._name = name
        self._is_math = name == "math"
        self._time_limit = time_limit or (MATH_SECONDS if self._is_math else FUNCTION_SECONDS)
        self._settings = dict(settings or {})
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[bytes] | None = None
        self.num_timeouts = 0
        """How many answers so far scored 0 because their check ran into a limit."""
        self.needs_records: bool = self._start()
        """Whether the function reads other columns than the prompt and the label."""

    def __call__(self, answers: Sequence[Answer]) -> list[float]:
        with self._lock:
            if not self._is_math and answers and (rewards := self._ask(answers)) is not None:
                return rewards
            if not self._is_math and answers:
                print(
                    f"warning: the reward {self._name} took over {self._time_limit:g} s, so it is "
                    "tried on one answer at a time. If it is only slow, raise reward_time_limit.",
                    file=sys.stderr,
                )
            # One at a time, so that an answer that hangs takes no other with it.
            replies = [self._ask([answer]) for answer in answers]
            self.num_timeouts += replies.count(None)
            return [reply[0] if reply else 0.0 for reply in replies]

    def close(self) -> None:
        """Ends the worker and whatever it started."""
        if self._worker is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._worker.pid, signal.SIGKILL)
            self._worker.wait()
            self._connection.close()
            self._worker = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _ask(self, answers: Sequence[Answer]) -> list[float] | None:
        """None if the call ran into a limit."""
        if self._worker is None:
            self._start()
        rewards = self._exchange(list(answers), None if self._is_math else self._time_limit)
        if rewards is None:
            self.close()
        return rewards

    def _start(self) -> bool:
        self._connection, theirs = Pipe()
        package_root = str(Path(__file__).parents[2])
        python_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), package_root]))
        arguments = [str(theirs.fileno()), str(os.getpid())]
        with theirs:
            self._worker = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "minite.rewards.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,  # What a function prints must not spoil --json.
                env=os.environ | {"PYTHONPATH": python_path},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the trainer's to handle.
            )
        cpu_seconds = self._time_limit if self._is_math else 0
        setup = ([*sys.path, os.getcwd()], self._name, self._settings, cpu_seconds)
        needs_records = self._exchange(setup, None)
        if needs_records is None:
            self.close()
            raise InputError(f"the reward {self._name} failed to load")
        return needs_records

    def _exchange(self, request: Any, seconds: float | None) -> Any:
        assert self._worker is not None
        try:
            self._connection.send(request)
            reply = self._connection.recv() if self._connection.poll(seconds) else None
        except (EOFError, ConnectionError):
            status = self._worker.wait()
            ended = InputError(f"the reward {self._name} ended its process, with status {status}")
            # Under `math` the limits on time and memory end the process.
            reply = None if self._is_math else ended
        except BaseException:  # The reply that is still to come would answer the next request.
            self.close()
            raise
        if isinstance(reply, InputError):
            self.close()
            raise reply
        return reply
