"""`minite eval`."""

import sys
from contextlib import ExitStack
from typing import Annotated, Any

from typer import Option

from minite.cli import sampling as options
from minite.cli.common import (
    ChatTemplate,
    Device,
    Json,
    MaxNewTokens,
    Seed,
    print_json,
    print_table,
)
from minite.support.errors import InputError, suggest

_TASKS = ("math", "lambada", "kl")
_SCORES = ("name", "accuracy", "interval", "reward", "reward_interval", "perplexity")
_EACH = "One for all sets, or one for each."


def evaluate(
    model: options.ModelName,
    data: Annotated[list[str], Option(help="A set. Repeat it for several, and their mean.")],
    task: Annotated[str, Option(help="math, lambada, or kl for the KL to BF16.")] = "math",
    recipe: options.RecipeName = None,
    limit: options.Limit = None,
    out: options.Out = None,
    errors: Annotated[
        bool, Option("--errors", help="Tell quantisation, conversion and mismatch apart.")
    ] = False,
    export: Annotated[str | None, Option(help="For --errors. Default: a fresh export.")] = None,
    reference: Annotated[str | None, Option(help="For kl: the BF16 model, if another.")] = None,
    samples: options.Samples = 1,
    max_new_tokens: MaxNewTokens = 1024,
    temperature: options.Temperature = None,
    top_p: options.TopP = 1.0,
    top_k: options.TopK = 0,
    seed: Seed = 0,
    stop_token: options.StopTokens = None,
    reward: Annotated[
        list[str] | None, Option(help="As in training; repeat it for several. Default: math.")
    ] = None,
    reward_weight: Annotated[list[float] | None, Option(help="One for each reward.")] = None,
    reward_time_limit: Annotated[
        float | None, Option(min=0.01, max=86400, help="Seconds for a check.")
    ] = None,
    reward_workers: Annotated[
        int | None, Option(min=1, max=256, help="Most processes for a reward.")
    ] = None,
    instruction: Annotated[
        str | None,
        Option(help="Follows each problem. Default, for math and no run: asks for \\boxed{}."),
    ] = None,
    prompt_key: Annotated[list[str] | None, Option(help=f"The prompts' column. {_EACH}")] = None,
    label_key: Annotated[list[str] | None, Option(help=f"The answers' column. {_EACH}")] = None,
    prompt_template: options.PromptTemplate = None,
    system_prompt: options.SystemPrompt = None,
    split: options.Split = "test",
    chat_template: ChatTemplate = None,
    chat_template_args: options.ChatTemplateArgs = "{}",
    device: Device = "auto",
    as_json: Json = False,
    subset: options.Subset = None,
    decimal_comma: options.DecimalComma = None,
    environment: Annotated[
        str | None,
        Option(help="file.py:Class to play episodes in. Default: the run's. '' is none."),
    ] = None,
    tools: Annotated[
        list[str] | None,
        Option(help="file.py:function; repeat it for several. Default: the run's."),
    ] = None,
    max_turns: Annotated[int | None, Option(min=1, help="Default: the run's.")] = None,
    max_turn_tokens: Annotated[int | None, Option(min=1, help="Default: the run's.")] = None,
    tool_time_limit: Annotated[float | None, Option(min=0.01, max=86400)] = None,
) -> None:
    """Score a model: pass@1 on maths, LAMBADA's last word, or KL to BF16."""
    if task not in _TASKS:
        raise InputError(f"unknown task '{task}'. {suggest(task, _TASKS)}")
    if (errors and task == "kl") or (export and not errors) or (reference and task != "kl"):
        raise InputError(
            "--errors goes with math or lambada, --export with it, --reference with kl"
        )
    if out and (errors or task != "math"):
        raise InputError("--out saves sampled answers, so it goes with math and without --errors")
    keys = _for_each(data, prompt_key, "--prompt-key"), _for_each(data, label_key, "--label-key")
    shared = {
        "subset": subset,
        "split": split,
        "decimal_comma": options.truth(decimal_comma),
        "prompt_template": prompt_template,
        "system_prompt": system_prompt,
        "chat_template": chat_template,
        "chat_template_args": options.json_object(chat_template_args),
    }

    from minite.data.examples import DataOptions
    from minite.data.prompts import load_tokenizer
    from minite.evaluation import answering, scores, tasks
    from minite.evaluation.errors import error_table
    from minite.evaluation.prompting import open_environment, with_run_settings
    from minite.model.files import find_folder, read_config
    from minite.quant.recipe import Recipe
    from minite.rewards import Reward
    from minite.runs.sources import Source

    file = answering.answers_file(out, data) if out else None
    source = Source.find(model)
    chosen = Recipe.resolve(recipe) if recipe else source.recipe
    reading = (limit, load_tokenizer(source.folder), read_config(source.folder).max_positions)
    stops = source.stop_tokens if stop_token is None else list(filter(None, stop_token))
    asked = {
        "environment": environment,
        "tools": tools and list(filter(None, tools)),
        "max_turns": max_turns,
        "max_turn_tokens": max_turn_tokens,
        "tool_time_limit": tool_time_limit,
    }
    if task != "math" and any(asked.values()):
        raise InputError(f"--task {task} plays no episodes: remove their options")
    world = open_environment(model, source.rollout, asked) if task == "math" else None
    draws = samples, max_new_tokens, temperature, top_p, top_k, seed
    sampling = tasks.Sampling(*draws, stops, world)
    rewards = world.choose_rewards(reward or "math") if world else reward or ["math"]
    if instruction is None:  # A run is asked as it was in training.
        is_bare = task == "math" and "math" in rewards and not (prompt_template or source.data)
        instruction = tasks.INSTRUCTION if is_bare else ""
    with ExitStack() as resources:
        if world:
            resources.callback(world.close)
        judge = None
        if task == "math":
            judge = Reward(
                rewards, reward_time_limit, weights=reward_weight or (), workers=reward_workers
            )
            resources.enter_context(judge)
        sets: list[tasks.EvalSet] = []
        for path, prompts, labels in zip(data, *keys, strict=True):
            given = DataOptions(path, prompt_key=prompts, label_key=labels, **shared)  # type: ignore[arg-type]
            if task == "lambada":
                sets.append(tasks.Passages(given, *reading))
            else:
                given = with_run_settings(given, source.data)
                sets.append(tasks.Problems(given, *reading, sampling, judge, instruction))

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
    if file:
        problems = (one for one in sets if isinstance(one, tasks.Problems))
        answering.save_answers(file, (answer for one in problems for answer in one.answers))


def _for_each(data: list[str], values: list[str] | None, option: str) -> list[str | None]:
    if values and len(values) not in (1, len(data)):
        raise InputError(f"give {option} once, or once for each of the {len(data)} sets")
    given = [value or None for value in values or [""]]
    return given * (len(data) // len(given))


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
    columns = _columns(rows)
    print_table(columns, ([_cell(row, column) for column in columns] for row in rows))


def _print_errors(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        online = {key: rows[1][key] for key in ("accuracy", "reward", "n") if key in rows[1]}
        print_json({**online, "rows": rows})
        return
    scores = [key for key in _columns(rows) if key in _SCORES]
    kinds = ("quantisation", "conversion")

    def cells(row: dict[str, Any]) -> list[Any]:
        is_share = "accuracy" in scores
        change = f"{100 * row['error']:+.1f} points" if is_share else f"{row['error']:+.3g}"
        error = f"{change}, KL {row['kl']:.3g}"
        errors = [error if row["kind"] == kind else "" for kind in kinds]
        return [*(_cell(row, key) for key in scores), *errors, row["mismatch"]]

    print_table([*scores, *(f"{kind} error" for kind in kinds), "mismatch"], map(cells, rows))


def _columns(rows: list[dict[str, Any]]) -> list[str]:
    """Accuracy only if every row has one, and the mean reward only if it tells more."""
    hidden = {"sets", "task", "recipe"}
    if not all("accuracy" in row for row in rows):
        hidden |= {"accuracy", "interval"}
    elif all(row.get("reward") == row["accuracy"] for row in rows):
        hidden |= {"reward", "reward_interval"}
    return [key for key in dict.fromkeys(key for row in rows for key in row) if key not in hidden]


def _cell(row: dict[str, Any], key: str) -> Any:
    if key not in row:
        return ""
    if key.endswith("interval") and key in _SCORES:
        return ("{:.1%} to {:.1%}" if key == "interval" else "{:.4g} to {:.4g}").format(*row[key])
    return f"{row[key]:.1%}" if key in ("accuracy", "pass_at_n") else row[key]
