"""`minite eval`."""

import json
import sys
from contextlib import ExitStack
from typing import Annotated, Any

from typer import Option

from minite.cli.common import ChatTemplate, Device, Json, print_json, print_table
from minite.support.errors import InputError, suggest

_TASKS = ("math", "lambada", "kl")
_EACH = "One for all sets, or one for each."


def evaluate(
    model: Annotated[str, Option(help="A Hugging Face name, a model's folder or a run's.")],
    data: Annotated[list[str], Option(help="A set. Repeat it for several, and their mean.")],
    task: Annotated[str, Option(help="math, lambada, or kl for the KL to BF16.")] = "math",
    recipe: Annotated[
        str | None, Option(help="Default: the run's or the checkpoint's, or else nvfp4.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="The first so many of each set.")] = None,
    errors: Annotated[
        bool, Option("--errors", help="Tell quantisation, conversion and mismatch apart.")
    ] = False,
    export: Annotated[str | None, Option(help="For --errors. Default: a fresh export.")] = None,
    reference: Annotated[str | None, Option(help="For kl: the BF16 model, if another.")] = None,
    samples: Annotated[int, Option(min=1, help="Answers for each problem.")] = 1,
    max_new_tokens: Annotated[int, Option(min=1)] = 1024,
    temperature: Annotated[
        float | None, Option(min=0, help="Default: 0 for one sample, else 1.")
    ] = None,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
    reward: Annotated[str, Option(help="What scores a maths answer, as in training.")] = "math",
    instruction: Annotated[
        str | None, Option(help="Follows each problem. Default, for math: a request for \\boxed{}.")
    ] = None,
    prompt_key: Annotated[list[str] | None, Option(help=f"The prompts' column. {_EACH}")] = None,
    label_key: Annotated[list[str] | None, Option(help=f"The answers' column. {_EACH}")] = None,
    prompt_template: Annotated[str | None, Option(help="Such as '{Body} {Question}'.")] = None,
    system_prompt: str | None = None,
    split: Annotated[str, Option(help="Of a data set on the hub.")] = "test",
    chat_template: ChatTemplate = None,
    chat_template_args: Annotated[str, Option(help='JSON: {"enable_thinking": false}.')] = "{}",
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Score a model: pass@1 on maths, LAMBADA's last word, or KL to BF16."""
    if task not in _TASKS:
        raise InputError(f"unknown task '{task}'. {suggest(task, _TASKS)}")
    if (errors and task == "kl") or (export and not errors) or (reference and task != "kl"):
        raise InputError(
            "--errors goes with math or lambada, --export with it, --reference with kl"
        )
    keys = _for_each(data, prompt_key, "--prompt-key"), _for_each(data, label_key, "--label-key")
    shared = {
        "split": split,
        "prompt_template": prompt_template,
        "system_prompt": system_prompt,
        "chat_template": chat_template,
        "chat_template_args": _json_object(chat_template_args),
    }

    from minite.data.examples import DataOptions
    from minite.data.prompts import load_tokenizer
    from minite.evaluation import scores, tasks
    from minite.evaluation.errors import error_table
    from minite.model.files import find_folder, read_config
    from minite.quant.recipe import Recipe
    from minite.rewards import Reward
    from minite.runs.sources import Source

    source = Source.find(model)
    chosen = Recipe.resolve(recipe) if recipe else source.recipe
    reading = (limit, load_tokenizer(source.folder), read_config(source.folder).max_positions)
    sampling = tasks.Sampling(samples, max_new_tokens, temperature, top_p, top_k, seed)
    if instruction is None:
        instruction = tasks.INSTRUCTION if task == reward == "math" and not prompt_template else ""
    with ExitStack() as resources:
        judge = resources.enter_context(Reward(reward)) if task == "math" else None
        sets: list[tasks.EvalSet] = []
        for path, prompts, labels in zip(data, *keys, strict=True):
            options = DataOptions(path, prompt_key=prompts, label_key=labels, **shared)  # type: ignore[arg-type]
            if task == "lambada":
                sets.append(tasks.Passages(options, *reading))
            else:
                sets.append(tasks.Problems(options, *reading, sampling, judge, instruction))

        if errors:
            exported = find_folder(export) if export else None
            rows = error_table(source.folder, chosen or Recipe(), sets, exported, device)
            _print_errors(rows, as_json)
            return
        loaded = scores.load_for(sets, source.folder, chosen, device)
        print(loaded.describe(), file=sys.stderr)
        if task == "kl":
            exact = scores.load_for(sets, Source.find(reference or model).folder, "bf16", device)
            _check_reference(exact, loaded)
            result = scores.divergences(loaded, exact, sets)
        else:
            result = scores.accuracies(loaded, sets)
    _print_scores({"task": task, "recipe": str(loaded.recipe), **result}, as_json)


def _for_each(data: list[str], values: list[str] | None, option: str) -> list[str | None]:
    if values and len(values) not in (1, len(data)):
        raise InputError(f"give {option} once, or once for each of the {len(data)} sets")
    given = [value or None for value in values or [""]]
    return given * (len(data) // len(given))


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise InputError(f"--chat-template-args must be a JSON object, got {text}")
    return value


def _check_reference(reference: Any, model: Any) -> None:
    if reference.prepacked:
        raise InputError(f"{reference.folder} is quantised: give the BF16 model as --reference")
    if reference.config.vocab_size != model.config.vocab_size:
        raise InputError(f"{reference.folder} and {model.folder} have different vocabularies")


def _print_scores(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(result)
        return
    rows = result["sets"] + [result | {"name": "mean"}] * (len(result["sets"]) > 1)
    print_table(list(rows[0]), ([_cell(row, column) for column in rows[0]] for row in rows))


def _print_errors(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json({"accuracy": rows[1]["accuracy"], "n": rows[1]["n"], "rows": rows})
        return
    scores = [key for key in ("name", "accuracy", "interval", "perplexity") if key in rows[0]]
    kinds = ("quantisation", "conversion")

    def cells(row: dict[str, Any]) -> list[Any]:
        error = f"{100 * row['error']:+.1f} points, KL {row['kl']:.3g}"
        errors = [error if row["kind"] == kind else "" for kind in kinds]
        return [*(_cell(row, key) for key in scores), *errors, row["mismatch"]]

    print_table([*scores, *(f"{kind} error" for kind in kinds), "mismatch"], map(cells, rows))


def _cell(row: dict[str, Any], key: str) -> Any:
    if key == "interval":
        return "{:.1%} to {:.1%}".format(*row[key])
    return f"{row[key]:.1%}" if key == "accuracy" else row.get(key, "")
