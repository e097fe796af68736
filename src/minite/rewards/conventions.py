"""Gives a reward function what its framework would: minite, TRL, verl or slime.

The names of the function's parameters tell which.
"""

import enum
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

from minite.rewards.answers import Answer, Episode
from minite.rewards.calling import Caller

# The names of minite's three lists, in their order. Each also stands in the plural.
_ROLES = (
    ("prompt", "question"),
    ("completion", "response", "output", "prediction"),
    ("label", "ground_truth", "reference", "target", "gold"),
)
_TRL_ONLY = {"completion_ids", "trainer_state", "log_metric", "log_extra"}


class Status(enum.Enum):
    COMPLETED = "completed"
    TRUNCATED = "truncated"


class Logged:
    """What a TRL function logs during one call."""

    def __init__(self, num_answers: int) -> None:
        self._metrics: dict[str, list[float]] = {}
        self._rows: list[dict[str, Any]] = [{} for _ in range(num_answers)]

    def log_metric(self, name: str, value: float) -> None:
        self._metrics.setdefault(name, []).append(float(value))

    def log_extra(self, column: str, values: list[Any]) -> None:
        for row, value in zip(self._rows, values, strict=False):
            row[column] = value

    def by_answer(self) -> list[dict[str, Any]]:
        means = {name: fmean(values) for name, values in self._metrics.items()}
        return [means | row for row in self._rows]


class Convention(NamedTuple):
    call: Callable[[list[Answer], Logged], Any]
    needs_records: bool = False
    """Whether the function reads more than prompts and labels."""
    is_per_answer: bool = False


def adapt(caller: Caller, settings: Mapping[str, Any]) -> Convention:
    names = [p.name for p in caller.named]
    if "solution_str" in names or "solution_strs" in names:
        batched = "solution_strs" in names
        return Convention(partial(_call_verl, caller, batched), True, not batched)
    if (
        names[1:2] in (["sample"], ["samples"])
        or names[:1] == ["sample"]
        or names[:2] == ["samples", "args"]
    ):
        batched = "samples" in names[:2]
        call = partial(_call_slime, caller, SimpleNamespace(**settings), batched)
        return Convention(call, True, not batched)
    is_in_order = _takes_our_lists_in_order(caller)
    is_trl = caller.takes_any_keyword and (
        "completions" in names or not (is_in_order or 1 in map(_role, names))
    )
    if names[:3] != ["prompts", "completions", "labels"] and (is_trl or _TRL_ONLY & set(names)):
        return Convention(partial(_call_trl, caller, settings.get("steps")), True)
    reads_columns = any(
        p.default is p.empty and _may_be_column(p.name)
        for p in caller.named[3 if is_in_order else 0 :]
    )
    call = partial(_call_minite, caller, settings.get("steps"), is_in_order)
    return Convention(call, reads_columns)


def is_list(result: Any) -> bool:
    is_scalar_array = getattr(result, "ndim", 1) == 0
    return isinstance(result, Iterable) and not (
        isinstance(result, str | Mapping) or is_scalar_array
    )


def _role(name: str) -> int | None:
    singular = name.removesuffix("s")
    return next((place for place, names in enumerate(_ROLES) if singular in names), None)


def _may_be_column(name: str) -> bool:
    return _role(name) not in (0, 1) and name not in {"label", "labels", *_TRL_ONLY}


def _takes_our_lists_in_order(caller: Caller) -> bool:
    """Whether there is room for the three, and no name that says otherwise."""
    roles = [_role(p.name) for p in caller.named if p.kind is not p.KEYWORD_ONLY][:3]
    if {"environments", "episodes"} & {p.name for p in caller.named[:3]}:
        return False
    has_room = len(roles) == 3 or caller.takes_any_position
    # In `(prompts, completions, outputs)` the completions have their place, so the third is ours.
    return has_room and all(role is None or roles[role : role + 1] == [role] for role in roles)


def _call_minite(
    caller: Caller, max_steps: int | None, is_in_order: bool, answers: list[Answer], logged: Logged
) -> Any:
    lists = (
        [answer.example.text for answer in answers],
        [answer.text for answer in answers],
        [answer.example.label for answer in answers],
    )
    offered = _trl_keywords(caller, max_steps, answers, logged)
    for p in caller.named:
        role = _role(p.name)
        if role is not None and not (_may_be_column(p.name) and p.name in offered):
            offered[p.name] = lists[role]
    if not is_in_order:
        return caller.each([caller.by_name(offered)])[0]
    if len(caller.named) <= 3:
        return caller.each([(lists, {})])[0]
    # A further parameter with a default is the function's own option, whatever its name.
    own = {p.name for p in caller.named if p.default is not p.empty} - _TRL_ONLY
    offered = {p.name: offered[p.name] for p in caller.named if p.name in offered.keys() - own}
    offered |= {p.name: values for p, values in zip(caller.named, lists, strict=False)}
    return caller.each([caller.by_name(offered)])[0]


def _call_trl(caller: Caller, max_steps: int | None, answers: list[Answer], logged: Logged) -> Any:
    return caller.each([caller.by_name(_trl_keywords(caller, max_steps, answers, logged))])[0]


def _trl_keywords(
    caller: Caller, max_steps: int | None, answers: list[Answer], logged: Logged
) -> dict[str, Any]:
    records = [answer.example.record or {} for answer in answers]
    columns = {name for record in records for name in record} - {"prompt"}
    return {
        "labels": [answer.example.label for answer in answers],
        **{name: [record.get(name) for record in records] for name in columns},
        "prompts": list(map(_trl_prompt, answers)),
        "completions": list(map(_trl_completion, answers)),
        **_episode_keywords(caller, [answer.episode for answer in answers if answer.episode]),
        "completion_ids": [list(answer.tokens) for answer in answers],
        "trainer_state": SimpleNamespace(global_step=answers[0].step, max_steps=max_steps),
        "log_metric": logged.log_metric,
        "log_extra": logged.log_extra,
    }


def _trl_prompt(answer: Answer) -> Any:
    if not answer.episode:
        return answer.example.prompt
    is_text = isinstance(answer.example.prompt, str)
    return answer.episode.prompt[-1]["content"] if is_text else answer.episode.prompt


def _trl_completion(answer: Answer) -> Any:
    if isinstance(answer.example.prompt, str):
        return answer.text
    if answer.episode:
        return answer.episode.messages
    return [{"role": "assistant", "content": answer.text}]


def _episode_keywords(caller: Caller, episodes: list[Episode]) -> dict[str, Any]:
    keywords: dict[str, Any] = {"episodes": [e.messages for e in episodes]} if episodes else {}
    if caller.takes_any_keyword or any(p.name == "environments" for p in caller.named):
        states = [episode.state.restore() for episode in episodes if episode.state]
        keywords |= {"environments": states} if states else {}
    return keywords


def _call_verl(caller: Caller, batched: bool, answers: list[Answer], logged: Logged) -> Any:
    calls = []
    for answer in answers:
        record = answer.example.record or {}
        reward_model = record.get("reward_model")
        truth = reward_model.get("ground_truth") if isinstance(reward_model, dict) else None
        calls.append(
            {
                "data_source": record.get("data_source"),
                "solution_str": answer.text,
                "ground_truth": answer.example.full_label if truth is None else truth,
                "extra_info": record.get("extra_info") or {},
            }
        )
    if not batched:
        return caller.each([caller.by_name(call) for call in calls])
    keywords = {f"{name}s": [call[name] for call in calls] for name in calls[0]}
    return caller.each([caller.by_name(keywords)])[0]


def _call_slime(
    caller: Caller, args: Any, batched: bool, answers: list[Answer], logged: Logged
) -> Any:
    samples = [
        SimpleNamespace(
            index=index,
            group_index=answer.group,
            prompt=answer.example.prompt,
            response=answer.text,
            label=answer.example.full_label,
            metadata=(answer.example.record or {}).get("metadata") or {},
            tokens=[*answer.prompt_tokens, *answer.tokens],
            response_length=len(answer.tokens),
            status=Status.TRUNCATED if answer.truncated else Status.COMPLETED,
            Status=Status,
        )
        for index, answer in enumerate(answers)
    ]
    key = "samples" if batched else "sample"
    # slime passes its arguments by position, so they may go by any name.
    others = {p.name: args for p in caller.named[:2] if p.name != key}
    if batched:
        return caller.each([caller.by_name(others | {key: samples})])[0]
    return caller.each([caller.by_name(others | {key: sample}) for sample in samples])
