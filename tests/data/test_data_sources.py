"""Several training files with weights, and several named validation sets."""

import hashlib
import json
from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest
import yaml

from minite.data.examples import DataOptions, fingerprint, load_examples
from minite.data.order import Order
from minite.runs.sources import Source
from minite.support.errors import InputError
from minite.training.config import TrainConfig
from minite.training.loop import train


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "big.jsonl").write_text(
        "".join(json.dumps({"prompt": f"{i}+1=", "label": i + 1}) + "\n" for i in range(9))
    )
    (tmp_path / "small.csv").write_text("q,a\nx,1\ny,2\nz,3\n")


def config(*words):
    return TrainConfig.load(None, ["model=m", *words])


def mix(big, small):
    return (
        f"[{{path: big.jsonl, weight: {big}}}, "
        f"{{path: small.csv, weight: {small}, prompt_key: q, label_key: a}}]"
    )


def drawn(path, count, seed=3):
    examples = load_examples(config(f"data.path={path}").data, need_labels=True)
    order = Order(examples, seed, shuffle=True)
    return [examples[order.at(position)] for position in range(count)]


def test_one_path_keeps_its_order_and_fingerprint(files):
    places = [int(example.label) - 1 for example in drawn("big.jsonl", 18)]
    assert places == [i for e in (0, 1) for i in np.random.RandomState([3, e]).permutation(9)]
    rows = "".join(json.dumps([f"{i}+1=", str(i + 1)]) for i in range(9))
    for path in ("big.jsonl", ["big.jsonl"]):
        examples = load_examples(DataOptions(path), need_labels=True)
        assert fingerprint(examples) == hashlib.sha256(rows.encode()).hexdigest()


def test_weights_hold_in_every_stretch_and_each_file_has_its_own_epochs(files):
    stream = drawn(mix(1, 3), 36)
    for start in range(0, 36, 4):
        assert Counter(e.source.name for e in stream[start : start + 4]) == {"big": 1, "small": 3}
    times = Counter(example.prompt for example in stream)
    assert times == {"x": 9, "y": 9, "z": 9} | {f"{i}+1=": 1 for i in range(9)}


def test_without_weights_all_rows_make_one_epoch(files):
    stream = drawn("[big.jsonl, {path: small.csv, prompt_key: q, label_key: a}]", 12)
    assert len({example.prompt for example in stream}) == 12


def test_shown_lists_read_back(tmp_path):
    first = config(f"data.path={mix(1, '2e0')}", "eval.path=[2024, {name: 7, path: b}]")
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(asdict(first)))
    assert TrainConfig.load(tmp_path / "run.yaml") == first
    assert [source.name for source, _ in first.validation_data.sources()] == ["2024", "7"]


def test_names():
    sources = DataOptions(["gsm8k/test.jsonl", "math/test.jsonl.gz", "aime.csv"]).sources()
    assert [source.name for source, _ in sources] == ["gsm8k", "math", "aime"]
    assert config("data.path=[old] sums.csv").data.path == "[old] sums.csv"


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("data.path=[{path: a, wieght: 2}]", "data.path: unknown key 'wieght'. Did you mean 'we"),
        ("data.path=[{path: a, weight: 0}]", "data.path: weight must be at least"),
        ("data.path=[{weight: 2}]", "has no path"),
        ("data.path=[]", "data.path is not set"),
        ("data.path=[a.csv, a.json]", "two sources are called 'a'"),
        ("eval.path=[{path: a, weight: 2}]", "takes no weight"),
    ],
)
def test_bad_lists_are_named(word, message):
    with pytest.raises(InputError, match=message):
        config("data=d", word).data.sources()


def test_a_run_reports_each_source_and_resumes(files, tiny_run, tmp_path):
    def run(out, steps, weights=(1, 1)):
        sets = "[{name: sums, path: big.jsonl}, {path: small.csv, prompt_key: q}]"
        lists = [f"data.path={mix(*weights)}", f"eval.path={sets}", "eval.n=2", "eval.limit=4"]
        train(TrainConfig.load(None, [*tiny_run, *lists, f"out={out}", f"steps={steps}"]))
        logs = (tmp_path / out / f"{name}.jsonl" for name in ("metrics", "eval"))
        return [json.loads(log.read_text().splitlines()[-1]) for log in logs]

    step, validation = run("whole", 2)
    assert step["answers/big"] == step["answers/small"]
    assert step["reward"] == pytest.approx((step["reward/big"] + step["reward/small"]) / 2)
    assert (validation["answers/sums"], validation["answers/small"]) == (8, 6)
    assert 0 <= validation["pass_at_n/small"] <= 1
    assert Source.find(tmp_path / "whole").prompts().title == "big.jsonl, small.csv"

    run("parts", 1)
    with pytest.raises(InputError, match="weights"):
        run("parts", 2, (1, 3))
    resumed, _ = run("parts", 2)
    keys = ("reward/big", "reward/small", "grad_norm")
    assert [resumed[key] for key in keys] == [step[key] for key in keys]
