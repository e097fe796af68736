"""`warm_start.steps`, and the KL that every run reports."""

import json
import re
import signal

import pytest
import torch
from safetensors.torch import load_file

import minite
from minite.ptq.distillation import Distiller
from minite.quant.recipe import check_backward

WARM = ("warm_start.steps=4", "warm_start.prompts=4", "warm_start.spare=0.3")


def weights_of(folder):
    return load_file(folder / "model.safetensors") | load_file(folder / "rounding.tables")


def test_a_warm_run_has_no_gap_and_exports_the_codes_that_it_trained(cli, tiny_run, tmp_path):
    run = tmp_path / "warm"
    command = ("train", *tiny_run, *WARM, f"out={run}", "kl_weight=0.01", "--json")
    status, printed, said = cli(*command, "steps=1")
    assert (status, json.loads(printed)["gap_max_abs"]) == (0, 0), said
    after, before = map(float, re.search(r"recipe: (\S+) nats a token, from (\S+)", said).groups())
    assert after < before

    status, printed, said = cli(*command, "steps=2")
    assert (status, json.loads(printed)["gap_max_abs"]) == (0, 0), said
    assert "warm start: step" not in said
    recipe = minite.Recipe.resolve(json.loads((run / "run.json").read_text())["recipe"])
    assert recipe.keep_bf16

    minite.export(run, tmp_path / "export")
    assert not minite.verify(tmp_path / "export", run).faults
    trained = minite.Model.from_pretrained(run / "checkpoints/step-000002", recipe).packed()
    exported = minite.Model.from_pretrained(tmp_path / "export").packed()
    for name, policy in trained.linear_layers().items():
        assert exported.linear_layers()[name]["weights"] == policy["weights"]
        if policy["weights"] == "nvfp4":
            assert torch.equal(exported.read_codes(name).codes, trained.read_codes(name).codes)


@pytest.mark.parametrize(
    ("by_signal", "again", "moments"), [(False, [2, 3], "fp32"), (True, [3], "int8")]
)
def test_a_stopped_warm_start_goes_on_to_the_same_bits(
    cli, tiny_run, tmp_path, monkeypatch, by_signal, again, moments
):
    command = ("train", *tiny_run, *WARM, "warm_start.save_every=2", "steps=0")
    command += f"optim.moments={moments}", "optim.offload=true"
    assert cli(*command, f"out={tmp_path}/whole")[0] == 0
    step, taken = Distiller.step, []

    def stop_once(self, text):
        assert (self.optimizer.options.moments, self.optimizer.options.offload) == (moments, True)
        taken.append(self.optimizer.num_updates)
        if taken == [0, 1, 2]:
            if not by_signal:
                raise minite.InputError("stopped")
            signal.raise_signal(signal.SIGTERM)
        return step(self, text)

    monkeypatch.setattr(Distiller, "step", stop_once)
    assert [cli(*command, f"out={tmp_path}/cut")[0] for _ in range(2)] == [
        143 if by_signal else 2,
        0,
    ]
    assert taken == [0, 1, 2, *again]
    whole, cut = (weights_of(tmp_path / name / "warm_start/model") for name in ("whole", "cut"))
    torch.testing.assert_close(cut, whole, rtol=0, atol=0)


@pytest.mark.parametrize(("recipe", "lines"), [("bf16", 0), ("w4a16", 1), ("nvfp4", 2)])
def test_a_run_tells_its_kl_and_what_to_do(cli, tiny_run, monkeypatch, recipe, lines):
    monkeypatch.setattr("minite.training.warm_start._LARGE_KL", 1e-4 if lines == 2 else 10)
    said = cli("train", *tiny_run, f"recipe={recipe}", "steps=0")[2]
    assert said.count("KL from BF16") + said.count("Set warm_start.steps") == lines


def test_bf16_has_nothing_to_warm_up(cli, tiny_run):
    status, _, said = cli("train", *tiny_run, *WARM, "recipe=bf16")
    assert status == 2 and "quantises nothing" in said


def test_a_backward_mode_that_the_card_lacks_is_refused_first(cli, tiny_run, monkeypatch):
    def on_ampere(name, policy, grouped, _):
        check_backward(name, policy, grouped, torch.device("cuda"))

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr("minite.ptq.warm_up.check_backward", on_ampere)
    status, _, said = cli("train", *tiny_run, *WARM, "recipe=nvfp4-fast")
    assert status == 2 and "needs sm_89" in said and "warm start: step" not in said


@pytest.mark.parametrize("mode", ["dequantized", "fp8"])
def test_a_mode_with_copies_gets_the_default_warm_start(cli, tiny_run, tmp_path, mode):
    for backward in ("bf16", mode):
        settings = f"recipe=nvfp4,backward={backward}", "steps=1", f"out={tmp_path / backward}"
        assert cli("train", *tiny_run, *WARM, *settings)[0] == 0
        recipe = json.loads((tmp_path / backward / "run.json").read_text())["recipe"]
        assert recipe["backward"] == backward and recipe["keep_bf16"]
    first, second = (weights_of(tmp_path / x / "warm_start/model") for x in ("bf16", mode))
    assert all(torch.equal(first[name], second[name]) for name in first)
