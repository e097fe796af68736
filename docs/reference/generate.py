"""Writes the pages in this folder from the code. Run it with `make reference`."""

import ast
import dataclasses
import inspect
import itertools
import json
import re
import textwrap
import typing
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import typer

import minite
from minite.cli import app
from minite.support.options import describe
from minite.training.config import TrainConfig

NOTICE = "<!-- Generated from the code by `make reference`. Do not edit. -->"
PUBLIC = {
    "minite": minite.__all__,
    "minite.nn": minite.nn.__all__,
    "minite.rewards": ["Answer", "Reward", "Score"],
    "minite.training.loop": ["train"],
}
GUIDES = {"data": "data", "loss": "losses", "teacher": "sft"}
LIMITS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
UNLIMITED = (None, 2**31 - 1, float("inf"))  # The core's largest integer bounds most numbers.


def pages() -> dict[Path, str]:
    return {
        Path(__file__).with_name(f"{page.__name__}.md"): "\n\n".join([NOTICE, *page()]) + "\n"
        for page in (settings, commands, python)
    }


def settings() -> Iterator[str]:
    yield "# Settings"
    yield "Keys of a config file and of `key=value` words. [Training](../training.md) is the guide."
    rows = sorted(describe(TrainConfig), key=lambda row: row[0].rpartition(".")[0])
    for name, group in itertools.groupby(rows, key=lambda row: row[0].rpartition(".")[0]):
        if name:
            guide = f" See [{GUIDES[name]}](../{GUIDES[name]}.md)." if name in GUIDES else ""
            yield f"## `{name}`"
            yield f"{field_at(name).metadata['description']}.{guide}"
        cells = [
            [f"`{key}`", code(value), allowed(field_at(key)), text] for key, value, text in group
        ]
        yield table(["Key", "Default", "Values", "Meaning"], cells)


def field_at(key: str) -> dataclasses.Field:
    kind: Any = TrainConfig
    for name in key.split("."):
        field = kind.__dataclass_fields__[name]
        kind = field.default_factory
    return field


def allowed(field: dataclasses.Field) -> str:
    kinds = [field.type, *typing.get_args(field.type)]
    literals = [kind for kind in kinds if typing.get_origin(kind) is typing.Literal]
    names = [code(name) for kind in literals for name in typing.get_args(kind)]
    limits = {sign: field.metadata.get(key) for key, sign in LIMITS.items()}
    shown = [f"{sign} {at:,.15g}" for sign, at in limits.items() if at not in UNLIMITED]
    return ", ".join(names + shown)


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "Exit status: 0 done, 1 a check failed, 2 bad input."
    for name, command in typer.main.get_command(app).commands.items():
        yield f"## `minite {name}`"
        yield re.sub("(?m)^minite .*", r"```sh\n\g<0>\n```", command.help.replace("\b\n", ""))
        cells = [option_row(option) for option in command.params if not option.hidden]
        yield table(["Argument", "Default", "Meaning"], cells)


def option_row(option: Any) -> list[str]:
    flags = [flag for flag in option.opts + option.secondary_opts if flag.startswith("-")]
    names = ", ".join(f"`{name}`" for name in flags or [option.metavar or option.name.upper()])
    default = "" if option.default is False else code(option.default)
    return [names, "required" if option.required else default, option.help or ""]


def python() -> Iterator[str]:
    yield "# Python interface"
    listed = []
    for module, names in PUBLIC.items():
        for name in sorted(names):
            item = getattr(import_module(module), name)
            if item not in listed and not inspect.ismodule(item):
                listed.append(item)
                yield f"## `{module}.{name}`"
                yield from described_class(item) if inspect.isclass(item) else described(item, name)


def described_class(kind: type) -> Iterator[str]:
    ours = [base for base in kind.__mro__ if base.__module__.startswith("minite")]
    members = {name: member for base in ours[::-1] for name, member in vars(base).items()}
    source = definition(kind)
    if kind is minite.LossOptions:
        yield "Its fields are the [`loss` settings](settings.md#loss)."
    elif dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
        fields = [ast.unparse(line) for line in source.body if isinstance(line, ast.AnnAssign)]
        yield "\n".join(["```py", *(line for line in fields if line[0] != "_"), "```"])
    elif "__init__" in members:
        yield from described(members["__init__"], kind.__name__)
    yield from prose(source)
    for name, member in members.items():
        function = inspect.unwrap(getattr(member, "fget", getattr(member, "func", member)))
        if name[0] != "_" and inspect.isfunction(function) and function.__doc__:
            yield f"### `{kind.__name__}.{name}`"
            yield from described(function, name)


def described(function: Any, name: str) -> Iterator[str]:
    """The signature as the source has it, so that every Python version writes the same."""
    source = definition(function)
    source.args.args = [one for one in source.args.args if one.arg not in ("self", "cls")]
    is_property = any("property" in ast.unparse(one) for one in source.decorator_list)
    header = name if is_property else f"{name}({ast.unparse(source.args)})"
    if source.returns and source.name != "__init__":
        header += f"{':' if is_property else ' ->'} {ast.unparse(source.returns)}"
    unbroken = re.sub(r"(?<!,) | (?!\w+[:=]|\*)", "\0", header)  # Lines break between arguments.
    lines = textwrap.fill(unbroken, 100, subsequent_indent="    ", break_long_words=False)
    yield "```py\n" + lines.replace("\0", " ") + "\n```"
    yield from prose(source)


def prose(source: Any) -> Iterator[str]:
    if text := ast.get_docstring(source):
        yield re.sub(r"^    (\w+):", r"- `\1`:", text, flags=re.M)


def definition(item: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(item))).body[0]


def code(value: Any) -> str:
    if value in (None, "", [], {}):
        return ""
    return "`" + json.dumps(value, default=str).strip('"') + "`"


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(c.replace('|', '&#124;') for c in line)} |" for line in lines)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
