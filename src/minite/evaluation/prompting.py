"""Asks a run's model as the run did, as far as the prompts at hand allow."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from minite.data.columns import fill, find, placeholders
from minite.data.examples import PROMPT_KEYS, DataOptions, Example
from minite.data.hub import is_dataset, read_dataset
from minite.data.records import read_records
from minite.rollout.environments import Environment
from minite.support.errors import InputError
from minite.support.terminal import printable, warn
from minite.support.text import require_file


def with_run_settings(given: DataOptions, run: DataOptions | None) -> DataOptions:
    """Fills what `given` leaves unset. The run's columns apply only to a set that has them."""
    if run is None:
        return given
    options = _with_chat_settings(given, run)
    record = _first_record(given, run)
    if given.label_key is None and run.label_key and find(record, run.label_key) is not None:
        comma = run.decimal_comma if given.decimal_comma is None else given.decimal_comma
        options = replace(options, label_key=run.label_key, decimal_comma=comma)
    if given.prompt_template is not None:
        return options
    keys = [given.prompt_key] if given.prompt_key else [run.prompt_key, *PROMPT_KEYS]
    key = next((key for key in keys if key and find(record, key) is not None), None)
    if key == run.prompt_key:
        options = replace(options, prompt_key=key)
    template = run.prompt_template or ""
    columns = set(placeholders(template))
    if not given.prompt_key and all(find(record, column) is not None for column in columns):
        return replace(options, prompt_template=template)
    if len(columns) == 1 and key and isinstance(find(record, key), str):
        return replace(
            options, prompt_template=template.replace(f"{{{columns.pop()}}}", f"{{{key}}}")
        )
    if columns:
        _warn_of_template(columns)
    return options


def open_environment(
    model: str, run: Mapping[str, Any], asked: Mapping[str, Any]
) -> Environment | None:
    """The run's `rollout` settings fill those that are not `asked` for."""
    inherited = [key for key in ("environment", "tools") if run.get(key) and asked[key] is None]
    # These name code to run, which a download must not get to choose.
    if inherited and not Path(model).expanduser().is_dir():
        raise InputError(f"{model} was trained on episodes: give --{inherited[0]}, or '' for none")
    for key in inherited:
        print(printable(f"using the run's {key}: {run[key]}"), file=sys.stderr)
    return Environment.of({**run, **{k: v for k, v in asked.items() if v is not None}})


def typed_prompt(
    text: str, given: DataOptions, run: DataOptions | None
) -> tuple[Example, DataOptions]:
    """A prompt from the command line. It fills a template that has one column."""
    template = given.prompt_template
    if template is None and run:
        template = run.prompt_template
    columns = set(placeholders(template or ""))
    if len(columns) == 1:
        text = fill(template or "", dict.fromkeys(columns, text))
    elif columns:
        _warn_of_template(columns)
    return Example(text, "", "its text"), _with_chat_settings(given, run) if run else given


def _with_chat_settings(given: DataOptions, run: DataOptions) -> DataOptions:
    system_prompt = (
        run.system_prompt if given.system_prompt is None else given.system_prompt or None
    )
    return replace(
        given,
        system_prompt=system_prompt,
        chat_template=run.chat_template if given.chat_template is None else given.chat_template,
        chat_template_args=run.chat_template_args | given.chat_template_args,
    )


def _first_record(given: DataOptions, run: DataOptions) -> dict[str, Any]:
    path = given.title
    if is_dataset(path):
        records = read_dataset(path, given.subset, given.split or "train")
    else:
        keys = [given.prompt_key, run.prompt_key, run.label_key, *PROMPT_KEYS]
        hints = [*filter(None, keys), *placeholders(run.prompt_template or "")]
        records = read_records(require_file(path, "data file"), hints)
    return next((record for _, record in records), {})


def _warn_of_template(columns: set[str]) -> None:
    warn(
        f"the prompt template needs the columns {', '.join(sorted(columns))}, so it is left out. "
        "Give another with --prompt-template."
    )
