"""What a reward function is asked about."""

from collections.abc import Sequence
from typing import NamedTuple

from minite.data.examples import Example


class Answer(NamedTuple):
    example: Example
    text: str
    prompt_tokens: Sequence[int] = ()
    tokens: Sequence[int] = ()
    truncated: bool = False
    step: int = 0
    """How many steps the run has finished."""
