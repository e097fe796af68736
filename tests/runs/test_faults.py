"""A full disk, a run that is stuck, and a run that cannot learn."""

import builtins
import io
import itertools
import os
import re
import resource
import shutil
import signal
import subprocess
import sys

import pytest

from minite.model import files
from minite.runs import checkpoints
from minite.runs.folder import RunFolder
from minite.training.learner import Learner


@pytest.fixture
def fill_the_disk(monkeypatch, tmp_path):
    """`fill_the_disk(n)` makes the kernel refuse every write from a run's nth on."""
    limits, countdown = resource.getrlimit(resource.RLIMIT_FSIZE), [None]

    def count(owner, name, is_write=lambda *args, **kwargs: True):
        original = getattr(owner, name)

        def counting(*args, **kwargs):
            if countdown[0] is not None and is_write(*args, **kwargs):
                countdown[0] -= 1
                if countdown[0] < 0:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, counting)

    def opens_to_write(file, mode="r", *args, **kwargs):
        return str(file).startswith(str(tmp_path / "run")) and mode[0] in "wa"

    def arm(n):
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        countdown[0] = n

    count(builtins, "open", opens_to_write)
    count(io, "open", opens_to_write)
    # These write from Rust, or to a file that is open already.
    count(checkpoints, "save_file")
    count(files, "write_folder")
    count(pytest.importorskip("tensorboardX.record_writer").RecordWriter, "flush")
    yield arm
    arm(None)


def test_every_write_of_a_run_meets_a_full_disk(fill_the_disk, cli, tiny_run, tmp_path):
    validation = [f"eval.path={tmp_path}/prompts.jsonl", "eval.limit=1"]
    settings = [*tiny_run, *validation, "steps=1", "log.tensorboard=true", "rollout.prompts=1"]
    named = set()
    for n in itertools.count():
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        fill_the_disk(n)
        status, _, errors = cli("train", *settings)
        fill_the_disk(None)
        if status == 0:
            break
        found = re.search(r"error: could not write .*/run/(\S+): File too large.*\n$", errors)
        assert status == 2 and found, errors
        named.add(found[1].partition(".out.tfevents.")[0])
        assert not list((tmp_path / "run").rglob("*.partial"))
    logs = {f"{log}.jsonl" for log in ("metrics", "samples", "eval", "eval_answers")}
    weights = "checkpoints/step-000001/model.safetensors"
    assert named >= {
        "run.json",
        "tensorboard/events",
        "checkpoints/step-000001",
        weights,
        "model",
        *logs,
    }


STUCK = """
import os, signal, time, torch
from minite.distributed.ranks import Ranks
from minite.training import signals
signals.GRACE_SECONDS = 1
with signals.StopSignals(Ranks(torch.device("cpu"))):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600)
"""


def test_sigterm_ends_a_run_that_is_stuck():
    done = subprocess.run([sys.executable, "-c", STUCK], timeout=300)
    assert done.returncode == -signal.SIGALRM


def test_equal_rewards_bring_a_warning_with_the_likely_cause(cli, tiny_run):
    status, _, errors = cli("train", *tiny_run, "reward=exact", "steps=21", "rollout.prompts=1")
    assert status == 0 and errors.count("warning, step") == 1
    assert re.search(r"step 20: for 20 steps .* equal rewards.*max_new_tokens", errors)


@pytest.mark.parametrize(("steps", "last"), [(2, 2), (50, 5)])
def test_a_run_whose_updates_are_all_skipped_stops(
    steps, last, cli, tiny_run, tmp_path, monkeypatch
):
    update = Learner.update

    def overflowing(self, rollouts, *more):
        weight = self.model.model.norm.weight
        weight.grad = weight.detach() * float("inf")
        return update(self, rollouts, *more)

    monkeypatch.setattr(Learner, "update", overflowing)
    status, _, errors = cli("train", *tiny_run, f"steps={steps}", "save_every=1")
    assert status == 1 and f"error: every update of the last {last} steps was skipped" in errors
    assert len(list(RunFolder(tmp_path / "run").read("metrics"))) == last
    assert not {"model", "checkpoints"} & set(os.listdir(tmp_path / "run"))


def test_every_answer_is_logged_and_the_line_tells_the_costs(cli, tiny_run, tmp_path):
    validation = f"eval.path={tmp_path}/prompts.jsonl"
    settings = ["log.samples=100", "updates_per_rollout=2", "later_updates=ratio", validation]
    _, _, errors = cli("train", *tiny_run, *settings)
    run = RunFolder(tmp_path / "run")
    assert [len(line["samples"]) for line in run.read("samples")] == [16, 16]
    assert re.search(r"step 2/2 .*grad norm .*validation .*tokens/s .*time .*left 0:00:00", errors)
    for line in run.read("metrics"):
        seconds = sum(line[f"time_{phase}"] for phase in ("rollout", "reward", "update", "sync"))
        assert line["tokens_per_second"] == pytest.approx(16 * line["length"] / seconds)
        assert 50e6 < line["peak_memory_bytes"] < 50e9


def test_masking_every_answer_brings_a_warning(cli, tiny_run):
    settings = ["loss.mask_truncated=true", "rollout.max_new_tokens=1", "rollout.prompts=1"]
    status, _, errors = cli("train", *tiny_run, *settings, "steps=1")
    assert status == 0 and "step 1: every answer was cut off" in errors


def test_every_write_of_a_warm_start_meets_a_full_disk(fill_the_disk, cli, tiny_run, tmp_path):
    warm = ["steps=2", "save_every=1", "prompts=1", "max_new_tokens=1", "spare=0"]
    settings = [*tiny_run, "steps=0", "keep_checkpoints=0", *(f"warm_start.{s}" for s in warm)]
    named = set()
    for n in itertools.count():
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        fill_the_disk(n)
        status, _, errors = cli("train", *settings)
        fill_the_disk(None)
        found = re.search(r"error: could not write .*/run/(\S+): File too large.*\n$", errors)
        assert status == 2 and found, errors
        assert not list((tmp_path / "run").rglob("*.partial"))
        named.add(found[1].removeprefix("warm_start/"))
        if "figures.json" in named:
            break
    assert named >= {"inputs.json", "checkpoints/step-000001", "model"}
    assert cli("train", *settings)[0] == 0
