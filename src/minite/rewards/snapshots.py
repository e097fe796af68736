"""Carries the state of an environment to a reward's process."""

import pickle
from types import SimpleNamespace
from typing import Any, NamedTuple

from minite.support.user_code import load


class Snapshot(NamedTuple):
    source: str
    """The environment's name, whose import makes its classes known."""
    data: bytes

    @classmethod
    def of(cls, instance: Any, source: str) -> "Snapshot":
        """Attributes that cannot be pickled, such as connections, are left out."""
        # Not the instance itself, whose own way of being pickled may call its constructor.
        kind = type(instance) if _dumped(type(instance)) else SimpleNamespace
        state = object.__getstate__(instance)  # A pair, if the class has slots.
        parts: Any = state if isinstance(state, tuple) else [state]
        values = {name: _dumped(value) for part in parts for name, value in (part or {}).items()}
        return cls(source, pickle.dumps((kind, {k: v for k, v in values.items() if v})))

    def restore(self) -> Any:
        load(self.source, "environment", "class")
        kind, values = pickle.loads(self.data)
        if hasattr(kind, "__del__"):  # A copy must not clean up what its original still uses.
            kind = type(kind.__name__, (kind,), {"__del__": lambda self: None})
        instance = kind.__new__(kind)
        for name, value in values.items():
            object.__setattr__(instance, name, pickle.loads(value))
        return instance


def _dumped(value: Any) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:  # Each type refuses in its own way.
        return None
