"""Any checkpoint is a model."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import minite
from minite.runs.folder import RunFolder
from minite.runs.sources import Source
from minite.support.errors import InputError
from minite.training.saving import Saver


@pytest.fixture
def stopped(cli, tiny_run, tmp_path, monkeypatch):
    """A run that ended at step 1, was extended, and died after saving step 2."""

    def die(self):
        raise InputError("died")

    cli("train", *tiny_run, "steps=1", "recipe=w4a16")
    with monkeypatch.context() as patch:
        patch.setattr(Saver, "write_model", die)
        cli("train", *tiny_run, "recipe=w4a16")
    return tmp_path / "run"


def test_commands_take_a_stopped_run_or_a_checkpoint(stopped, cli, tiny_run, tmp_path):
    first, last = sorted((stopped / "checkpoints").iterdir())
    assert Source.find(stopped).folder == last
    assert Source.find(first).recipe == minite.Recipe.named("w4a16")
    data = ["--data", tmp_path / "prompts.jsonl", "--max-new-tokens", 2]
    commands = [
        ["gap", "--model", stopped, "--sampler-model", last, *data],
        ["eval", "--model", first, *data, "--reward", "exact"],
        ["generate", "--model", stopped, "--prompt", "1+1=", "--max-new-tokens", 2],
        ["export", stopped, "--out", tmp_path / "export"],
        ["verify", tmp_path / "export", "--against", last],
        ["distill", "--model", stopped, *data, "--steps", 1, "--out", tmp_path / "distilled"],
        ["train", *tiny_run, f"model={stopped}", f"out={tmp_path}/next", "steps=1"],
    ]
    for command in commands:
        status, output, errors = cli(*command)
        assert status == 0, (command[0], output, errors)

    copy = shutil.copytree(last, tmp_path / "copy")
    os.remove(copy / "tensors-00000.safetensors")
    assert Source.find(copy).folder == copy
    with (copy / "model.safetensors").open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(bytes(100))
    with pytest.raises(InputError, match=r"model\.safetensors does not match its checksum"):
        Source.find(copy)


@pytest.mark.parametrize("run", ["one-process", "two-ranks"])
def test_a_released_checkpoint_is_the_model_that_its_run_ended_with(run, stored):
    ended = minite.Model.from_pretrained(stored / run / "model")
    assert Source.find(run).folder == RunFolder(run).model
    shutil.rmtree(stored / run / "model")
    folder = Source.find(run).folder
    assert (folder / "tokenizer.json").exists()
    loaded = minite.Model.from_pretrained(folder)
    assert all(map(torch.equal, loaded.parameters(), ended.parameters()))


@pytest.mark.parametrize(("metric", "pick"), [("reward", max), ("-reward", min)])
def test_the_best_checkpoint_is_kept(metric, pick, cli, tiny_run, tmp_path):
    validation = [f"eval.path={tmp_path}/prompts.jsonl", "eval.every=1", "eval.temperature=1"]
    settings = [*tiny_run, *validation, f"eval.keep_best={metric}", "keep_checkpoints=1"]
    assert cli("train", *settings, "steps=3")[0] == 0
    assert cli("train", *settings, "steps=5", "optim.lr=0")[0] == 0
    run = RunFolder(tmp_path / "run")
    best = pick(run.read("eval"), key=lambda line: line["reward"])["step"]
    assert best < 5 and run.best.resolve().name == f"step-{best:06d}"
    assert {path.name for path in run.checkpoints.iterdir()} == {f"step-{s:06d}" for s in (best, 5)}
    assert Source.find(run.best).recipe and Source.find(run.best).folder == run.best.resolve()
    status, _, errors = cli("train", *settings, "steps=5", "optim.lr=0", "eval.keep_best=rewad")
    assert status == 2 and "Did you mean 'reward'" in errors


def test_a_checkpoint_stays_while_another_process_reads_it(cli, tiny_run, tmp_path):
    run, settings = RunFolder(tmp_path / "run"), [*tiny_run, "keep_checkpoints=1"]

    def kept_after(steps):
        assert cli("train", *settings, f"steps={steps}")[0] == 0
        return sorted(int(path.name[5:]) for path in run.checkpoints.iterdir())

    assert kept_after(1) == [1]
    script = "import sys, minite.runs.sources as s; print(s.Source.find(sys.argv[1])); input()"
    command = [sys.executable, "-uc", script, run.checkpoints / "step-000001"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        assert reader.stdout.readline()
        assert kept_after(2) == [1, 2]
        reader.communicate(b"\n")
    assert kept_after(3) == [3]
