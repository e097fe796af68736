"""What ends a turn: single tokens, and strings of several."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from minite.data.prompts import Prompts
from minite.engine.engine import Completion
from minite.support.errors import InputError


class Stops:
    """A string of several tokens is looked for in the text, since it has many spellings in ids."""

    def __init__(self, prompts: Prompts, stops: Sequence[int | str]) -> None:
        self._tokenizer = prompts.tokenizer
        self.own: list[int] = []
        """The user's single tokens."""
        self._texts: list[str] = []
        sequences = []
        for stop in stops:
            if isinstance(stop, int):
                self.own.append(stop)
                continue
            ids = self._tokenizer.encode(stop, add_special_tokens=False)
            if not ids:
                raise InputError(f"the stop token {stop!r} has no tokens. Remove it.")
            if len(ids) == 1:
                self.own += ids
            else:
                self._texts.append(stop)
                sequences.append(ids)
        self.arguments: dict[str, Any] = {
            "stop_tokens": prompts.end_tokens + self.own,
            "stop_sequences": sequences,
        }
        """For the engine, which spares the work after a string's usual spelling."""

    def cut(self, done: Completion) -> tuple[Completion, list[int]]:
        """Up to the token that completes a string, and the stop tokens that its text shows."""
        if not self._found_in(done.tokens):
            return done, self.own
        ends = range(len(done.tokens))
        end = bisect_left(ends, True, key=lambda end: self._found_in(done.tokens[:end]))
        routes = done.routes
        if routes is not None:
            routes = routes[: len(routes) - (len(done.tokens) - end)]
        kept = Completion(
            done.tokens[:end], done.log_probs[:end], done.entropy[:end], "stop", routes
        )
        return kept, [*self.own, kept.tokens[-1]]

    def _found_in(self, tokens: Sequence[int]) -> bool:
        text = self._tokenizer.decode(tokens) if self._texts else ""
        return any(stop in text for stop in self._texts)
