"""The `minite` command.

Each command has a file of its own, and imports torch only once it runs, so that `--help` is quick.
Exit status: 0 done, 1 a check failed, 2 bad input.
"""

import io
import os
import sys

import typer

from minite.cli import (
    analyze,
    bench,
    data,
    demo,
    doctor,
    evaluate,
    export,
    gap,
    generate,
    ptq,
    recipes,
    report,
    serve,
    train,
)
from minite.support.terminal import command_with, printable

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command()(train.train)
app.command()(train.sft)
app.command()(data.data)
app.command()(gap.gap)
app.command()(analyze.analyze)
app.command()(report.report)
app.command()(export.export)
app.command()(export.verify)
app.command()(generate.generate)
app.command()(serve.serve)
app.command("eval")(evaluate.evaluate)
app.command()(ptq.sensitivity)
app.command()(ptq.distill)
app.command()(bench.bench)
app.command()(bench.profile)
app.command()(doctor.doctor)
app.command()(recipes.recipes)


@app.callback()
def _root(context: typer.Context) -> None:
    """GRPO for language models in NVFP4, with a sampler-learner gap of exactly zero."""
    command = context.command.commands[context.invoked_subcommand]  # type: ignore[attr-defined]
    context.with_resource(command_with({flag for one in command.params for flag in one.opts}))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Prompts have letters that a locale may lack.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="minite")
    # The C++ core reports bad input as ValueError, and a build for another torch as ImportError.
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        is_bug = isinstance(error, RuntimeError) and type(error).__name__ != "OutOfMemoryError"
        if is_bug or os.environ.get("MINITE_TRACEBACK"):
            raise
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
