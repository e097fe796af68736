"""Functions that the model may call, and what it is told of them."""

import inspect
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any

import pydantic

from minite.rollout.lanes import Call, Outcome
from minite.rollout.tool_calls import ToolCall
from minite.support.errors import InputError

Tools = dict[str, Callable[..., Any]]

_NOT_TOOLS = ("reset", "respond", "get_reward")


def tools_of(instance: Any, functions: Iterable[Callable[..., Any]]) -> Tools:
    """The functions, and then the public methods of an environment, by name."""
    # Through the class, so that no property runs.
    members = inspect.getmembers(type(instance), inspect.isfunction)
    names = [name for name, _ in members if not name.startswith("_") and name not in _NOT_TOOLS]
    methods = [(name, getattr(instance, name)) for name in names]
    tools: Tools = {}
    for name, tool in [*((_name(f), f) for f in functions), *methods]:
        if name in tools:
            raise InputError(f"two tools are called '{name}'. Rename one, or leave it out.")
        tools[name] = tool
    return tools


def schemas(tools: Tools) -> list[dict[str, Any]]:
    return [
        {"type": "function", "function": _schema(name, tool) | {"name": name}}
        for name, tool in tools.items()
    ]


def answer(call: ToolCall, tools: Tools) -> Generator[Call, Outcome, dict[str, Any]]:
    """The tool's message. Whatever goes wrong is told to the model, in the form that TRL uses."""
    if call.error or call.name not in tools:
        fault = call.error or f"there is no tool {call.name!r:.80}. Use {', '.join(tools)}"
        # A template may print the name, so it is never one that the model made up.
        return {"role": "tool", "name": "unknown", "content": str({"error": fault})}
    result, error, timed_out = yield partial(tools[call.name], **call.arguments)
    if timed_out or error is not None:
        result = {"error": "the tool timed out" if timed_out else str(error) or repr(error)}
    return {"role": "tool", "name": call.name, "content": as_text(result)}


def as_text(result: Any) -> str:
    """A list of text parts, as TRL's tools may return, is joined."""
    parts = result if isinstance(result, list) else []
    if parts and all(isinstance(p, dict) and p.get("type") == "text" for p in parts):
        result = "".join(str(part.get("text", "")) for part in parts)
    return str(result).encode(errors="replace").decode()  # No tokenizer takes a lone surrogate.


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _schema(name: str, tool: Callable[..., Any]) -> dict[str, Any]:
    """That of transformers, which asks for type hints and a docstring with every argument."""
    from transformers.utils import chat_template_utils as hints

    try:
        return hints.get_json_schema(tool)["function"]
    except (hints.DocstringParsingException, hints.TypeHintParsingException, AttributeError):
        pass
    except NameError as error:
        raise InputError(f"cannot read the type hints of the tool {name}: {error}") from error
    try:
        parameters = pydantic.TypeAdapter(tool).json_schema()  # type: ignore[arg-type]
    except (pydantic.PydanticUserError, TypeError, NameError) as error:
        raise InputError(
            f"cannot describe the tool {name} to the model. Make it a function whose arguments "
            "have JSON types, or start its name with _ if it is no tool."
        ) from error
    return {"name": name, "description": inspect.getdoc(tool) or "", "parameters": parameters}
