"""A run's progress in the terminal: a bar, or else one line a step."""

import math
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from minite.support.terminal import printable

_SHOWN = {
    "reward": "reward {:.3f}",
    "entropy": "entropy {:.2f}",
    "length": "length {:.1f}",
    "grad_norm": "grad norm {:.3g}",
    "kl": "KL {:.3g}",
    "teacher_kl": "KL to the teacher {:.3g}",
    "gap_max_abs": "max gap {:.3g}",
    "drift_mean_abs": "drift of later updates {:.3g}",
    "validation": "validation {:.3f}",
    "tokens_per_second": "{:,.0f} tokens/s",
}
# The time left follows the latest steps, since answers grow longer as a run goes on.
_TIMED_STEPS = 25


class Display:
    """For a run that has done `step` of `num_steps` steps in `elapsed` seconds."""

    def __init__(self, num_steps: int, step: int, elapsed: float, quiet: bool = False) -> None:
        self._num_steps = num_steps
        self._times = deque([elapsed], maxlen=_TIMED_STEPS + 1)
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet
        )
        status = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False))
        columns = MofNCompleteColumn(), BarColumn(bar_width=10), status
        self._bar = Progress(*columns, console=self._console, auto_refresh=False)
        self._task = self._bar.add_task("", total=num_steps, completed=step)

    def show_bar(self, until: ExitStack) -> None:
        if self._console.is_terminal and not self._console.quiet:
            until.enter_context(self._bar)

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def show_step(self, step: int, figures: Mapping[str, float]) -> None:
        self._times.append(figures["elapsed"])
        pace = (self._times[-1] - self._times[0]) / (len(self._times) - 1)
        parts = [form.format(figures[key]) for key, form in _SHOWN.items() if key in figures]
        if "reward" not in figures:  # Beside a reward, the loss says little.
            parts.insert(0, f"loss {figures['loss']:.3f}")
        parts += [
            f"time {_clock(self._times[-1])}",
            f"left {_clock(pace * (self._num_steps - step))}",
        ]
        status = "  ".join(parts)
        self._bar.update(self._task, completed=step, description=status, refresh=True)
        if not self._console.is_terminal:
            self.say(f"step {step}/{self._num_steps}  {status}")


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=math.ceil(seconds)))
