"""`minite sensitivity` and `minite distill`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import yaml
from typer import Option

from minite.cli.common import ChatTemplate, Device, Json, PromptKey, print_json, print_table
from minite.support.errors import InputError

ModelPath = Annotated[
    str, Option(help="A BF16 model: a hub name, a folder, a run or a checkpoint.")
]
Data = Annotated[str, Option(help="Prompts for the model to answer. They need no labels.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is at --out.")]


def sensitivity(
    model: ModelPath,
    data: Data,
    recipe: str = "nvfp4",
    out: Annotated[Path | None, Option(help="A YAML file for the new recipe.")] = None,
    fallback: Annotated[str, Option(help="bf16, w8a8, or fp8 for the activations alone.")] = "bf16",
    flops: Annotated[
        float, Option(min=0, max=1, help="The most of the linear layers' FLOPs to spare.")
    ] = 0.1,
    slowdown: Annotated[
        float | None, Option(min=0, help="The most that a decode step may slow, as a share.")
    ] = None,
    prompts: Annotated[int, Option(min=1, help="How many to measure on.")] = 8,
    max_new_tokens: Annotated[int, Option(min=1)] = 128,
    top: Annotated[int, Option(min=0, help="How many GEMMs to list.")] = 20,
    prompt_key: PromptKey = None,
    chat_template: ChatTemplate = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Rank GEMMs by the KL that quantising them costs, and spare the worst."""
    if out and (out.is_dir() or not out.parent.is_dir() or out.suffix not in (".yaml", ".yml")):
        raise InputError(f"--out must be a .yaml file in a folder that exists, got {out}")
    if out and out.exists() and not overwrite:
        raise InputError(f"{out} exists. Choose another --out, or give --overwrite")

    from rich.console import Console
    from rich.progress import track

    from minite.data.examples import DataOptions
    from minite.model import Model
    from minite.ptq.corpus import own_answers
    from minite.ptq.sensitivity import Sensitivity
    from minite.quant.recipe import Recipe
    from minite.runs.sources import Source

    base = Recipe.resolve(recipe)
    exact = Model.from_pretrained(Source.find(model).folder, "bf16", device, masters=True)
    options = DataOptions(data, prompt_key=prompt_key, chat_template=chat_template)
    batches = own_answers(exact, options, prompts, max_new_tokens, at_once=2 * prompts)
    study = Sensitivity(exact, base, fallback, next(batches))
    bar: dict[str, Any] = {"console": Console(stderr=True), "transient": True}
    gemms = sorted(map(study.measure, track(study.patterns, **bar)), key=lambda gemm: -gemm.kl)
    spared, cost = study.choose(gemms, flops, slowdown)
    new, unseen = study.sparing(spared), next(batches)
    if out:
        out.write_text(yaml.safe_dump(new.to_dict(), sort_keys=False))
    figures: dict[str, Any] = {
        "recipe": str(new),
        "kl_before": study.kl_of(base, unseen),
        "kl_after": study.kl_of(new, unseen),
        "flops_spared": sum(gemm.flops_share for gemm in spared),
        "slowdown": cost,
    }
    if as_json:
        print_json(figures | {"gemms": [asdict(g) | {"spared": g in spared} for g in gemms]})
        return
    shown = [gemm for index, gemm in enumerate(gemms) if index < top or gemm in spared]
    rows = ([g.pattern, g.kl, f"{g.flops_share:.2%}", fallback * (g in spared)] for g in shown)
    print_table(["GEMM", "KL", "FLOPs", "spared"], rows)
    print(
        "\nKL on other answers: {kl_before:.4g} -> {kl_after:.4g}. FLOPs spared: "
        "{flops_spared:.1%}. Time of a decode step: {slowdown:+.1%}".format(**figures)
    )
    print(f"recipe: {out or new}")


def distill(
    model: ModelPath,
    data: Data,
    out: Annotated[Path, Option(help="The folder for the new model.")],
    recipe: Annotated[str, Option(help="The one that RL will use.")] = "nvfp4",
    steps: Annotated[int, Option(min=0)] = 100,
    lr: float = 2e-5,
    prompts: Annotated[int, Option(min=1, help="For each step.")] = 16,
    max_new_tokens: Annotated[int, Option(min=1)] = 256,
    smooth: Annotated[bool, Option(help="First move outliers into the weights.")] = True,
    strength: Annotated[float, Option(help="Of smoothing, from 0 to 1.")] = 0.4,
    rounding: Annotated[bool, Option(help="Round weights for the error in their output.")] = True,
    spare: Annotated[float, Option(help="The share of the linear layers' FLOPs to spare.")] = 0.0,
    fallback: Annotated[str, Option(help="The precision of spared layers.")] = "bf16",
    seed: Annotated[int, Option(min=0, max=2**32 - 1)] = 0,
    prompt_key: PromptKey = None,
    system_prompt: str | None = None,
    chat_template: ChatTemplate = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Warm a model up for RL in NVFP4, by distilling it from its own BF16 answers."""
    from minite.data.examples import DataOptions
    from minite.ptq.warm_up import RECIPE_FILE, WarmUp, warm_up
    from minite.quant.recipe import Recipe
    from minite.runs.sources import Source

    figures = warm_up(
        Source.find(model).folder,
        out.expanduser(),
        DataOptions(
            data, prompt_key=prompt_key, system_prompt=system_prompt, chat_template=chat_template
        ),
        Recipe.resolve(recipe),
        WarmUp(
            steps,
            lr,
            prompts,
            max_new_tokens,
            strength if smooth else None,
            seed,
            rounding,
            spare,
            fallback,
        ),
        device,
        overwrite=overwrite,
        report=lambda step, kl: print(f"step {step}/{steps}  KL {kl:.4f}", file=sys.stderr),
    )
    if as_json:
        print_json(figures | {"out": str(out)})
        return
    print("KL to BF16 on held-out answers: {kl_before:.4g} -> {kl_after:.4g}".format(**figures))
    print(f"to train from it: model.path={out} recipe={out / RECIPE_FILE}")
