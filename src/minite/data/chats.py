"""Chats, in the layouts that data sets keep them in."""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

from minite.data.columns import find
from minite.data.skips import UnusableRow

Messages = list[dict[str, Any]]

_CHAT_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*["']((role|content)["']\s*:|from["']\s*:\s*["'](human|user|system)["'])"""
)
_TOOLS_AS_TEXT = re.compile(r"\s*\[\s*\{")
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def read_prompt(value: Any, key: str) -> str | Messages:
    """Text as it is, or a chat as messages with a `role` and text for their `content`."""
    if isinstance(value, str) and _CHAT_AS_TEXT.match(value):
        value = _parse(value, key, "a list of messages")
    if isinstance(value, str):
        return value
    if _is_chat(value):
        return [_message(item) for item in value]
    raise UnusableRow(
        f"'{key}' must be text, or a list of messages with a role and content, got {value!r:.60}"
    )


def is_answered(prompt: str | Messages) -> bool:
    return isinstance(prompt, list) and len(prompt) > 1 and prompt[-1]["role"] == "assistant"


def template_arguments(record: dict[str, Any]) -> dict[str, Any] | None:
    """What a row gives the chat template: its `tools` and its `chat_template_kwargs`."""
    tools, arguments = find(record, "tools"), find(record, "chat_template_kwargs")
    if not (tools or arguments):
        return None
    if isinstance(tools, str) and _TOOLS_AS_TEXT.match(tools):
        tools = _parse(tools, "tools", "a list of tools")
    if isinstance(arguments, str) and arguments.strip():
        arguments = _parse(arguments, "chat_template_kwargs", "a mapping")
    arguments = arguments if isinstance(arguments, dict) else {}
    # Any other column of that name, such as a list of words, is the data set's own.
    if isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools):
        arguments = arguments | {"tools": tools}
    return without_nulls(arguments) or None


def without_nulls(value: Any) -> Any:
    """Parquet gives each mapping in a column the keys of all, with null for those it lacks."""
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None}
        return {key: without_nulls(item) for key, item in kept.items()}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _parse(text: str, key: str, kind: str) -> Any:
    """A table has no lists, so its chats are JSON, or Python's syntax if pandas wrote them."""
    text = re.sub(r"\}\n \{", "}, {", text)  # NumPy parts an array's items by line alone.
    failures = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(*failures), warnings.catch_warnings(action="ignore"):
            return parse(text)
    raise UnusableRow(f"'{key}' starts like {kind}, but does not parse: {text!r:.60}")


def _is_chat(value: Any) -> bool:
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        return False
    messages = map(_message, value)
    return all(isinstance(m.get(key), str) for m in messages for key in ("role", "content"))


def _message(item: dict[str, Any]) -> dict[str, Any]:
    if item.get("role") is None and isinstance(item.get("from"), str):  # ShareGPT's layout.
        item = {"role": item["from"].lower(), "content": item.get("value")}
    role, content = item.get("role"), item.get("content")
    if isinstance(content, list) and all(isinstance(find(part, "text"), str) for part in content):
        content = "".join(find(part, "text") for part in content)
    if content is None and item.get("tool_calls"):
        content = ""
    return item | {"role": _ROLES.get(str(role), role), "content": content}
