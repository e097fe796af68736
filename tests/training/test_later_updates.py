"""Several optimiser steps on one rollout."""

import json

import pytest
import torch

import minite
from minite.optim import OptimOptions
from minite.rollout.batches import Rollout
from minite.runs.folder import RunFolder
from minite.support.errors import InputError
from minite.training.learner import Learner


def gradients_in(update_on, device, **settings):
    """The gradient of each step, the metrics and the model."""
    model = minite.Model.from_config("tiny", "nvfp4", device)
    done = minite.Sampler(model).generate([[5, 6, 7]], n=4, max_new_tokens=9, ignore_eos=True)
    rollouts = [Rollout([5, 6, 7], c.tokens, c.log_probs, (-1.0) ** i) for i, c in enumerate(done)]
    learner, seen = Learner(model, OptimOptions(lr=1e-3), **settings), []
    learner.optimizer.register_step_pre_hook(
        lambda *_: seen.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    )
    return seen, learner.update(rollouts[update_on]), model


@pytest.mark.parametrize("aligned", [True, False])
def test_held_takes_every_gradient_at_the_samplers_weights(aligned, device):
    (alone,), _, start = gradients_in(slice(2, 4), device)
    settings = {"updates_per_rollout": 2, "aligned": aligned}
    (_, held), metrics, model = gradients_in(slice(4), device, later_updates="held", **settings)
    assert (held - alone).norm() <= (0 if device == "cpu" else 0.01) * alone.norm()
    assert metrics["updated"] == 2 and metrics["gap_tokens"] == 36
    assert metrics["gap_max_abs"] == metrics["drift_mean_abs"] == metrics["clip_share"] == 0
    assert model.stale and not torch.equal(model.model.norm.weight, start.model.norm.weight)

    (_, moved), metrics, _ = gradients_in(slice(4), device, **settings)
    assert (moved - alone).norm() > 0.1 * alone.norm()
    assert metrics["gap_max_abs"] == 0 < metrics["drift_mean_abs"]


def test_held_needs_packed_weights():
    with pytest.raises(InputError, match="needs a minite"):
        Learner(torch.nn.Linear(1, 1), later_updates="held")


@pytest.mark.parametrize(
    ("recipe", "rule"), [("nvfp4", "held"), ("w4a8", "ratio"), ("bf16", "ratio")]
)
def test_the_default_follows_the_activations(recipe, rule, tiny_run, cli, tmp_path):
    _, _, console = cli("train", *tiny_run, f"recipe={recipe}", "updates_per_rollout=2", "steps=1")
    folder = RunFolder(tmp_path / "run")
    (line,) = folder.read("metrics")
    assert folder.read_manifest()["config"]["later_updates"] == rule
    assert (line["drift_mean_abs"] == 0) == (rule == "held") and "drift" in console


def test_a_run_from_before_the_setting_goes_on_with_ratio(tiny_run, cli, tmp_path):
    settings = ["train", *tiny_run, "updates_per_rollout=2"]
    cli(*settings, "steps=1", "later_updates=ratio")
    file = tmp_path / "run" / "run.json"
    manifest = json.loads(file.read_text())
    del manifest["config"]["later_updates"]
    file.write_text(json.dumps(manifest | {"format_version": 1}))
    for steps in (2, 3):
        assert cli(*settings, f"steps={steps}")[0] == 0
    drifts = [line["drift_mean_abs"] for line in RunFolder(file.parent).read("metrics")]
    assert len(drifts) == 3 and min(drifts) > 0
