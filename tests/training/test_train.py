"""`minite train` on a tiny model. tests/runs/test_runs.py covers stopping and resuming."""

import json
import math
import sys
from statistics import fmean
from unittest.mock import MagicMock

import pytest
import torch

import minite
from minite.data.prompts import load_tokenizer
from minite.runs.folder import RunFolder
from minite.support.errors import InputError
from minite.training.config import TrainConfig
from minite.training.learner import Learner
from minite.training.loop import train


def run(settings, *more):
    config = TrainConfig.load(None, [*settings, *more])
    train(config)
    return list(RunFolder(config.out).read("metrics"))


@pytest.mark.parametrize("recipe", ["nvfp4", "bf16,kv_cache=fp8"])
def test_it_learns_with_zero_gap(recipe, device, tiny_run, tmp_path):
    settings = [f"recipe={recipe}", f"device={device}", "steps=15", "rollout.n=8"]
    validation = [f"eval.path={tmp_path}/prompts.jsonl", "eval.temperature=0.8", "eval.every=10"]
    metrics = run(tiny_run, *settings, *validation, "rollout.temperature=0.8")
    assert [line["step"] for line in metrics] == list(range(1, 16))
    for line in metrics:
        assert line["gap_max_abs"] == 0 and line["gap_tokens"] == round(32 * line["length"])
        assert None not in line.values()
        assert min(line[key] for key in ("time_rollout", "time_update", "time_sync", "entropy")) > 0
    assert (0 < metrics[0].get("codes_changed", 0) < 1) == (recipe == "nvfp4")
    evaluations = list(RunFolder(tmp_path / "run").read("eval"))
    assert [line["step"] for line in evaluations] == [0, 10, 15]
    assert evaluations[-1]["reward"] > evaluations[0]["reward"] + 0.5


def test_transformers_loads_the_trained_model(tiny_run, tiny_chat, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    run(tiny_run, "recipe=bf16")
    folder = tmp_path / "run" / "model"
    chat = [{"role": "user", "content": "1"}]
    text = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, tokenize=False)
    assert text == "user:1|"
    tokens = torch.arange(3, 20)
    logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens[None]).logits
    theirs = logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None]).flatten()
    trained, start = (
        minite.Model.from_pretrained(path, recipe="bf16").log_probs([[3]], [range(4, 20)])[0]
        for path in (folder, tiny_chat)
    )
    assert (trained - theirs).abs().max() < 0.05 < (start - theirs).abs().max() / 4


def test_another_sampler_recipe_shows_a_gap_and_follows_the_weights(tiny_run, device):
    settings = ["recipe=bf16", "rollout.recipe=nvfp4-tensor", "loss.correction=triage"]
    metrics = run(tiny_run, *settings, f"device={device}", "steps=12", "rollout.n=8")
    assert all(line["gap_mean_abs"] > 0 for line in metrics)
    assert metrics[0]["gap_q1"] > 0 and metrics[0]["gap_q3"] > 0
    assert metrics[-1]["reward"] > metrics[0]["reward"] + 0.3


def test_epochs_set_the_steps_that_the_rate_falls_over(tiny_run, tmp_path):
    assert len((tmp_path / "prompts.jsonl").read_text().splitlines()) == 12
    settings = ["epochs=1.2", "optim.schedule=linear", "optim.lr=0.005", "optim.min_lr=0.001"]
    metrics = run(tiny_run, *settings, "loss.advantage=dr_grpo", "loss.balance_lengths=true")
    assert [line["lr"] for line in metrics] == pytest.approx([0.005, 0.004, 0.003, 0.002])


def test_several_updates_and_the_kl_term(tiny_run, device):
    settings = [f"device={device}", "kl_weight=0.1", "later_updates=ratio"]
    single = run(tiny_run, *settings)
    assert single[0]["kl"] == 0 < single[1]["kl"] and single[0]["clip_share"] == 0
    double = run(tiny_run, *settings, "updates_per_rollout=2", f"{tiny_run[0]}2")
    assert double[0]["updated"] == 2 and double[0]["gap_max_abs"] == 0
    assert fmean(line["clip_share"] for line in double) > 0


def test_dynamic_sampling_fills_the_batch_with_groups_that_differ(tiny_run, tmp_path):
    settings = ["rollout.max_new_tokens=1", "rollout.n=2", "log.samples=99", "steps=1"]
    (line,) = run(tiny_run, *settings, "rollout.dynamic_sampling=true")
    (logged,) = RunFolder(tmp_path / "run").read("samples")
    assert line["groups"] == 4 and len(logged["samples"]) == 8
    assert all(sample["advantage"] for sample in logged["samples"])
    state = json.loads((tmp_path / "run/checkpoints/step-000001/state.json").read_text())
    assert state["position"] > 4


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_step_with_nothing_to_learn_stays_finite(dynamic, tiny_run):
    settings = ["reward=exact", f"rollout.dynamic_sampling={dynamic}", "rollout.max_rounds=2"]
    (line,) = run(tiny_run, *settings, "steps=1")
    assert line["updated"] == line["grad_norm"] == line["loss"] == 0 and None not in line.values()


def test_trackers_get_every_step(tiny_run, tmp_path, monkeypatch):
    pytest.importorskip("tensorboardX")
    wandb = MagicMock(__spec__=object())
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    metrics = run(tiny_run, "log.tensorboard=true", "log.wandb=sums")
    logged = [call.args[0] for call in wandb.init.return_value.log.call_args_list]
    assert logged == metrics and wandb.init.call_args.kwargs["project"] == "sums"
    (events,) = (tmp_path / "run/tensorboard").iterdir()
    assert events.read_bytes().count(b"gap/max_abs") == len(metrics)


def test_running_out_of_gpu_memory_names_a_setting(tiny_run, monkeypatch):
    monkeypatch.setattr(Learner, "update", MagicMock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(InputError, match="Lower micro_batch_tokens"):
        run(tiny_run)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.path=gone.jsonl", "gone.jsonl does not exist"),
        ("data.label_key=lable", "Did you mean 'label'"),
        ("stepz=3", "Did you mean 'steps'"),
        ("recipe=nvfp5", "unknown recipe"),
        ("device=tpu", "device must be"),
        ("rollout.max_new_tokens=4090", "the prompt is too long"),
        ("rollout.stop_tokens=['']", "has no tokens"),
        ("reward={folder}/reward.py:too_few", "returned 1 values for 4"),
    ],
)
def test_bad_input_is_one_message_before_any_step(setting, message, tiny_run, cli, tmp_path):
    status, _, errors = cli("train", *tiny_run, setting.format(folder=tmp_path))
    assert status == 2 and errors.startswith("error: ") and errors.count("\n") == 1
    assert message in errors and not (tmp_path / "run/run.json").exists()


def test_the_command_takes_a_file_and_overrides(tiny_run, cli, tmp_path):
    (tmp_path / "run.yaml").write_text("".join(s.replace("=", ": ") + "\n" for s in tiny_run))
    status, output, _ = cli("train", tmp_path / "run.yaml", "steps=1", "--json")
    assert status == 0 and json.loads(output)["steps"] == 1


def test_steps_on_gsm8k_with_a_real_model(smollm, shared, tmp_path):
    pytest.importorskip("math_verify")
    sources = [f"model={smollm}", f"data={shared}/data/gsm8k/train.jsonl", f"out={tmp_path}"]
    sizes = ["rollout.prompts=1", "rollout.n=2", "rollout.max_new_tokens=16", "keep_checkpoints=0"]
    (line,) = run(sources, *sizes, "steps=1", "reward=math")
    assert line["gap_max_abs"] == 0 and line["gap_tokens"] > 2 and math.isfinite(line["reward"])


def test_the_samplers_recipe_starts_from_the_learners():
    settings = ["model=m", "data=d", "recipe=w4a16", "rollout.recipe.kv_cache=fp8"]
    learner, sampler = TrainConfig.load(None, settings).recipes()
    assert sampler.kv_cache == "fp8" and sampler.replace(kv_cache="bf16") == learner


def test_a_finished_run_serves_as_a_model(tiny_run, cli, tmp_path):
    run(tiny_run)
    assert run(tiny_run, f"model={tmp_path}/run", f"out={tmp_path}/next", "steps=1")
    sources = ["--model", tmp_path / "run", "--data", tmp_path / "prompts.jsonl"]
    assert cli("gap", *sources, "--max-new-tokens", 2)[0] == 0


def test_the_learner_gets_the_ids_that_were_drawn(tiny_run, tiny_chat, monkeypatch):
    """Random bytes are seldom UTF-8, so their text would encode to other ids."""
    seen, update = [], Learner.update

    def watching(self, rollouts, *more):
        seen.extend(rollouts)
        return update(self, rollouts, *more)

    monkeypatch.setattr(Learner, "update", watching)
    (line,) = run(tiny_run, "steps=1")
    tokenizer = load_tokenizer(tiny_chat)
    assert any(tokenizer.encode(tokenizer.decode(r.tokens)) != r.tokens for r in seen)
    assert all(len(r.tokens) == len(r.sampler_log_probs) for r in seen)
    assert line["gap_max_abs"] == 0
