"""Picks a prompt and a label out of each record of the data files."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from minite.data.chats import Messages, is_answered, read_prompt, template_arguments
from minite.data.columns import as_text, choose, fill, find, placeholders, require
from minite.data.hub import is_dataset, read_dataset
from minite.data.numbers import LabelColumn
from minite.data.options import DataOptions, DataSource
from minite.data.records import Row, read_records
from minite.data.skips import Skip, Skips, UnusableRow
from minite.support.errors import InputError
from minite.support.text import require_file

PROMPT_KEYS = ("prompt", "question", "problem", "messages", "text", "conversations", "conversation")
LABEL_KEYS = ("label", "reward_model.ground_truth", "final_answer", "answer", "ground_truth")
# Where worked answers stand beside a bare result, supervised training wants the former.
ANSWER_KEYS = ("completion", "response", "output", "solution", "answer", "label")
# About a million tokens. Tokenising much more, only to refuse it, takes minutes.
MAX_PROMPT_CHARS = 1 << 22

# These hold whole chats, which end on the answer.
_TRANSCRIPT_KEYS = ("messages", "conversations", "conversation")


class Example(NamedTuple):
    prompt: str | Messages
    label: str
    where: str
    record: dict[str, Any] | None = None
    nested_label: list[Any] | dict[str, Any] | None = None
    source: DataSource = DataSource()
    template_args: dict[str, Any] | None = None
    """The row's own variables for the chat template, such as its tools."""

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
    options: DataOptions,
    *,
    need_labels: bool,
    keep_records: bool = False,
    limit: int | None = None,
    skipped: list[Skip] | None = None,
    as_answers: bool = False,
    need_prompts: bool = True,
) -> list[Example]:
    """Reads and checks every file whole, and keeps the first `limit` examples of each.

    If a file has no labels and none are needed, each is "". Unusable rows go into `skipped`.
    With `as_answers`, a label is the text to train on. Without `need_prompts`, a file that has
    no column of them gives empty ones.
    """
    examples: list[Example] = []
    for source, own in options.sources():
        reader = (_AnswerReader if as_answers else _Reader)(source, own, need_labels, keep_records)
        reader.need_prompts = need_prompts
        examples += reader.read()[:limit]
        if skipped is not None:
            skipped += reader.skips
    if not examples:
        raise InputError("the list of data files is empty")
    return examples


def load_prompts(options: DataOptions) -> list[Example]:
    """For work that reads no label, and so must not stop at a doubtful one."""
    return load_examples(replace(options, decimal_comma=False), need_labels=False)


def by_source(examples: Sequence[Example]) -> Iterator[tuple[DataSource, list[Example]]]:
    """The examples of one source stand together."""
    for source, group in itertools.groupby(examples, lambda example: example.source):
        yield source, list(group)


def fingerprint(examples: Sequence[Example]) -> str:
    """A hash of the prompts, labels and weights, whatever files they came from."""
    digest = hashlib.sha256()
    for source, group in by_source(examples):
        if source.weight:
            digest.update(repr(source.weight).encode())
        for example in group:
            extra = [example.template_args] if example.template_args else []
            digest.update(json.dumps([example.prompt, example.label, *extra], default=str).encode())
    return digest.hexdigest()


class _Layout(NamedTuple):
    """Where a file keeps its prompts, in a column or else through a template, and its labels."""

    prompt_key: str | None
    template: str
    label_key: str | None


class _Reader:
    need_prompts = True
    _usual_label_keys: Sequence[str] = LABEL_KEYS

    def __init__(
        self, source: DataSource, options: DataOptions, need_labels: bool, keep_records: bool
    ) -> None:
        self.skips = Skips()
        self._source = source
        self._options = options
        self._need_labels = need_labels
        self._keep_records = keep_records
        self._prompt_keys = [options.prompt_key] if options.prompt_key else PROMPT_KEYS
        self._label_keys = [options.label_key] if options.label_key else self._usual_label_keys
        self._numbers = LabelColumn(source.path, options.decimal_comma)

    def read(self) -> list[Example]:
        path, options = self._source.path, self._options
        if is_dataset(path):
            records = read_dataset(path, options.subset, options.split or "train")
        else:
            columns = placeholders(options.prompt_template or "")
            hints = [*self._prompt_keys, *self._label_keys, *columns]
            records = read_records(require_file(path, "data file"), hints)
        examples: list[Example] = []
        layout = None
        for number, (where, record) in enumerate(records, 1):
            try:
                layout = layout or self._find_layout(record)
                examples.append(self._example(layout, where, record))
            except UnusableRow as error:
                self.skips.add(Skip(path, where, str(error)), number)
            except InputError as error:
                raise InputError(f"{path}, {where}: {error}") from None
            except RecursionError:
                raise InputError(f"{path}, {where}: the record is nested too deeply") from None
        self.skips.settle(len(examples) + len(self.skips))
        if not examples:
            raise InputError(f"the data file {path} has no records")
        return examples

    def _find_layout(self, record: dict[str, Any]) -> _Layout:
        template = self._options.prompt_template or ""
        # SVAMP and ASDiv keep a problem in two columns, and its question alone has no answer.
        is_guessed = not (template or self._options.prompt_key) and find(record, "prompt") is None
        if is_guessed and find(record, "body") and find(record, "question"):
            template = "{body} {question}"
        setting = "data.prompt_key" if self.need_prompts or self._options.prompt_key else None
        key = None if template else choose(record, self._prompt_keys, setting)
        has_answer = key in _TRANSCRIPT_KEYS and is_answered(read_prompt(find(record, key), key))
        required = (self._need_labels and not has_answer) or self._options.label_key is not None
        label_key = choose(record, self._label_keys, "data.label_key" if required else None)
        return _Layout(key, template, label_key)

    def _example(self, layout: _Layout, where: str, record: dict[str, Any]) -> Example:
        prompt = _prompt(layout, record, may_be_empty=not self.need_prompts)
        value = find(record, layout.label_key) if layout.label_key else None
        label = as_text(value).strip()
        if layout.prompt_key in _TRANSCRIPT_KEYS and isinstance(prompt, list):
            if is_answered(prompt):
                prompt, label = prompt[:-1], label or prompt[-1]["content"].strip()
            # ShareGPT keeps the system message in a column of its own.
            system = find(record, "system") if layout.prompt_key != "messages" else None
            if system and isinstance(system, str) and prompt[0]["role"] != "system":
                prompt = [{"role": "system", "content": system}, *prompt]
        if self._need_labels and (not label or value == []):
            if layout.label_key is None:
                raise UnusableRow("the chat does not end on an answer")
            require(record, layout.label_key)
            raise UnusableRow(f"'{layout.label_key}' is empty")
        if isinstance(record, Row) and record.delimiter:
            label = self._numbers.plain(label, record.delimiter, where)
        nested = value if isinstance(value, list | dict) else None
        kept = record if self._keep_records else None
        return Example(prompt, label, where, kept, nested, self._source, template_arguments(record))


class _AnswerReader(_Reader):
    """Answers stay as they are written, and a chat's own last turn wins over a label beside it."""

    _usual_label_keys = ANSWER_KEYS

    def _example(self, layout: _Layout, where: str, record: dict[str, Any]) -> Example:
        turns = _prompt(layout, record)
        if layout.prompt_key in _TRANSCRIPT_KEYS and is_answered(turns):
            layout = layout._replace(label_key=self._options.label_key)
        example = super()._example(layout, where, dict(record))  # A Row has its numbers rewritten.
        if layout.label_key is None:
            turns = turns[-1:]
        elif (
            (value := example.nested_label)
            and isinstance(value, list)
            and isinstance(value[0], dict)
        ):
            turns = read_prompt(value, layout.label_key)
        else:
            return example
        if isinstance(turns, str) or len(turns) > 1 or turns[0].get("tool_calls"):
            raise UnusableRow("the answer must be text, or one message without tool calls")
        if not (text := turns[0]["content"].strip()):
            raise UnusableRow("the answer is empty")
        return example._replace(label=text, nested_label=None)


def _prompt(layout: _Layout, record: dict[str, Any], may_be_empty: bool = False) -> str | Messages:
    key = layout.prompt_key
    value = require(record, key) if key else fill(layout.template, record)
    if isinstance(value, str):
        _check_size(len(value))
        if not (value.strip() or may_be_empty):
            raise UnusableRow(f"'{key or layout.template}' is empty")
    prompt = read_prompt(value, key) if key else value
    if isinstance(prompt, list):
        _check_size(sum(len(message["content"]) for message in prompt))
    return prompt


def _check_size(num_chars: int) -> None:
    if num_chars > MAX_PROMPT_CHARS:
        raise UnusableRow(
            f"the prompt is too long. It has {num_chars:,} characters, and the limit is "
            f"{MAX_PROMPT_CHARS:,}."
        )
