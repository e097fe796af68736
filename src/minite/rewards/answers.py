"""What a reward function is asked about."""

import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from minite.data.chats import Messages
from minite.data.examples import Example
from minite.data.prompts import Prompts
from minite.rewards.snapshots import Snapshot

if TYPE_CHECKING:
    from minite.rewards.scores import Score

Ending = Literal["stop", "length", "turns", "timeout"]

# Some tokenizers mark these as special, but they tell a reward which text is the answer.
_TAGS = ("<think>", "</think>", "<answer>", "</answer>", "[THINK]", "[/THINK]")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED})\s*(?:,\s*)?)+\]", re.S)
# Not Python's escapes in full: in a list that was typed, `\frac` and `\neq` are LaTeX.
_ESCAPE = re.compile(r"""\\([\\'"]|[nrt](?![a-z])|u[0-9a-fA-F]{4})""")


class Episode(NamedTuple):
    """What an answer of several turns has besides."""

    prompt: Messages
    """With the environment's opening text."""
    messages: Messages
    """All that follow the prompt."""
    ending: Ending
    num_sampled: int
    environment: str = ""
    score: "Score | None" = None
    """The environment's own, if it gives one."""
    state: Snapshot | None = None


class Answer(NamedTuple):
    example: Example
    text: str
    """Of an episode, the model's last turn."""
    prompt_tokens: Sequence[int] = ()
    tokens: Sequence[int] = ()
    truncated: bool = False
    step: int = 0
    """How many steps the run has finished."""
    group: int = 0
    """Neighbours with the same example and the same number here are one group."""
    starts_in_thought: bool = False
    """Whether the prompt has already opened `<think>`."""
    episode: Episode | None = None

    @property
    def length(self) -> int:
        """How many of its tokens were sampled."""
        return self.episode.num_sampled if self.episode else len(self.tokens)

    @property
    def turns(self) -> int:
        return sum(m["role"] == "assistant" for m in self.episode.messages) if self.episode else 1


def read_answer(
    prompts: Prompts,
    example: Example,
    prompt_tokens: Sequence[int],
    tokens: Sequence[int],
    truncated: bool,
    stop_tokens: Collection[int] = (),
) -> Answer:
    """Sampled tokens as text. The user's own stop token, such as a closing tag, is part of it."""
    shown = {*prompts.special_ids(_TAGS), *stop_tokens} - {*prompts.end_tokens}
    text = prompts.decode(tokens if truncated or tokens[-1] in shown else tokens[:-1], shown)
    in_thought = prompts.decode(prompt_tokens[-12:], shown).rstrip().endswith("<think>")
    return Answer(example, text, prompt_tokens, tokens, truncated, starts_in_thought=in_thought)


def spellings(label: object) -> list[str]:
    """What a label accepts: each item of a list, or of the text of a list of quoted strings."""
    if isinstance(label, list):
        return [text for item in label if item is not None for text in spellings(item)]
    text = str(label).strip()
    if not _LIST.fullmatch(text):
        return [text]
    return [_ESCAPE.sub(_unescape, item[1:-1]).strip() for item in re.findall(_QUOTED, text, re.S)]


def _unescape(escape: re.Match[str]) -> str:
    return escape[0].encode().decode("unicode_escape")
