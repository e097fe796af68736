"""Messages on their way to the person at the terminal."""

import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Control characters but for tab and newline, the marks that reorder a line, and lone surrogates.
_STEERING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_flags: ContextVar[Collection[str]] = ContextVar("flags", default=())


def printable(text: object) -> str:
    """The text with whatever a terminal would obey written out, as in `\\x1b`."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], str(text))


def warn(message: str) -> None:
    print(printable(f"warning: {message}"), file=sys.stderr)


def named(key: str) -> str:
    """What the running command calls a setting: `--label-key` if it has that, else the key."""
    flag = "--" + key.rpartition(".")[2].replace("_", "-")
    return flag if flag in _flags.get() else key


def can_set(key: str) -> bool:
    """A command that takes its prompts by `--data` has options alone, and no keys."""
    return named(key) != key or "--data" not in _flags.get()


@contextmanager
def command_with(flags: Collection[str]) -> Iterator[None]:
    """Tells `named` the options of the command that runs inside."""
    token = _flags.set(flags)
    try:
        yield
    finally:
        _flags.reset(token)
