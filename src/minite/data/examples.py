"""Picks a prompt and a label out of each record of a data file."""

import ast
import contextlib
import hashlib
import json
import math
import re
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from minite.data.hub import is_dataset, read_dataset
from minite.data.numbers import plain_number
from minite.data.records import Row, read_records
from minite.support.errors import InputError, suggest
from minite.support.options import PathText, section, setting
from minite.support.text import fold, require_file

PROMPT_KEYS = ("prompt", "question", "problem", "messages", "text")
LABEL_KEYS = ("label", "reward_model.ground_truth", "final_answer", "answer", "ground_truth")

_PLACEHOLDER = re.compile(r"(?<!\\boxed)\{([A-Za-z_][\w. -]*)\}")
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_fold = lru_cache(maxsize=1024)(fold)

Messages = list[dict[str, Any]]


@section("data")
class DataOptions:
    path: PathText = setting("", "A file of prompts, or a data set on the hub")
    subset: str | None = setting(None, "The subset of a data set from the hub")
    split: str | None = setting(None, "Its split. By default `train`")
    prompt_key: str | None = setting(None, "The prompt's column, if it has no usual name")
    label_key: str | None = setting(None, "The label's column, if it has no usual name")
    prompt_template: str | None = setting(None, "Builds the prompt from columns: `{a} {b}`")
    system_prompt: str | None = setting(None, "A system message for chats that have none")
    chat_template: bool | None = setting(
        None, "Apply the tokenizer's chat template. By default, if it has one"
    )
    chat_template_args: dict[str, Any] = setting(
        dict, "Variables for the chat template, such as `enable_thinking`"
    )
    shuffle: bool = setting(True, "Use another order in each epoch")
    decimal_comma: bool | None = setting(
        None, "Whether `7,5` in a table's label is 7.5. By default, beside semicolons"
    )


class Example(NamedTuple):
    prompt: str | Messages
    label: str
    where: str
    record: dict[str, Any] | None = None
    nested_label: list[Any] | dict[str, Any] | None = None

    @property
    def full_label(self) -> Any:
        """The label, as a list or a mapping if the file has it so."""
        return self.label if self.nested_label is None else self.nested_label

    @property
    def text(self) -> str:
        """The prompt as a reward function sees it: of a chat, the user's last message."""
        if isinstance(self.prompt, str):
            return self.prompt
        asked = [message for message in self.prompt if message["role"] == "user"]
        return (asked or self.prompt)[-1]["content"]


def load_examples(
    options: DataOptions, *, need_labels: bool, keep_records: bool = False
) -> list[Example]:
    """Reads and checks the whole file. If it has no labels and none are needed, each is ""."""
    path = options.path
    template = options.prompt_template or None
    prompt_keys = [options.prompt_key] if options.prompt_key else PROMPT_KEYS
    label_keys = [options.label_key] if options.label_key else LABEL_KEYS
    prompt_key = label_key = None
    examples: list[Example] = []
    guessing = options.decimal_comma is None
    hints = [*prompt_keys, *label_keys, *_PLACEHOLDER.findall(template or "")]
    if is_dataset(path):
        records = read_dataset(path, options.subset, options.split or "train")
    else:
        records = read_records(require_file(path, "data file"), hints)
    for where, record in records:
        try:
            if not examples:
                if not (template or options.prompt_key):
                    template = _default_template(record)
                prompt_key = None if template else _choose(record, prompt_keys, "data.prompt_key")
                answered = prompt_key == "messages" and _is_answered(_prompt(record, prompt_key))
                required = (need_labels and not answered) or options.label_key is not None
                label_key = _choose(record, label_keys, "data.label_key" if required else None)
            prompt = _prompt(record, prompt_key) if prompt_key else _fill(template or "", record)
            label = _label(record, label_key, need_labels) if label_key else ""
            if prompt_key == "messages" and _is_answered(prompt):
                prompt, label = prompt[:-1], label or _last_content(prompt)
            if isinstance(record, Row):
                cell, label = label, plain_number(label, record.delimiter, options.decimal_comma)
                if guessing and "," in cell and "," not in label:
                    guessing = False
                    print(
                        f"warning: {path}, {where}: reading the label {cell} as {label}. If such "
                        "labels are lists, set data.decimal_comma to false.",
                        file=sys.stderr,
                    )
        except InputError as error:
            raise InputError(f"{path}, {where}: {error}") from None
        value = _find(record, label_key) if label_key else None
        nested = value if isinstance(value, list | dict) else None
        examples.append(Example(prompt, label, where, record if keep_records else None, nested))
    if not examples:
        raise InputError(f"the data file {path} has no records")
    return examples


def fingerprint(examples: Sequence[Example]) -> str:
    """A hash of the prompts and labels, whatever file they came from."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps([example.prompt, example.label], default=str).encode())
    return digest.hexdigest()


def _find(record: Any, key: str) -> Any:
    """The value at a dotted key, or None. Letter case is ignored if there is no exact match."""
    if isinstance(record, list):
        record = {str(index): item for index, item in enumerate(record)}
    if not isinstance(record, dict):
        return None
    if key in record:
        return record[key]
    wanted = _fold(key)
    for name, value in record.items():
        if _fold(name) == wanted:
            return value
    head, dot, rest = key.partition(".")
    return _find(_find(record, head), rest) if dot else None


def _default_template(record: dict[str, Any]) -> str | None:
    """SVAMP and ASDiv keep a problem in two columns, and its question alone has no answer."""
    is_split = _find(record, "prompt") is None and all(
        _find(record, k) for k in ("body", "question")
    )
    return "{body} {question}" if is_split else None


def _keys(record: dict[str, Any], depth: int = 3) -> Iterator[str]:
    for name, value in record.items():
        if isinstance(value, dict) and depth:
            yield from (f"{name}.{key}" for key in _keys(value, depth - 1))
        else:
            yield name


def _require(record: dict[str, Any], key: str) -> Any:
    value = _find(record, key)
    if value is not None:
        return value
    if key in _keys(record):
        raise InputError(f"'{key}' is empty")
    raise InputError(f"there is no column '{key}'. {suggest(key, _keys(record))}")


def _choose(record: dict[str, Any], candidates: Sequence[str], setting: str | None) -> str | None:
    """The first candidate that the record has. Having none is an error, if `setting` is given."""
    for key in candidates:
        if _find(record, key) is not None:
            return key
    if setting is None:
        return None
    for key in candidates:
        if len(candidates) == 1 or key in _keys(record):
            _require(record, key)
    raise InputError(
        f"found none of the columns {', '.join(candidates)}. "
        f"Set {setting} to one of: {', '.join(_keys(record))}."
    )


def _as_text(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, float):
        if math.isnan(value):  # How data frames write an empty cell.
            return ""
        if value.is_integer() and abs(value) <= 2**53:
            value = int(value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _fill(template: str, record: dict[str, Any]) -> str:
    return _PLACEHOLDER.sub(lambda match: _as_text(_require(record, match[1])), template)


def _prompt(record: dict[str, Any], key: str) -> str | Messages:
    value = _require(record, key)
    if isinstance(value, str) and _CHAT_AS_TEXT.match(value):
        value = _parse_chat(value, key)
    if isinstance(value, list):
        value = [_with_plain_content(item) for item in value]
    if isinstance(value, str):
        if not value.strip():
            raise InputError(f"'{key}' is empty")
        return value
    if isinstance(value, list) and value and all(_is_message(item) for item in value):
        return value
    raise InputError(
        f"'{key}' must be text, or a list of messages with a role and content, got {value!r:.60}"
    )


def _parse_chat(text: str, key: str) -> Any:
    """A table has no lists, so its chats are JSON, or Python's syntax if pandas wrote them."""
    text = re.sub(r"\}\n \{", "}, {", text)  # NumPy parts an array's items by line alone.
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    raise InputError(f"'{key}' starts like a list of messages, but does not parse: {text!r:.60}")


def _with_plain_content(message: Any) -> Any:
    """Joins content that is given as a list of text parts."""
    parts = message.get("content") if isinstance(message, dict) else None
    if isinstance(parts, list) and all(isinstance(_find(part, "text"), str) for part in parts):
        return message | {"content": "".join(_find(part, "text") for part in parts)}
    return message


def _is_answered(prompt: str | Messages) -> bool:
    return isinstance(prompt, list) and len(prompt) > 1 and prompt[-1]["role"] == "assistant"


def _last_content(messages: Any) -> str:
    return messages[-1]["content"].strip()


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and all(isinstance(item.get(k), str) for k in ("role", "content"))


def _label(record: dict[str, Any], key: str, required: bool) -> str:
    value = _require(record, key) if required else _find(record, key)
    label = "" if value is None else _as_text(value).strip()
    if required and not label:
        raise InputError(f"'{key}' is empty")
    return label
