"""The error for bad input, and the wording that such errors share."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable

_ALIKE = 2 / 3
_MOST_STRAY_LETTERS = 2


class InputError(ValueError):
    """Something the user gave is wrong. The message names the value and the fix."""


def likely_typo(name: str, known: Iterable[str]) -> str | None:
    """The known name that is a slip away from `name`.

    Only the words in which two names differ are compared. A shared section or ending would
    otherwise make `entropy_weight` look like `repair_weight`.
    """
    words = re.split(r"[\W_]+", name[:200].casefold())

    def likeness(choice: str) -> float:
        theirs = re.split(r"[\W_]+", choice.casefold())
        typed = "".join(word for word in words if word not in theirs)
        meant = "".join(word for word in theirs if word not in words)
        stray = (Counter(typed) - Counter(meant) | Counter(meant) - Counter(typed)).total()
        if not stray:
            return 1.0
        if len(typed) >= 3 and meant.startswith(typed):
            return _ALIKE
        if stray > _MOST_STRAY_LETTERS:
            return 0.0
        return difflib.SequenceMatcher(None, typed, meant).ratio()

    nearest = max(known, key=likeness, default=None)
    return nearest if nearest is not None and likeness(nearest) >= _ALIKE else None


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the name that was probably meant, or else lists them all."""
    known = list(known)
    meant = likely_typo(name, known)
    return f"Did you mean '{meant}'?" if meant else f"Choose from: {', '.join(known)}."
