"""Reads YAML into plain containers, within limits, and leaves scalars as the text that was typed.

YAML's own guesses are a trap: `1e-6` is text to it, and a column called `no` is false. So whoever
knows a value's type converts it, and `guess_types` serves where nobody does.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from minite.support.errors import InputError
from minite.support.text import open_text, require_file

MAX_CHARS = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

_EXPONENT = re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+")


class Bare(str):
    """A scalar without quotes, which may stand for a number, a Boolean or null."""


def read_yaml(path: str | Path, what: str) -> Any:
    with open_text(require_file(path, what)) as file:
        return parse_yaml(file.read(MAX_CHARS + 1), str(path))


def parse_yaml(text: str, source: str) -> Any:
    """Dicts, lists and strings; None if there is no document."""
    if len(text) > MAX_CHARS:
        raise InputError(f"{source} is longer than {MAX_CHARS:,} characters")
    # Editors indent with tabs, and web pages with no-break spaces. YAML allows neither.
    text = re.sub(r"(?m)^[ \t\xa0]+", lambda run: " " * len(run[0].expandtabs(4)), text)
    text = re.sub(r"(?m)[ \t]+$|(?<=:)[\t\xa0]", " ", text) if re.search("[\t\xa0]", text) else text
    try:
        node = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line}: not valid YAML ({error.problem})") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # Such as a bad `\U` escape.
        raise InputError(f"{source}: not valid YAML ({str(error).splitlines()[0]})") from error
    except RecursionError as error:
        raise InputError(f"{source} is nested more than {MAX_DEPTH} deep") from error
    return None if node is None else _Expander(source).expand(node, 0)


def guess_types(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: guess_types(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [guess_types(value) for value in tree]
    if not isinstance(tree, Bare):
        return tree
    if _EXPONENT.fullmatch(tree):
        return float(tree)
    tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, tree, (True, False))
    typed = tag.rpartition(":")[2] in ("null", "bool", "int", "float")
    try:
        return yaml.safe_load(tree) if typed else str(tree)
    except (ValueError, OverflowError, yaml.YAMLError):  # `0x_` only looks like a number.
        return str(tree)


class _Expander:
    """Counts values with aliases written out, since a few nested aliases can stand for billions."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._num_values = 0

    def expand(self, node: yaml.Node, depth: int) -> Any:
        self._num_values += 1
        if depth > MAX_DEPTH:
            raise self._error(node, f"nested more than {MAX_DEPTH} deep")
        if self._num_values > MAX_VALUES:
            raise self._error(node, f"more than {MAX_VALUES:,} values, aliases included")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else Bare(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.expand(item, depth + 1) for item in node.value]
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, item in node.value:
            value = self.expand(item, depth + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be a name")
            if key.value == "<<":
                for parent in value if isinstance(value, list) else [value]:
                    if not isinstance(parent, dict):
                        raise self._error(key, "only mappings can be merged with <<")
                    inherited = parent | inherited
            elif own.setdefault(key.value, value) != value:
                raise self._error(key, f"'{key.value}' is given twice")
        return inherited | own

    def _error(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self._source}, line {node.start_mark.line + 1}: {problem}")
