"""The study's problems and reward. The reward's worker imports this, so it stays free of torch."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from minite import demo

Splits = dict[str, list[dict[str, str]]]
"""`train`, `tuning` and `test`. No test problem is in the others."""

_GSM8K_TUNING = 1000


def gsm8k(folder: Path | None) -> Splits:
    if folder is None:
        raise SystemExit("gsm8k needs --data, a folder with its train.jsonl and test.jsonl")

    def read(name: str) -> list[dict[str, str]]:
        rows = map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines())
        return [{"prompt": r["question"], "label": r["answer"].split("####")[-1]} for r in rows]

    train = read("train")
    return {"train": train[:-_GSM8K_TUNING], "tuning": train[-_GSM8K_TUNING:], "test": read("test")}


def arithmetic(_: Path | None) -> Splits:
    """The demo has too few problems to set some aside, so it tunes on those that it trains on."""
    problems = demo.arithmetic_problems()
    train = problems[demo.HELD_OUT :]
    return {"train": train, "tuning": train, "test": problems[: demo.HELD_OUT]}


def last_number(completions: Sequence[str], labels: Sequence[str]) -> list[float]:
    """1 for a completion whose last number has the label's value."""

    def last(text: str) -> list[float]:
        return [float(n) for n in re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))[-1:]]

    return [float(last(c) == last(label)) for c, label in zip(completions, labels, strict=True)]
