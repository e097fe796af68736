"""`minite analyze`."""

from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from minite.cli.common import Json, print_json, print_table
from minite.support.errors import InputError

SamplerKey = Annotated[str | None, typer.Option(help="The field with the sampler's log-probs.")]
_ENDINGS = (".pt", ".jsonl", ".json", ".gz", ".parquet", ".safetensors")


def analyze(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...", help="slime's .pt dumps, JSONL, Parquet, safetensors, or folders."
        ),
    ],
    learner_key: Annotated[
        str | None, typer.Option(help="The field with the learner's log-probs.")
    ] = None,
    sampler_key: SamplerKey = None,
    tail_threshold: Annotated[
        float | None, typer.Option(help="A healthy run's 5% quantile. Default: that of the files.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Describe the gap in another framework's rollouts, and what each correction would do."""
    from minite.diagnosis import analysis
    from minite.diagnosis.responses import read_log_probs

    paths = [path for file in files for path in _expand(file)]
    responses = chain.from_iterable(read_log_probs(p, learner_key, sampler_key) for p in paths)
    print_figures(analysis.analyze(responses, tail_threshold), as_json)


def print_figures(figures: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(figures)
        return
    scalars = [item for item in figures.items() if not isinstance(item[1], list | dict)]
    print_table(("gap", "learner minus sampler"), scalars)
    if corrections := figures.get("corrections"):
        print()
        header = ("correction", *corrections["tis"])
        print_table(header, [(name, *row.values()) for name, row in corrections.items()])
        if "triage" not in corrections:
            print("The quadrants, the tail and triage need an 'advantage' in each record.")


def _expand(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    folder = path / "train_data" if (path / "train_data").is_dir() else path
    files = sorted(file for file in folder.iterdir() if file.suffix.lower() in _ENDINGS)
    if not files:
        raise InputError(f"{folder} has no file that ends in {', '.join(_ENDINGS)}")
    return files
