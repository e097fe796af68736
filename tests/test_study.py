"""The study's statistics, and one arm of it at a very small size."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])


def test_the_task_has_disjoint_splits_and_right_labels():
    from study import sums

    assert sums.problem(123_989)["prompt"] == "321,989,"
    assert sums.problem(123_989)["label"].startswith("211,101,312,")
    prompts = [row["prompt"] for rows in sums.splits().values() for row in rows]
    assert len(set(prompts)) == len(prompts)


def test_paired_intervals_ignore_what_seeds_share():
    from study.report import paired_difference

    assert paired_difference([11, 52, 93], [10, 50, 90]) == pytest.approx((2, 2.484), abs=1e-3)


def test_an_arm_runs_once_and_is_reported(tiny_chat, tmp_path, monkeypatch):
    from study import jobs, report, settings

    train = (f"model.path={tiny_chat}", "reward=exact", "steps=1", "rollout.prompts=2")
    setting = replace(settings.DEMO, train=(*train, "rollout.max_new_tokens=2"))
    setting = replace(setting, warm_up=replace(setting.warm_up, steps=1, max_new_tokens=2))
    monkeypatch.setattr("minite.demo.HELD_OUT", 4)
    study, arm = jobs.Study(setting, tmp_path, "cpu"), setting.arms[-1]
    study.write_data()
    result = study.run(arm, "final", 1e-4, 0)
    assert result["gap_max_abs"] == 0 and set(result["scores"]) == set(report.SERVED)
    assert "keep_bf16" in json.loads(next(tmp_path.glob("results/start*")).read_text())["recipe"]
    monkeypatch.setattr(jobs, "train", None)
    assert study.run(arm, "final", 1e-4, 0) == result
    assert f"| {arm.name} | 1 | 1e-04 |" in report.write_report(setting, tmp_path)


@pytest.mark.parametrize(("name", "family"), [("4b", "qwen3"), ("30b-a3b", "qwen3_moe")])
def test_the_example_configs_run_at_reduced_size(
    cli, tiny_chat, tiny_folder, shared, tmp_path, name, family
):
    model = shutil.copytree(tiny_chat, tmp_path / "model")
    vocab_size = json.loads((model / "config.json").read_text())["vocab_size"]
    shutil.copytree(tiny_folder(family, vocab_size=vocab_size), model, dirs_exist_ok=True)
    changes = [f"model.path={model}", f"data.path={shared}/data/dapo_math_17k/train_6k.parquet"]
    changes += [f"out={tmp_path}/run", "steps=1", "rollout.prompts=1", "rollout.max_new_tokens=4"]
    config = Path(__file__).parents[1] / "examples" / f"qwen3-{name}-dapo.yaml"
    status, printed, error = cli("train", config, *changes, "log.tensorboard=false", "--json")
    assert status == 0 and json.loads(printed)["gap_max_abs"] == 0, error
