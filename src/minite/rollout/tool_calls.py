"""Reads a model's turn as an assistant's message: its thinking, its text and its tool calls."""

import json
import re
from typing import Any, NamedTuple

OPEN, CLOSE = "<tool_call>", "</tool_call>"
CALL_FORMAT = f'{OPEN}{{"name": NAME, "arguments": {{KEY: VALUE}}}}{CLOSE}'

_SPACE = re.compile(r"\s*")
# Models write line breaks into strings, which strict JSON forbids.
_JSON = json.JSONDecoder(strict=False)


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    error: str = ""
    """Why the call could not be read. Such a call has no name, and its text stays in `content`."""


class Turn(NamedTuple):
    content: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()

    def message(self) -> dict[str, Any]:
        """As chat templates take it, with the calls that could be read."""
        calls = [
            {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.calls
            if not call.error
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {
            key: value for key, value in extras.items() if value
        }


def parse_turn(text: str, *, has_tools: bool = True, starts_in_thought: bool = False) -> Turn:
    """Calls are JSON in `<tool_call>` tags, or a turn of only such JSON, as in Llama 3 and Mistral.

    The text must show the tags, even where they are special tokens. A call within `<think>` is
    only thought about. No text makes this raise.
    """
    reasoning = ""
    if starts_in_thought or text.lstrip().startswith("<think>"):
        reasoning, _, text = text.partition("</think>")
        reasoning, text = reasoning.strip().removeprefix("<think>").strip(), text.lstrip()
    if not has_tools:
        return Turn(text, reasoning)
    if bare := _bare_calls(text.strip()):
        return Turn("", reasoning, bare)
    content, calls, place = "", [], 0
    while (start := text.find(OPEN, place)) >= 0:
        found, end = _tagged_calls(text, start + len(OPEN))
        content += text[place : end if found[0].error else start]
        calls += found
        place = end
    content += text[place:]
    return Turn(content.strip() if calls else content, reasoning, tuple(calls))


def _bare_calls(text: str) -> tuple[ToolCall, ...]:
    try:
        values = _listed(_JSON.decode(text))
        calls = tuple(map(_call, values))
    except (ValueError, RecursionError):
        return ()
    return calls if all(value.keys() & {"arguments", "parameters"} for value in values) else ()


def _tagged_calls(text: str, start: int) -> tuple[list[ToolCall], int]:
    """One call or a list of them, and where their block ends. The last tag may be missing."""
    try:
        # The JSON says where it ends, since a string in it may hold the closing tag.
        value, end = _JSON.raw_decode(text, _after_space(text, start))
        end = _after_space(text, end)
        if end < len(text) and not text.startswith(CLOSE, end):
            raise ValueError(f"{CLOSE} must follow the JSON")
        return list(map(_call, _listed(value))), end + len(CLOSE)
    except (ValueError, RecursionError) as error:
        close = text.find(CLOSE, start)
        cause = error.msg if isinstance(error, json.JSONDecodeError) else error
        fault = ToolCall("", {}, f"malformed tool call ({cause}). Write {CALL_FORMAT}")
        return [fault], len(text) if close < 0 else close + len(CLOSE)


def _listed(value: Any) -> list[Any]:
    return value if value and isinstance(value, list) else [value]


def _call(value: Any) -> ToolCall:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        raise ValueError("it has no name")
    arguments = value.get("arguments", value.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    return ToolCall(value["name"], arguments)


def _after_space(text: str, place: int) -> int:
    space = _SPACE.match(text, place)
    return space.end() if space else place
