"""`lora.rank` in `minite train` and `minite sft`."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import minite
from minite.ptq.distillation import Distiller
from minite.runs.folder import RunFolder
from minite.training.config import TrainConfig
from minite.training.memory_plan import GIB, make_plan, read_sizes

WARM = ("warm_start.steps=3", "warm_start.prompts=4", "warm_start.spare=0.3", "warm_start.lr=1e-3")


def adapters_of(run):
    return (run / "model/adapter_model.safetensors").read_bytes()


@pytest.fixture
def train(cli, tiny_run, tmp_path):
    def run(out, *changes, status=0):
        command = ("train", *tiny_run, "lora.rank=4", f"out={tmp_path / out}", *changes, "--json")
        found, printed, said = cli(*command)
        assert found == status, said
        assert status or json.loads(printed).get("gap_max_abs") in (0, None)
        return said

    return run


def test_a_run_saves_adapters_alone_and_resumes_and_branches_exactly(train, cli, tmp_path):
    settings = ("kl_weight=0.01", "updates_per_rollout=2", "save_every=1")
    assert "adapter parameters" in train("whole", *settings)
    lines = list(RunFolder(tmp_path / "whole").read("metrics"))
    assert all(line["gap_max_abs"] == 0 < line["codes_changed"] for line in lines)
    first = tmp_path / "whole/checkpoints/step-000001"
    stored = [name for file in first.glob("*.safetensors") for name in load_file(file)]
    assert len(stored) == 3 * 2 * 7 * 2 and all("lora_" in name for name in stored)

    train("cut", *settings, "steps=1")
    assert "lora.rank: 4 -> 8" in train("cut", *settings, "lora.rank=8", status=2)
    train("cut", *settings)
    train("branch", *settings, f"resume_from={first}")
    assert len({adapters_of(tmp_path / name) for name in ("whole", "cut", "branch")}) == 1

    for model in (first, tmp_path / "whole"):
        assert cli("generate", "--model", model, "--prompt", "1", "--max-new-tokens", 2)[0] == 0
    train("full", f"model.path={first}", "lora.rank=0", "steps=1")
    assert (tmp_path / "full/model/model.safetensors").exists()


def test_a_run_refuses_a_changed_base(train, tiny_chat, tmp_path):
    base = shutil.copytree(tiny_chat, tmp_path / "base")
    assert f"keep {base}" in train("run", f"model.path={base}", "steps=0")
    with (base / "model.safetensors").open("r+b") as file:
        file.seek(-2, 2)
        file.write(b"\0\0")
    assert "not those that it was trained on" in train("run", f"model.path={base}", status=2)


@pytest.mark.parametrize("part", ["", "model", "checkpoints/step-000001"])
def test_adapters_outlive_the_run_that_their_base_came_from(part, train, tmp_path):
    assert "whole model trains" in train("full", "lora.rank=0", "lora.alpha=8", "steps=1")
    start = f"model.path={tmp_path / 'full' / part}"
    assert "as it is" not in train("run", start, "steps=1")
    expected = minite.Model.from_pretrained(tmp_path / "run/model").state_dict()
    train("full", "lora.rank=0", "lora.alpha=8", "keep_checkpoints=1")
    found = minite.Model.from_pretrained(tmp_path / "run/model").state_dict()
    assert all(found[name].equal(expected[name]) for name in expected)
    shutil.rmtree(tmp_path / "full")
    assert "resuming" in train("run", start)


def test_a_warm_run_exports_the_codes_that_it_trained(train, tmp_path, monkeypatch):
    train("whole", *WARM)
    step = Distiller.step

    def stop_at_the_last(self, text):
        assert self._student.model.norm.weight.dtype == torch.bfloat16
        if self.optimizer.num_updates == 2:
            raise minite.InputError("stopped")
        return step(self, text)

    with monkeypatch.context() as patch:
        patch.setattr(Distiller, "step", stop_at_the_last)
        assert "stopped" in train("cut", *WARM, "warm_start.save_every=2", status=2)
    train("cut", *WARM, "steps=1", "warm_start.save_every=2")
    run = (tmp_path / "cut").rename(tmp_path / "moved")
    train("moved", *WARM)
    assert adapters_of(run) == adapters_of(tmp_path / "whole")

    minite.export(run, tmp_path / "export")
    assert not minite.verify(tmp_path / "export", run).faults
    written = [file for top in (run, tmp_path / "export") for file in top.rglob("*.*")]
    assert len({file.stat().st_mode for file in written}) == 1  # None is private.
    recipe = RunFolder(run).read_manifest()["recipe"]
    trained = minite.Model.from_pretrained(run / "model", recipe, lora=4)
    assert trained.rounding and trained.base.folder == run / "warm_start/model"
    ours, exported = trained.packed(), minite.Model.from_pretrained(tmp_path / "export").packed()
    names = [name for name, one in ours.linear_layers().items() if one["weights"] == "nvfp4"]
    assert names and all(
        ours.read_codes(n).codes.equal(exported.read_codes(n).codes) for n in names
    )


def test_sft_learns_adapters_that_rl_trains_further(train, cli, tiny_chat, tmp_path):
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(f'{{"prompt": "{i}?", "completion": "abc"}}\n' for i in range(4)))
    settings = [f"model={tiny_chat}", f"data={data}", f"out={tmp_path}/sft", "device=cpu"]
    settings += ["steps=4", "rollout.prompts=4", "optim.lr=3e-3", "log.tensorboard=false"]
    assert cli("sft", *settings, "lora.rank=4")[0] == 0
    first, *_, last = RunFolder(tmp_path / "sft").read("metrics")
    assert last["loss"] < first["loss"] / 2
    train("rl", f"model.path={tmp_path}/sft", "steps=0")
    assert adapters_of(tmp_path / "rl") == adapters_of(tmp_path / "sft")


def test_the_plan_counts_what_the_model_holds(tiny_folder):
    folder, recipe = tiny_folder("qwen3_moe"), "nvfp4,backward=fp8"
    config = TrainConfig.load(
        None, ["model.path=-", "data.path=-", f"recipe={recipe}", "lora.rank=4"]
    )
    plan = make_plan(config, read_sizes(str(folder)), 24 * GIB, ranks=2)
    held = minite.Model.from_pretrained(folder, recipe, lora=4).memory()
    assert plan.resident["frozen_base"] + plan.resident["masters"] == held["master_bytes"]
    assert plan.resident["backward_copies"] == held["learner_copy_bytes"]
    assert plan.traffic == {"adapter_reduce": plan.update["gradients"]}


@pytest.mark.parametrize(("shape", "gib"), [("qwen3-4b", 22), ("qwen3-30b-a3b", 139)])
def test_the_plan_fits_long_answers_on_one_card(cli, shape, gib):
    settings = (f"model.path={shape}", "rollout.max_new_tokens=2048", "model.recompute=true")
    statuses = [
        cli("doctor", "--plan", *settings, f"lora.rank={rank}", "--memory", gib)[0]
        for rank in (16, 0)
    ]
    assert statuses == [0, 1]


def test_the_step_benchmark_takes_adapters(cli):
    command = ("bench", "--shape", "tiny", "--lora-rank", 4, "--repeats", 1, "--device", "cpu")
    status, printed, said = cli(*command, "step:1x2x4+2-4", "--baseline", "bf16", "--json")
    assert status == 0, said
    assert json.loads(printed)["rows"][0]["ours_details"]["gap_max_abs"] == 0
    assert cli(*command, "gemm")[0] == cli(*command, "step", "--memory", 22)[0] == 2
