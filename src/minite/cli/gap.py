"""`minite gap`."""

import sys
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from minite.cli.analyze import SamplerKey, print_figures
from minite.cli.common import (
    ChatTemplate,
    Device,
    Json,
    MaxNewTokens,
    PromptKey,
    Seed,
    print_json,
    print_table,
)
from minite.support.errors import InputError


def gap(
    model: Annotated[str, Option(help="A Hugging Face name or a folder.")],
    data: Annotated[str | None, Option(help="A file of prompts.")] = None,
    recipe: Annotated[
        str | None, Option(help="The learner's. Default: nvfp4, or an NVFP4 checkpoint's own.")
    ] = None,
    sampler_recipe: Annotated[str | None, Option(help="Default: the learner's.")] = None,
    sampler_model: Annotated[
        str | None, Option(help="Sample from this export, by default as other engines run it.")
    ] = None,
    ladder: Annotated[
        bool, Option("--ladder", help="Change one thing at a time, and print each gap.")
    ] = False,
    align: Annotated[
        bool, Option("--align", help="Name the first layer, operation and token that differ.")
    ] = False,
    tolerance: Annotated[float, Option(min=0, help="The relative error that --align lets by.")] = 0,
    transformers: Annotated[
        bool, Option("--transformers", help="Make the learner a converted transformers model.")
    ] = False,
    rollouts: Annotated[
        Path | None, Option(help="Re-score an outside sampler's token ids instead of sampling.")
    ] = None,
    sampler_key: SamplerKey = None,
    limit: Annotated[int | None, Option(min=1, help="Default: 8 prompts, or all rollouts.")] = None,
    n: Annotated[int, Option(min=1, help="Answers for each prompt.")] = 2,
    max_new_tokens: MaxNewTokens = 64,
    temperature: Annotated[float, Option(min=0.001, help="Of both sides.")] = 1.0,
    seed: Seed = 0,
    prompt_key: PromptKey = None,
    chat_template: ChatTemplate = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Measure learner minus sampler log-probs.

    Exits with 1 if a recipe that promises zero gap shows one, or if --align finds a difference.
    """
    if (data is None) == (rollouts is None):
        raise InputError("give either --data, to sample, or --rollouts, to re-score")
    compares = bool(sampler_recipe or sampler_model or align or transformers)
    if [ladder, bool(rollouts), compares].count(True) > 1:
        raise InputError(
            "--ladder and --rollouts go neither together nor with --sampler-recipe, "
            "--sampler-model, --align or --transformers"
        )

    from minite.data.examples import DataOptions, load_prompts
    from minite.diagnosis.analysis import analyze
    from minite.diagnosis.gap import rescore
    from minite.diagnosis.responses import read_tokens
    from minite.model import Model
    from minite.quant.recipe import Recipe
    from minite.rollout.workload import Workload
    from minite.runs.sources import Source

    learner_side, sampler_side = (
        Recipe.resolve(r) if r else None for r in (recipe, sampler_recipe)
    )
    source = Source.find(model)
    learner_side = learner_side or source.recipe
    if rollouts:
        responses = list(islice(read_tokens(rollouts, sampler_key), limit))
        scorer = Model.from_pretrained(source.folder, learner_side, device, masters=False)
        print(scorer.describe(), file=sys.stderr)
        print_figures(analyze(rescore(scorer, responses, temperature)), as_json)
        return

    options = DataOptions(data or "", prompt_key=prompt_key, chat_template=chat_template)
    examples = load_prompts(options)[: limit or 8]
    ours = Model.from_pretrained(source.folder, learner_side, device)
    if (ladder or transformers) and not ours.has_masters:
        raise InputError(f"{model} is quantised already: give the BF16 model that it came from")
    print(ours.describe(), file=sys.stderr)
    sampling = {"n": n, "temperature": temperature, "seed": seed}
    workload = Workload.of(examples, options, ours, max_new_tokens, **sampling)
    workload.calibrated(ours)
    if ladder:
        _print_ladder(ours, workload, as_json)
        return

    sampler = ours
    if sampler_model:
        folder = Source.find(sampler_model).folder
        other = Model.from_pretrained(folder, sampler_side, device, masters=False)
        sampler = workload.calibrated(other)
    elif sampler_side and sampler_side != ours.recipe:
        sampler = workload.calibrated(ours.with_recipe(sampler_side))
    learner = _load_transformers(ours) if transformers else ours
    if align:
        failed = _print_alignment(sampler, learner, workload, tolerance, as_json)
    else:
        figures = workload.measure(sampler, learner)
        print_figures(figures, as_json)
        failed = sampler is learner and ours.recipe.zero_gap and figures["max_abs"] != 0
    raise typer.Exit(int(failed))


def _load_transformers(ours: Any) -> Any:
    from minite.diagnosis.transformers_learner import TransformersLearner

    return TransformersLearner.load(ours.folder, ours.device).convert(ours.recipe)


def _print_ladder(model: Any, workload: Any, as_json: bool) -> None:
    from minite.diagnosis.ladder import climb

    rows = list(climb(model, workload))
    if as_json:
        print_json({"rows": rows})
        return
    columns = ("name", "learner", "sampler", "mean_abs", "max_abs", "tokens")
    print_table(columns, ([row[column] for column in columns] for row in rows))


def _print_alignment(
    sampler: Any, learner: Any, workload: Any, tolerance: float, as_json: bool
) -> bool:
    from minite.diagnosis.alignment import first_difference
    from minite.diagnosis.traces import trace_decoding, trace_forward

    for index, prompt in enumerate(workload.prompts):
        tokens, decoded = trace_decoding(sampler, prompt, **workload.sampling)
        scored = trace_forward(learner, prompt, tokens, workload.temperature)
        if difference := first_difference(decoded, scored, tolerance):
            if as_json:
                print_json({"aligned": False, "prompt": index, **asdict(difference)})
            else:
                print(f"prompt {index} ({len(prompt)} tokens): the paths part at {difference}")
            return True
    if as_json:
        print_json({"aligned": True})
    else:
        print(f"every operation agrees, on {len(workload.prompts)} prompts and their answers")
    return False
