"""The tokens that an episode is given: its prompt, and what stands between the model's turns.

A chat is never rendered again, since templates rewrite earlier turns (Qwen3's drops their thinking)
and text has many spellings in ids. New messages are rendered after a stand-in for the model's turn.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from minite.data.chats import Messages
from minite.data.examples import Example
from minite.data.prompts import Prompts
from minite.rollout.tool_calls import CALL_FORMAT
from minite.support.errors import InputError

_TURN = "MINITE0TURN0"
_SLOT = "MINITE0SLOT{}X"
_SLOTS = re.compile(_SLOT.format(r"(\d+)"))
_STAND_IN = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _TURN}]

Render = Callable[[Sequence[str]], str]


class Chat:
    """For one example. `tools` are their schemas."""

    def __init__(self, prompts: Prompts, example: Example, tools: list[dict[str, Any]]) -> None:
        self._prompts, self._tokenizer = prompts, prompts.tokenizer
        self._where = f"{example.source.path}, {example.where}".removeprefix(", ")
        self._example = example
        self._messages = prompts.messages(example)
        self._openings: dict[str, list[int]] = {}
        if tools:
            self._offer(tools)

    def opening(self, text: str) -> tuple[Messages, list[int]]:
        """The prompt, with `text` added to its last message."""
        if text not in self._openings:
            if text:
                self._require_messages()
            self._openings[text] = self._encode(
                lambda texts: self._render(self._with(texts[0]), self._example.template_args),
                [text],
                starts_sequence=not self._prompts.uses_template,
            )
        return self._with(text), self._openings[text]

    def whole(self) -> list[int]:
        """The prompt of a chat from outside, in which what users and tools wrote stays text."""
        places = [i for i, m in enumerate(self._messages) if m["role"] in ("user", "tool")]

        def render(texts: Sequence[str]) -> str:
            given = dict(zip(places, texts, strict=True))
            chat = [
                m | {"content": given.get(i, m["content"])} for i, m in enumerate(self._messages)
            ]
            return self._render(chat, self._example.template_args)

        return self._encode(render, [self._messages[i]["content"] for i in places])

    def between(self, last_token: int, messages: Messages) -> list[int]:
        """From the end of the model's turn to the start of its next."""
        if not self._prompts.uses_template:
            return self._encode("".join, [message["content"] for message in messages])
        # Only the content is kept from forging a turn, and a template may print the name too.
        messages = [
            {key: value for key, value in m.items() if key != "name" or value.isidentifier()}
            for m in messages
        ]
        # A template may want ids of nine characters, lack a role, or insist that roles alternate.
        with_ids = [{"tool_call_id": f"{place:09}"} | m for place, m in enumerate(messages)]
        as_user = [{"role": "user", "content": "\n".join(m["content"] for m in messages)}]
        messages = next(filter(self._shows, (messages, with_ids, as_user)), [])
        if not messages:
            raise InputError("the model's chat template cannot render a second turn")
        texts = [message["content"] for message in messages]
        ids = self._encode(lambda texts: self._after_turn(messages, texts), texts)
        # The template closes the turn, unless the model has. Some put a space before the closer.
        for place, token in enumerate(ids[:2]):
            if token == last_token and not self._tokenizer.decode(ids[:place]).strip():
                return ids[place + 1 :]
        return ids

    def _offer(self, tools: list[dict[str, Any]]) -> None:
        """Through the template or, if it has no place for tools, in the system message."""
        self._require_messages()
        own = self._example.template_args or {}
        shown, hidden = (own | {"tools": tools}), (own | {"tools": None})
        if self._render(self._messages, shown) != self._render(self._messages, hidden):
            self._example = self._example._replace(template_args=shown)
            return
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        note = f"You have these tools:\n{listed}\nTo call one, write {CALL_FORMAT}"
        first, *rest = self._messages
        if first["role"] == "system":
            self._messages = [first | {"content": f"{first['content']}\n\n{note}"}, *rest]
        else:
            self._messages = [{"role": "system", "content": note}, first, *rest]

    def _require_messages(self) -> None:
        if self._prompts.is_rendered(self._example):
            raise InputError(
                f"{self._where}: the prompt has the chat template already, so tools and an "
                "environment's text cannot be added. Give it as plain text or as messages."
            )

    def _with(self, text: str) -> Messages:
        """The user's last message takes it, also before an answer that has been started."""
        messages = list(self._messages)
        place = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=-1)
        messages[place] = messages[place] | {"content": messages[place]["content"] + text}
        return messages

    def _render(self, messages: Messages, arguments: dict[str, Any] | None) -> str:
        try:
            return self._prompts.render(
                self._example._replace(prompt=messages, template_args=arguments)
            )
        except Exception as error:  # A template may raise anything.
            raise InputError(f"{self._where}: the chat template raised {error!r:.200}") from error

    def _after_turn(self, messages: Messages, texts: Sequence[str]) -> str:
        filled = [m | {"content": text} for m, text in zip(messages, texts, strict=True)]
        return self._render([*_STAND_IN, *filled], self._example.template_args).partition(_TURN)[2]

    def _shows(self, messages: Messages) -> bool:
        slots = [_SLOT.format(place) for place in range(len(messages))]
        try:
            return len(set(_SLOTS.findall(self._after_turn(messages, slots)))) == len(slots)
        except InputError:
            return False

    def _encode(
        self, render: Render, texts: Sequence[str], starts_sequence: bool = False
    ) -> list[int]:
        """The tokens of `render(texts)`, in which none of `texts` becomes a marker."""
        frame = render([_SLOT.format(place) for place in range(len(texts))])
        ids = self._ids(render(texts), starts_sequence)
        if self._markers(ids) == self._markers(self._ids(frame, starts_sequence)):
            return ids
        first, *rest = _SLOTS.split(frame)
        ids = self._ids(first, starts_sequence)
        for slot, fixed in zip(rest[::2], rest[1::2], strict=True):
            ids += self._as_text(texts[int(slot)]) + self._ids(fixed)
        return ids

    def _as_text(self, text: str) -> list[int]:
        """Halves it until no piece holds a marker. Not all markers are special tokens."""
        ids = self._ids(text)
        if not self._markers(ids):
            return ids
        if len(text) == 1:
            return []
        return self._as_text(text[: len(text) // 2]) + self._as_text(text[len(text) // 2 :])

    def _ids(self, text: str, starts_sequence: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=starts_sequence, verbose=False)

    def _markers(self, ids: Sequence[int]) -> list[int]:
        return [token for token in ids if token in self._prompts.markers]
