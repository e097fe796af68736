"""The process that runs a reward function, since only a process can be stopped at any point."""

import logging
import os
import resource
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

from minite.rewards.functions import CheckedFunction
from minite.support.errors import InputError

MATH_MEMORY_BYTES = 2 << 30


def serve(connection: Connection) -> None:
    """Replies to the set-up with the function's traits, then to lists of answers with scores."""
    sys.path[:], (name, settings, seconds, retries) = connection.recv()
    is_math = name == "math"
    if is_math:
        logging.disable()  # or math-verify would warn that its own time limits are off
    # The pauses count against the time limit, so they are a small share of it.
    pauses = [seconds / 120 * 2 ** min(attempt, 2) for attempt in range(retries)]
    function = CheckedFunction(name, settings, pauses)
    if is_math:
        hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
        if hard_limit == resource.RLIM_INFINITY or hard_limit > MATH_MEMORY_BYTES:
            resource.setrlimit(resource.RLIMIT_DATA, (MATH_MEMORY_BYTES, hard_limit))
    connection.send(function.traits)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    while True:
        answers = connection.recv()
        # With no handler for this timer's signal the kernel ends the process, even inside one huge
        # multiplication. It counts CPU time, so a busy machine does not change rewards.
        signal.setitimer(signal.ITIMER_PROF, seconds if is_math else 0)
        scores = function(answers)
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.send(scores)


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)  # The worker leads a group of its own.


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, args=(int(sys.argv[2]),), daemon=True).start()
    with Connection(int(sys.argv[1])) as parent_end:
        try:
            serve(parent_end)
        except InputError as error:
            parent_end.send(error)
        except MemoryError:  # Only `math` lets it through, at its limit.
            parent_end.send(None)
        except (EOFError, ConnectionError):
            pass
