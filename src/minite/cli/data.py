"""`minite data`."""

from typing import Annotated, Any

import typer

from minite.cli.common import Json, Settings, print_json
from minite.support.terminal import printable

_MAX_CHARS_SHOWN = 4000


def data(
    settings: Settings = None,
    rows: Annotated[int, typer.Option(min=1, help="Rows of each file to measure.")] = 500,
    as_json: Json = False,
) -> None:
    """Show what a run makes of its prompts, and what the reward gives their labels.

    \b
    It takes the settings of `minite train`, and loads no weights:
    minite data model.path=Qwen/Qwen3-0.6B data.path=train.jsonl reward=math
    """
    from minite.diagnosis.preview import preview
    from minite.training.config import TrainConfig

    summaries = preview(TrainConfig.from_words(settings or []), rows)
    if as_json:
        print_json(summaries)
    else:
        print(printable("\n\n".join(map(_describe, summaries))))


def _describe(summary: dict[str, Any]) -> str:
    title = f"{summary['use']}: {summary['path']}"
    title += f", as {summary['name']}" if summary["name"] else ""
    title += f", weight {summary['weight']:g}" if summary["weight"] else ""
    lines = [
        f"rows: {summary['rows']:,} used, {len(summary['skipped']):,} skipped",
        "tokens in {measured:,} prompts: {min} to {max}, median {median}".format(
            measured=summary["measured"], **summary["tokens"]
        ),
        "the first prompt, as the model sees it:",
        *(f"  | {line}" for line in _cut(summary["prompt"], _MAX_CHARS_SHOWN).split("\n")),
    ]
    if summary["label"] or summary["labels"]:
        lines.append(f"its label: {_cut(summary['label'], 200)!r}")
    else:
        lines.append("it has no labels")
    if labels := summary["labels"]:
        lines += [
            f"mean reward for answering with the label: {labels['plain']:.3f} as it is, "
            f"{labels['boxed']:.3f} in \\boxed{{}}",
            f"labels that get less than the best reward either way: {labels['num_low']:,}",
            *(
                f"  {r['where']}: {_cut(r['label'], 80)!r} gets {r['reward']}"
                for r in labels["low"]
            ),
        ]
    return "\n  ".join([title, *lines])


def _cut(text: str, size: int) -> str:
    return text if len(text) <= size else f"{text[: size // 2]} ... {text[-size // 2 :]}"
