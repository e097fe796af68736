"""Options and output that several commands share."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from minite.support.json_values import json_safe
from minite.support.terminal import printable

Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG.yaml] [KEY=VALUE]...", help="A file of settings, then changes to them."
    ),
]
Seed = Annotated[int, typer.Option(help="For the random draws.")]
MaxNewTokens = Annotated[int, typer.Option(min=1, max=2**31 - 1, help="The longest answer.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:N, or auto for a GPU if there is one.")]
PromptKey = Annotated[str | None, typer.Option(help="The column with the prompts.")]
ChatTemplate = Annotated[bool | None, typer.Option(help="Default: if the model has one.")]


def print_json(value: Any) -> None:
    print(json.dumps(json_safe(value), indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Plain columns, which survive a pipe or a narrow terminal uncut."""
    cells = [
        header,
        *([f"{v:.4g}" if isinstance(v, float) else printable(v) for v in r] for r in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
