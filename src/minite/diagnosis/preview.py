"""What a run would make of its prompt files, found out without the model's weights."""

from collections.abc import Sequence
from statistics import median_low
from typing import Any

from minite.data.examples import DataOptions, Example, by_source, load_examples
from minite.data.prompts import Prompts, load_tokenizer
from minite.data.skips import Skip
from minite.model.files import find_folder, read_config
from minite.rewards import Answer, Reward
from minite.rewards.answers import spellings
from minite.rewards.scores import mean_of_known
from minite.runs.sources import local_model
from minite.training.config import TrainConfig
from minite.training.run import open_reward

_LOW_LABELS_SHOWN = 5


def preview(config: TrainConfig, num_rows: int) -> list[dict[str, Any]]:
    """A summary of each source. Lengths and rewards are those of `num_rows` evenly spaced rows."""
    path = config.model.path
    folder = find_folder(local_model(path), weights=False)
    tokenizer = load_tokenizer(folder)
    is_sft = config.algorithm == "sft"
    limits = read_config(folder).max_positions, 1 if is_sft else config.rollout.max_new_tokens
    uses: list[tuple[str, DataOptions, int | None]] = [("training", config.data, None)]
    if config.eval.path:
        uses.append(("validation", config.validation_data, config.eval.limit))
    summaries = []
    with open_reward(config) as reward:
        for use, options, limit in uses:
            skipped: list[Skip] = []
            examples = load_examples(
                options,
                need_labels=is_sft or reward.needs_labels,
                as_answers=is_sft,
                keep_records=reward.needs_records,
                limit=limit,
                skipped=skipped,
            )
            prompts = Prompts(examples, tokenizer, options, *limits)
            for source, rows in by_source(prompts.examples):
                count = min(num_rows, len(rows))
                chosen = [rows[index * len(rows) // count] for index in range(count)]
                encoded = [prompts.encode(example) for example in chosen]
                lengths = sorted(map(len, encoded))
                own = [s for s in (*skipped, *prompts.skipped) if s.path == source.path]
                summary = {
                    "use": use,
                    **source._asdict(),
                    "rows": len(rows),
                    "skipped": [{"where": skip.where, "problem": skip.problem} for skip in own],
                    "measured": count,
                    "tokens": {
                        "min": lengths[0],
                        "median": median_low(lengths),
                        "max": lengths[-1],
                    },
                    "prompt": tokenizer.decode(encoded[0]),
                    "label": chosen[0].label,
                    "labels": None if is_sft else _score_labels(reward, chosen, encoded),
                }
                summaries.append(summary)
    return summaries


def _score_labels(
    reward: Reward, examples: Sequence[Example], encoded: Sequence[Sequence[int]]
) -> dict[str, Any] | None:
    """The reward for answering with the label itself, and with its result in a box."""
    pairs = [pair for pair in zip(examples, encoded, strict=True) if pair[0].label]
    if not pairs:
        return None
    plain = [next(iter(spellings(example.full_label)), "") for example, _ in pairs]
    values = {}
    for form, texts in {"plain": plain, "boxed": list(map(_boxed, plain))}.items():
        answers = [
            Answer(example, text, tokens, [0])
            for (example, tokens), text in zip(pairs, texts, strict=True)
        ]
        values[form] = [score.value for score in reward.score(answers)]
    best = [
        max((value for value in both if value is not None), default=None)
        for both in zip(*values.values(), strict=True)
    ]
    # A built-in reward owes its own label a 1. Of another, only the differences say anything.
    full = max((value for value in best if value is not None), default=0)
    full = full or float(reward.is_built_in)
    low = [
        {"where": example.where, "label": example.label, "reward": value}
        for (example, _), value in zip(pairs, best, strict=True)
        if value is None or value < full
    ]
    means = {form: mean_of_known(scores) for form, scores in values.items()}
    return {**means, "num_low": len(low), "low": low[:_LOW_LABELS_SHOWN]}


def _boxed(label: str) -> str:
    result = label.rpartition("####")[2].strip()
    return result if "\\boxed" in result else f"\\boxed{{{result.strip('$')}}}"
