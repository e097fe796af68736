"""`minite export` and `minite verify`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from minite.cli.common import ChatTemplate, Device, Json, PromptKey, print_json
from minite.support.terminal import printable

_FAULTS_SHOWN = 20


def export(
    model: Annotated[
        str, Argument(help="A run's folder, a model's folder or a Hugging Face name.")
    ],
    out: Annotated[Path, Option(help="The folder to write.")],
    format: Annotated[str, Option(help="modelopt, compressed-tensors or bf16.")] = "modelopt",
    recipe: Annotated[str | None, Option(help="Default: the run's, or else nvfp4.")] = None,
    data: Annotated[
        str | None, Option(help="Prompts to calibrate W4A4's input scales on. Default: the run's.")
    ] = None,
    limit: Annotated[int, Option(min=1, help="How many prompts to calibrate on.")] = 64,
    prompt_key: PromptKey = None,
    chat_template: ChatTemplate = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model at --out.")] = False,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Write a checkpoint that other engines load."""
    from minite.checkpoint import export as exporting
    from minite.data.examples import DataOptions

    options = data and DataOptions(data, prompt_key=prompt_key, chat_template=chat_template)
    summary = exporting.export(
        model,
        out,
        format,
        recipe,
        data=options or None,
        calibration_prompts=limit,
        device=device,
        overwrite=overwrite,
    )
    layers = summary["layers"]
    if layers["w4a4"]:
        print(
            "note: other engines scale activations by the stored input scales, not row by row as "
            "minite does. `minite gap --sampler-model` and `minite eval --errors` show the cost.",
            file=sys.stderr,
        )
    elif layers["w4a16"]:
        print(
            "note: other engines will run this as W4A16. For W4A4, export with NVFP4 activations "
            "in the recipe and --data to calibrate on.",
            file=sys.stderr,
        )
    if as_json:
        print_json(summary)
        return
    counts = ", ".join(f"{count} {kind.upper()}" for kind, count in layers.items() if count)
    print(f"wrote {summary['bytes'] / 2**20:.1f} MiB to {out}; linear layers: {counts}")


def verify(
    folder: Annotated[str, Argument(help="The checkpoint to check.")],
    against: Annotated[str, Option(help="The model or run that it was made from.")],
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Compare a checkpoint with its source, by tensors and logits. Exits with 1 on a fault."""
    from minite.checkpoint import verify as verifying

    verdict = verifying.verify(folder, against, device)
    faults = verdict.faults
    if as_json:
        print_json({"ok": not faults, **asdict(verdict), "faults": [f._asdict() for f in faults]})
    elif faults:
        for tensor, cause in faults[:_FAULTS_SHOWN]:
            print(printable(f"fault: {tensor} {cause}"))
        if len(faults) > _FAULTS_SHOWN:
            print(f"and {len(faults) - _FAULTS_SHOWN} more, which --json lists")
    else:
        match = "equal the recipe's" if verdict.exact else "agree within quantising error"
        print(
            f"ok: {verdict.tensors} tensors and the logits {match}. Largest relative error of a "
            f"weight: {verdict.worst_error:.3g}. KL to BF16 with BF16 activations: {verdict.kl:.3g}"
        )
    raise Exit(int(bool(faults)))
