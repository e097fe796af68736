"""Calls a reward function the way its framework would: minite, TRL, verl or slime.

The names of the function's parameters tell which.
"""

import asyncio
import enum
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from minite.rewards.answers import Answer
from minite.support.errors import InputError

Function = Callable[..., Any]
Scorer = Callable[[list[Answer]], Any]


class Status(enum.Enum):
    COMPLETED = "completed"
    TRUNCATED = "truncated"


def adapt(function: Function, settings: Mapping[str, Any]) -> tuple[Scorer, bool]:
    """A function from answers to rewards, and whether it reads more than prompts and labels."""
    parameters = inspect.signature(function).parameters
    names = list(parameters)
    if "solution_str" in names or "solution_strs" in names:
        return functools.partial(_call_verl, function, "solution_strs" in names), True
    if names[1:2] in (["sample"], ["samples"]):
        args = SimpleNamespace(**settings)
        return functools.partial(_call_slime, function, args, names[1] == "samples"), True
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    is_ours = names[:3] == ["prompts", "completions", "labels"]
    if takes_any and not is_ours and {"completions", "completion_ids"} & set(names):
        return functools.partial(_call_trl, function, settings.get("steps")), True
    return functools.partial(_call_minite, function), False


def _call_minite(function: Function, answers: list[Answer]) -> Any:
    prompts = [answer.example.text for answer in answers]
    labels = [answer.example.label for answer in answers]
    return _awaited([function(prompts, [answer.text for answer in answers], labels)])[0]


def _call_trl(function: Function, max_steps: int | None, answers: list[Answer]) -> Any:
    records = [answer.example.record or {} for answer in answers]
    columns = {name for record in records for name in record} - {"prompt"}
    keywords: dict[str, Any] = {name: [record.get(name) for record in records] for name in columns}
    keywords |= {
        "prompts": [answer.example.prompt for answer in answers],
        "completions": [
            a.text
            if isinstance(a.example.prompt, str)
            else [{"role": "assistant", "content": a.text}]
            for a in answers
        ],
        "completion_ids": [list(answer.tokens) for answer in answers],
        "trainer_state": SimpleNamespace(global_step=answers[0].step, max_steps=max_steps),
    }
    keywords.setdefault("labels", [answer.example.label for answer in answers])
    result = _awaited([_call_by_keyword(function, keywords)])[0]
    # In TRL, None means that the function does not apply to this answer.
    return [0.0 if value is None else value for value in result] if is_list(result) else result


def _call_verl(function: Function, batched: bool, answers: list[Answer]) -> Any:
    calls = []
    for answer in answers:
        record = answer.example.record or {}
        reward_model = record.get("reward_model")
        truth = reward_model.get("ground_truth") if isinstance(reward_model, dict) else None
        calls.append(
            {
                "data_source": record.get("data_source"),
                "solution_str": answer.text,
                "ground_truth": answer.example.label if truth is None else truth,
                "extra_info": record.get("extra_info") or {},
            }
        )
    if batched:
        keywords = {f"{name}s": [call[name] for call in calls] for name in calls[0]}
        results = _awaited([_call_by_keyword(function, keywords)])[0]
    else:
        results = _awaited([_call_by_keyword(function, call) for call in calls])
    return _scores(results)


def _call_slime(function: Function, args: Any, batched: bool, answers: list[Answer]) -> Any:
    samples = [
        SimpleNamespace(
            index=index,
            prompt=answer.example.prompt,
            response=answer.text,
            label=answer.example.label,
            metadata=(answer.example.record or {}).get("metadata") or {},
            tokens=[*answer.prompt_tokens, *answer.tokens],
            response_length=len(answer.tokens),
            status=Status.TRUNCATED if answer.truncated else Status.COMPLETED,
            Status=Status,
        )
        for index, answer in enumerate(answers)
    ]
    if batched:
        return _scores(_awaited([function(args, samples)])[0])
    return _scores(_awaited([function(args, sample) for sample in samples]))


def is_list(result: Any) -> bool:
    is_scalar_array = getattr(result, "ndim", 1) == 0
    return isinstance(result, Iterable) and not (
        isinstance(result, str | Mapping) or is_scalar_array
    )


def _scores(results: Any) -> Any:
    """verl and slime also allow a dict for each answer."""
    if not is_list(results):
        return results
    return [r.get("score", r.get("reward", r)) if isinstance(r, Mapping) else r for r in results]


def _call_by_keyword(function: Function, keywords: Mapping[str, Any]) -> Any:
    parameters = inspect.signature(function).parameters.values()
    for p in parameters:
        needed = p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        if needed and p.name not in keywords:
            raise InputError(
                f"takes '{p.name}', which is not one of: {', '.join(sorted(keywords))}"
            )
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return function(**keywords)
    return function(**{p.name: keywords[p.name] for p in parameters if p.name in keywords})


def _awaited(results: list[Any]) -> list[Any]:
    """Runs coroutines side by side."""
    if not all(inspect.isawaitable(result) for result in results):
        return results

    async def gather() -> list[Any]:
        return await asyncio.gather(*results)

    return _event_loop().run_until_complete(gather())


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    # One for the process: a function may keep a client that is bound to it.
    return asyncio.new_event_loop()
