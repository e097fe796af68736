"""The `math` reward. Answers are judged in another process, since only that can be stopped."""

import contextlib
import importlib.util
import json
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from minite.errors import InputError

MEMORY_LIMIT_BYTES = 2 << 30


class MathChecker:
    """Scores 1 for an answer equal to its label. Any thread may call it."""

    def __init__(self, time_limit: float) -> None:
        if importlib.util.find_spec("math_verify") is None:
            raise InputError("the math reward needs math-verify: pip install math-verify")
        self.num_timeouts = 0
        self._time_limit = time_limit
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[str] | None = None

    def __call__(
        self, prompts: Sequence[str], completions: Sequence[str], labels: Sequence[str]
    ) -> list[float]:
        pairs = list(zip(completions, labels, strict=True))
        with self._lock:
            verdicts = {pair: self._judge(*pair) for pair in dict.fromkeys(pairs)}
            self.num_timeouts += sum(verdicts[pair] is None for pair in pairs)
        return [float(bool(verdicts[pair])) for pair in pairs]

    def close(self) -> None:
        if self._worker is not None:
            worker, self._worker = self._worker, None
            worker.kill()
            with contextlib.suppress(BrokenPipeError):
                worker.communicate()

    def _judge(self, completion: str, label: str) -> bool | None:
        """None if the check ran into a limit, which ends the worker."""
        worker = self._worker or self._start()
        assert worker.stdin is not None and worker.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([completion, label]), file=worker.stdin, flush=True)
            if reply := worker.stdout.readline():
                return json.loads(reply)
        self.close()
        return None

    def _start(self) -> "subprocess.Popen[str]":
        script = Path(__file__).with_name("math_worker.py")
        self._worker = worker = subprocess.Popen(
            [sys.executable, "-P", script, str(self._time_limit), str(MEMORY_LIMIT_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C lets the step finish, and so must not reach it.
        )
        assert worker.stdout is not None
        if not worker.stdout.readline():
            self.close()
            raise OSError("the answer checker did not start")
        return worker
