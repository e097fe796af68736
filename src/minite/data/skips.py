"""A few unusable rows are skipped aloud. Many mean that the file is being misread."""

from typing import NamedTuple

from minite.support.errors import InputError
from minite.support.terminal import warn

MAX_SKIPPED_SHARE = 0.05
_ROWS_SHOWN = 50
_CAUSES_SHOWN = 5
_HOPELESS = 1000


class UnusableRow(InputError):
    """A fault of one row, which casts no doubt on how the others were read."""


class Skip(NamedTuple):
    path: str
    where: str
    problem: str


class Skips(list[Skip]):
    """Those of one file."""

    def add(self, skip: Skip, num_rows: int) -> None:
        """`num_rows` have been seen so far. A hopeless file is not read to its end."""
        self.append(skip)
        if len(self) >= max(_HOPELESS, num_rows / 2):
            self.settle(num_rows)

    def settle(self, num_rows: int) -> None:
        if not self:
            return
        path, where, problem = self[0]
        count = f"{len(self):,} of {num_rows:,} rows"
        if len(self) > MAX_SKIPPED_SHARE * num_rows:
            many = f" ({count} are unusable, and only {MAX_SKIPPED_SHARE:.0%} may be skipped.)"
            raise InputError(f"{path}, {where}: {problem}" + many * (num_rows > 1))
        lines = [f"{skip.where}: {skip.problem}" for skip in self[:_CAUSES_SHOWN]]
        if others := [skip.where for skip in self[_CAUSES_SHOWN:_ROWS_SHOWN]]:
            more = " and more, which `minite data --json` lists" * (len(self) > _ROWS_SHOWN)
            lines.append(f"also {', '.join(others)}{more}")
        warn("\n  ".join([f"{path}: skipping {count}", *lines]))
