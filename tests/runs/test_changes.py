"""Changing course, branching, and edits that no setting asked for."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from minite.runs.checkpoints import Saved
from minite.runs.folder import RunFolder


@pytest.fixture
def train(cli, tiny_run):
    """Runs the command, checks its exit status and returns its messages."""

    def run(*settings, status=0):
        found, _, errors = cli("train", *tiny_run, *settings)
        assert found == status, errors
        return errors

    return run


def changes(run):
    return [(c["step"], c["key"], c["from"], c["to"]) for c in run.read_manifest()["changes"]]


def test_a_new_course_keeps_the_optimiser_and_is_recorded(train, tmp_path):
    train()
    course = ["optim.lr=0", "kl_weight=0.1", "loss.clip_high=0.3", "rollout.max_new_tokens=3"]
    assert "would do nothing" in train(*course, status=2)
    assert "changed optim.lr: 0.003 -> 0.0, after step 2" in train(*course, "steps=3")
    run = RunFolder(tmp_path / "run")
    assert {(2, "optim.lr", 0.003, 0), (2, "kl_weight", 0, 0.1)} < set(changes(run))
    *_, line = run.read("metrics")
    assert line["kl"] > 0 and line["length"] <= 3
    before, after = (Saved(run.checkpoints / f"step-00000{step}") for step in (2, 3))
    name = "model.norm.weight"
    assert after.values["updates"] == 3
    assert torch.equal(before.read(f"weight/{name}"), after.read(f"weight/{name}"))
    # Adam's second moment decays by beta2, and gains a square.
    assert (after.read(f"exp_avg_sq/{name}") >= 0.979 * before.read(f"exp_avg_sq/{name}")).all()


def test_a_branch_equals_its_parent_until_its_settings_differ(train, tmp_path):
    train("save_every=1", "keep_checkpoints=9")
    train("steps=3", "optim.lr=1e-4", "keep_checkpoints=9")
    parent, first = RunFolder(tmp_path / "run"), tmp_path / "run/checkpoints/step-000001"
    same = [f"resume_from={first}", f"out={tmp_path}/same"]
    assert "optim.lr" not in train(*same)
    state = "checkpoints/step-000002/state.json"
    assert (tmp_path / "same" / state).read_text() == (parent.path / state).read_text()
    assert [line["step"] for line in RunFolder(tmp_path / "same").read("metrics")] == [1, 2]

    other = [f"resume_from={parent.path}", f"out={tmp_path}/other", "seed=5", "recipe=bf16"]
    assert "changed seed: 0 -> 5, after step 3" in train(*other, "steps=4")
    assert (2, "optim.lr", 3e-3, 1e-4) in changes(RunFolder(tmp_path / "other"))
    assert "has checkpoints of its own" in train(f"resume_from={first}", status=2)
    shutil.rmtree(parent.path)
    assert "resuming from" in train(*same, "steps=3")
    assert "is not a run" in train(*same, f"out={tmp_path}/late", status=2)


def test_an_edited_reward_needs_the_users_word(train, tmp_path):
    train()
    reward = tmp_path / "reward.py"
    reward.write_text(reward.read_text().replace("/ 4", "/ 2"))
    errors = train("steps=3", status=2)
    assert "reward.py" in errors and "accept_edits=true" in errors
    assert len(list(RunFolder(tmp_path / "run").read("metrics"))) == 2
    assert "changed the reward's file reward.py" in train("steps=3", "accept_edits=true")

    reward.write_text(reward.read_text() + "again = letters\n")
    train("steps=4", f"reward=[{reward}:letters, {reward}:again]", status=2)
    assert "changed reward:" in train("steps=4", f"reward={reward}:again")


def test_a_changed_column_that_the_reward_reads_is_named(train, tmp_path):
    def write_rows(bonus):
        rows = [{"prompt": f"{i}?", "label": "1", "bonus": bonus * i} for i in range(4)]
        (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))

    (tmp_path / "bonus.py").write_text("def pay(completions, bonus, **kwargs):\n    return bonus\n")
    write_rows(1)
    train(f"reward={tmp_path}/bonus.py:pay", "steps=1")
    write_rows(2)
    errors = train(f"reward={tmp_path}/bonus.py:pay", status=2)
    assert "column 'bonus'" in errors and "'prompt'" not in errors


def test_other_reference_weights_are_named_and_unused_ones_may_go(train, tiny_chat, tmp_path):
    model = shutil.copytree(tiny_chat, tmp_path / "start")
    train(f"model={model}", "kl_weight=0.1", "steps=1")
    weights = {k: v.clone() for k, v in load_file(model / "model.safetensors").items()}
    weights["model.norm.weight"][0] += 1
    save_file(weights, model / "model.safetensors")
    assert "the reference weights" in train(f"model={model}", "kl_weight=0.1", status=2)
    shutil.rmtree(model)
    train(f"model={model}")


@pytest.mark.parametrize("recipe", ["nvfp4,backward=nvfp4", "nvfp4,activation_outer=static"])
def test_a_resumed_run_has_the_same_draws_and_scales(recipe, train, tmp_path):
    for seed, settings in enumerate([["steps=1"], [], [f"out={tmp_path}/unbroken"]]):
        state = torch.manual_seed(seed).get_state()
        train(f"recipe={recipe}", *settings)
        assert torch.equal(torch.get_rng_state(), state)
    ours, theirs = (
        tmp_path / r / "checkpoints/step-000002/state.json" for r in ("run", "unbroken")
    )
    assert ours.read_text() == theirs.read_text()


def test_a_released_run_takes_a_setting_that_it_did_not_know(stored, cli):
    status, _, errors = cli(
        "train", "run.yaml", "out=one-process", "steps=3", "optim.schedule=linear"
    )
    assert status == 0 and errors.count("changed ") == 2
    assert (2, "optim.schedule", "constant", "linear") in changes(RunFolder("one-process"))
