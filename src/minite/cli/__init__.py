"""The `minite` command.

Each command has a file of its own, and imports torch only once it runs, so that `--help` is quick.
Exit status: 0 done, 1 a check failed, 2 bad input.
"""

import os
import sys

import typer

from minite.cli import (
    analyze,
    bench,
    demo,
    doctor,
    evaluate,
    export,
    gap,
    ptq,
    recipes,
    report,
    train,
)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command()(train.train)
app.command()(gap.gap)
app.command()(analyze.analyze)
app.command()(report.report)
app.command()(export.export)
app.command()(export.verify)
app.command("eval")(evaluate.evaluate)
app.command()(ptq.sensitivity)
app.command()(ptq.distill)
app.command()(bench.bench)
app.command()(bench.profile)
app.command()(doctor.doctor)
app.command()(recipes.recipes)


@app.callback()
def _root() -> None:
    """GRPO for language models in NVFP4, with a sampler-learner gap of exactly zero."""


def main() -> None:
    try:
        app(prog_name="minite")
    # The C++ core reports bad input as ValueError, and a build for another torch as ImportError.
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        is_bug = isinstance(error, RuntimeError) and type(error).__name__ != "OutOfMemoryError"
        if is_bug or os.environ.get("MINITE_TRACEBACK"):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
