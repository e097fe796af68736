"""The settings that say where prompts are, and how to read them."""

from dataclasses import asdict, replace
from pathlib import PurePath
from typing import Any, NamedTuple

from minite.support.errors import InputError
from minite.support.options import PathText, section, setting


@section()
class DataFile:
    """An entry of `data.path` or `eval.path`. What it leaves unset comes from `data.*`."""

    path: PathText = setting("", "A file of prompts, or a data set on the hub")
    name: str | None = setting(None, "Its name in the metrics. By default the file's")
    weight: float | None = setting(None, "Its share of the prompts drawn", ge=1e-6, le=1e9)
    subset: str | None = setting(None, "In place of `data.subset`")
    split: str | None = setting(None, "In place of `data.split` or `eval.split`")
    prompt_key: str | None = setting(None, "In place of `data.prompt_key`")
    label_key: str | None = setting(None, "In place of `data.label_key`")
    prompt_template: str | None = setting(None, "In place of `data.prompt_template`")
    decimal_comma: bool | None = setting(None, "In place of `data.decimal_comma`")

    def __post_init__(self) -> None:
        if not self.path:
            raise InputError("an entry has no path. Write it as {path: a.jsonl, weight: 2}")


class DataSource(NamedTuple):
    """Where an example is from. A lone path has no name, and a list may have no weights."""

    path: str = ""
    name: str = ""
    weight: float | None = None


@section("data")
class DataOptions:
    path: PathText | list[PathText | DataFile] = setting(
        "", "A file of prompts or a data set on the hub, or a list of them with weights"
    )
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

    def sources(self) -> list[tuple[DataSource, "DataOptions"]]:
        """Each source, with the settings that it is read by."""
        if isinstance(self.path, str):
            return [(DataSource(self.path), self)]
        files = [DataFile(entry) if isinstance(entry, str) else entry for entry in self.path]
        is_weighted = len(files) > 1 and any(file.weight for file in files)
        sources = []
        for file, name in zip(files, _names(files), strict=True):
            own = asdict(file) | {"name": None, "weight": None}
            if file.prompt_key and not file.prompt_template:
                own["prompt_template"] = ""
            options = replace(self, **{k: value for k, value in own.items() if value is not None})
            weight = (file.weight or 1.0) if is_weighted else None
            sources.append((DataSource(file.path, name, weight), options))
        return sources

    @property
    def title(self) -> str:
        """The paths, for a message."""
        return ", ".join(source.path for source, _ in self.sources())


def _names(files: list[DataFile]) -> list[str]:
    """A file's name without its endings, or its folder's where many are called `test.jsonl`."""
    paths = [PurePath(file.path) for file in files]
    stems = [PurePath(path.name.removesuffix(".gz")).stem or "data" for path in paths]
    names = [
        file.name or (stem if stems.count(stem) == 1 else file.subset or path.parent.name or stem)
        for file, path, stem in zip(files, paths, stems, strict=True)
    ]
    for file, name in zip(files, names, strict=True):
        if names.count(name) > 1:
            raise InputError(
                f"two sources are called '{name}'. Give each a name of its own, as in "
                f"{{path: {file.path}, name: first}}"
            )
    return names
