import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from minite import Model, Recipe
from minite.cli import app
from minite.doctor import checks


def doctor(*words):
    return CliRunner().invoke(app, ["doctor", *words], catch_exceptions=False)


def test_every_recipe_passes_and_the_control_shows_a_gap(device):
    result = doctor("--device", device, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0, report
    gaps = {row["recipe"]: row["gap"] for row in report["recipes"]}
    assert list(gaps) == [name.replace("-fast", ",kv_cache=fp8") for name in Recipe.names()]
    assert gaps.pop("nvfp4-tensor") > 0
    assert set(gaps.values()) == {0}
    assert {row["backend"] for row in report["recipes"]} <= set(report["backends"])
    nvfp4 = report["recipes"][Recipe.names().index("nvfp4")]
    assert report["backends"][nvfp4["backend"]] == nvfp4["units"]
    assert "portable" in report["instruction_sets"]


def test_wrong_values_fail(monkeypatch):
    linear = checks._linear

    def wrong(x, weight, fields):
        return linear(x, weight, fields) * (1 if fields["backend"] == "reference" else 1.01)

    monkeypatch.setattr(checks, "_linear", wrong)
    result = doctor("--device", "cpu", "--recipe", "w4a8")
    assert result.exit_code == 1
    assert "FAILED" in result.stdout


def test_a_gap_of_one_bit_fails(monkeypatch):
    log_probs = Model.log_probs
    monkeypatch.setattr(
        Model, "log_probs", lambda *args: [x.detach().nextafter(x * 0) for x in log_probs(*args)]
    )
    assert doctor("--device", "cpu", "--recipe", "nvfp4,activation_outer=static").exit_code == 1


def test_a_failed_self_check_of_experts_is_reported(monkeypatch):
    describe = checks.recipes.placement

    def refuse_experts(fields, device):
        if "grouped" in fields and fields["backend"] == "cpu":
            raise ValueError("backend=cpu cannot run this recipe. cpu: its self-check failed")
        return describe(fields, device)

    monkeypatch.setattr(checks.recipes, "placement", refuse_experts)
    result = doctor("--device", "cpu", "--recipe", "bf16")
    assert result.exit_code == 1 and "cpu, experts" in result.stdout


def test_a_back_end_of_another_device_is_refused():
    with pytest.raises(ValueError, match="one of auto, cpu, reference"):
        doctor("--device", "cpu", "--recipe", "nvfp4,backend=blackwell")


def plan(*words):
    result = doctor("--json", "--plan", *words)
    return result.exit_code, json.loads(result.stdout)


@pytest.mark.parametrize("shape", ["tiny", "tiny-moe"])
@pytest.mark.parametrize("recipe", ["bf16", "nvfp4,backward=fp8", "w4a16,keep_bf16=o_proj"])
def test_the_plan_knows_a_models_bytes(shape, recipe):
    _, report = plan(f"model.path={shape}", f"recipe={recipe}", "--memory", "80")
    actual, planned = Model.from_config(shape, recipe).memory(), report["resident"]
    assert planned["masters"] == actual["master_bytes"]
    assert planned["backward_copies"] == actual["learner_copy_bytes"]
    # Each row's multiplier is left out, which shows only in so narrow a model.
    store = actual["packed_bytes"] + actual["bf16_bytes"]
    assert planned["packed_store"] == pytest.approx(store, rel=0.06)


def test_gradients_add_to_the_peak_only_from_the_second_pass_on():
    def update(prompts):
        sizes = f"rollout.prompts={prompts}", "rollout.n=8", "rollout.max_new_tokens=992"
        words = "model.path=qwen3-4b", "micro_batch_tokens=8192", *sizes, "--memory", "80"
        return plan(*words)[1]["update"]

    one, two = update(1), update(2)
    assert one["activations"] == two["activations"]
    assert one["gradients"] < two["gradients"] / 4
    assert two["gradients"] == 4 * 4_022_468_096


def test_kept_attention_is_counted_and_can_be_given_up():
    job = "model.path=qwen3-4b", "model.recompute=true", "rollout.max_new_tokens=4096"
    status, lean = plan(*job, "--memory", "72")
    assert status == 0
    status, kept = plan(*job, "model.keep_attention=true", "--memory", "72")
    assert status == 1 and kept["would_fit"]["model.keep_attention=false"] == lean["needed"]
    more = kept["update"]["activations"] - lean["update"]["activations"]
    assert more == 8192 * 36 * (4096 + 2560) * 2


def test_a_run_that_does_not_fit_exits_with_1(tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("model: {path: qwen3-30b-a3b, recompute: true}")
    status, report = plan(str(config), "--gpus", "2", "--memory", "80")
    assert status == 1 and all(way.endswith(" GPUs") for way in report["would_fit"])
    assert any(way.startswith("optim.offload=true") for way in report["would_fit"])
    status, report = plan(str(config), "--gpus", "64", "--memory", "80")
    assert (status, report["fits"]) == (0, True)
    with pytest.raises(ValueError, match="--memory must be a positive"):
        plan(str(config), "--memory", "nan")


def test_the_30b_example_fits_a_node_and_each_way_to_fit_does():
    example = Path(__file__).parents[2] / "examples/qwen3-30b-a3b-dapo.yaml"
    job = str(example), "model.path=qwen3-30b-a3b", "--memory", "80"
    status, lean = plan(*job, "--gpus", "8")
    assert (status, lean["would_fit"]) == (0, {}) and lean["needed"] <= 76 * 2**30

    job += "recipe.backward=bf16", "optim.moments=fp32", "optim.reduce=fp32"
    status, plain = plan(*job, "--gpus", "8")
    assert status == 1 and 2 * sum(lean["traffic"].values()) <= sum(plain["traffic"].values())
    *ways, (more_gpus, _) = plain["would_fit"].items()
    assert more_gpus == "16 GPUs" and len(ways) > 1
    for words, needed in ways:
        status, report = plan(*job, *words.split(), "--gpus", "8")
        assert (status, report["needed"]) == (0, needed)


def test_the_plan_counts_a_teacher_and_a_warm_starts_reference(tiny_folder):
    def resident(*settings):
        return plan(f"model.path={tiny_folder()}", *settings, "--memory", "80")[1]["resident"]

    def in_bf16(folder):
        return Model.from_pretrained(folder, "bf16", masters=False).memory()["bf16_bytes"]

    larger = tiny_folder(num_hidden_layers=3)
    assert resident(f"teacher.path={larger}") == resident() | {"teacher": in_bf16(larger)}
    anchored = resident("kl_weight=0.1", "warm_start.steps=1")["packed_store"]
    assert anchored - resident()["packed_store"] == in_bf16(tiny_folder())


def test_a_run_does_not_fit_if_its_warm_start_does_not():
    job = "model.path=qwen3-4b", "lora.rank=16", "model.recompute=true", "--memory", "22"
    status, cold = plan(*job)
    assert (status, cold["warm_start"]) == (0, 0)
    status, warm = plan(*job, "warm_start.steps=1")
    assert status == 1 and warm["would_fit"] == {"warm_start.steps=0": cold["needed"]}
    without_tables = plan(*job, "warm_start.steps=1", "warm_start.rounding=false")[1]
    moments = 36 * 4 * (2 * 2560**2 + 4096**2 + 9728**2)
    assert warm["warm_start"] - without_tables["warm_start"] == pytest.approx(moments)
