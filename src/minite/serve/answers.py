"""An answer as it grows: its tokens, its text, and the stop strings that end it."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream

from minite.serve.driver import Update
from minite.serve.sampling import Sampling


class Piece(NamedTuple):
    """What an answer has gained since the piece before."""

    text: str
    tokens: list[int]
    log_probs: list[float]


class Answer:
    def __init__(
        self,
        place: int,
        prompt: list[int],
        sampling: Sampling,
        tokenizer: Any,
        hidden: Collection[int],
    ) -> None:
        self.place, self.prompt = place, prompt
        self.tokens: list[int] = []
        self.log_probs: list[float] = []
        self.text = self.weight_version = ""
        self.finish_reason: str | None = None
        self._stops, self._keeps_stop = sampling.stop_strings, sampling.keeps_stop
        self._tokenizer, self._hidden = tokenizer.backend_tokenizer, hidden
        self._stream = DecodeStream(skip_special_tokens=False)
        self._sent_tokens = self._sent_characters = 0

    def extend(self, update: Update) -> None:
        """A stop string ends it at the token that completes the string, whatever the burst."""
        first = len(self.tokens)
        self.tokens += update.tokens
        self.log_probs += update.log_probs
        self.finish_reason, self.weight_version = update.finish_reason, update.weight_version
        shown = len(self.tokens) - (update.finish_reason == "stop" and not self._keeps_stop)
        for end in range(first, shown) if self._stops or not self.finish_reason else ():
            if self.tokens[end] not in self._hidden and self._stops_at(self.tokens[end]):
                del self.tokens[end + 1 :], self.log_probs[end + 1 :]
                self.finish_reason = "stop"
                return
        if self.finish_reason:
            visible = [token for token in self.tokens[:shown] if token not in self._hidden]
            self.text = self._tokenizer.decode(visible, skip_special_tokens=False)

    @property
    def sure_text(self) -> str:
        """Without an ending that may yet become a stop string."""
        return self.text if self.finish_reason else settled(self.text, self._stops)

    def next_piece(self, text: str | None = None) -> Piece:
        """`text` stands in for `sure_text`, and like it only ever grows."""
        text = self.sure_text if text is None else text
        first, self._sent_tokens = self._sent_tokens, len(self.tokens)
        new = text[self._sent_characters :]
        self._sent_characters += len(new)
        return Piece(new, self.tokens[first:], self.log_probs[first:])

    def _stops_at(self, token: int) -> bool:
        known = len(self.text)
        self.text += self._stream.step(self._tokenizer, token) or ""
        found = [(self.text.find(s, max(0, known - len(s) + 1)), len(s)) for s in self._stops]
        start, length = min((one for one in found if one[0] >= 0), default=(-1, 0))
        if start >= 0:
            self.text = self.text[: start + length * self._keeps_stop]
        return start >= 0


def settled(text: str, marks: Sequence[str]) -> str:
    """The text before the first of `marks`, or before an ending that may yet become one."""
    starts = [text.find(mark) for mark in marks if mark in text]
    for mark in marks:
        tail = range(max(0, len(text) - len(mark) + 1), len(text))
        starts += [start for start in tail if mark.startswith(text[start:])]
    return text[: min(starts, default=len(text))]
