"""Stopping, killing and resuming a run."""

import errno
import json
import mmap
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from minite.runs import checkpoints
from minite.runs.folder import RunFolder
from minite.support.errors import InputError
from minite.training.config import TrainConfig
from minite.training.learner import Learner
from minite.training.loop import train
from minite.training.models import Models
from minite.training.rollouts import Collector

COSTS = ("time_", "elapsed", "tokens_per_second", "peak_memory_bytes")


def run(settings, *more):
    return train(TrainConfig.load(None, [*settings, *more]))


def outcome(path):
    """All that a run leaves, but for its timings."""
    folder = RunFolder(path)
    logs = [line for log in ("metrics", "eval", "samples") for line in folder.read(log)]
    lines = [{k: v for k, v in m.items() if not k.startswith(COSTS)} for m in logs]
    last = checkpoints.find_checkpoints(folder)[-1]
    files = [*sorted(last.iterdir()), *sorted(folder.model.glob("*.safetensors"))]
    return lines, [(file.name, file.read_bytes()) for file in files]


def names(tmp_path):
    return sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir())


def test_thirty_kills_at_random_times_change_nothing(tiny_run, tmp_path):
    settings = [*tiny_run, "save_every=2", f"eval.path={tmp_path}/prompts.jsonl", "eval.every=3"]
    script = Path(__file__).with_name("kill_repeatedly.py")
    done = subprocess.run([sys.executable, script, "30", *settings], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    steps = max(line["step"] for line in RunFolder(tmp_path / "run").read("metrics")) + 3
    assert steps > 10
    run(settings, f"steps={steps}")
    run(settings, f"steps={steps}", f"out={tmp_path}/unbroken")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    assert len(names(tmp_path)) == 2


def test_resuming_within_and_after_an_epoch_uses_each_prompt_twice(tiny_run, tmp_path):
    for steps in (2, 3, 6):
        run(tiny_run, f"steps={steps}", "log.samples=4")
    run(tiny_run, "steps=6", "log.samples=4", f"out={tmp_path}/unbroken")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    lines = RunFolder(tmp_path / "run").read("samples")
    counts = Counter(sample["prompt"] for line in lines for sample in line["samples"])
    assert sorted(counts.values()) == [2] * 12


@pytest.mark.parametrize(
    ("owner", "method", "number", "saved"),
    [(Collector, "collect", signal.SIGINT, 2), (Learner, "update", signal.SIGTERM, 3)],
)
def test_a_signal_saves_and_stops(owner, method, number, saved, tiny_run, cli, tmp_path):
    original, calls = getattr(owner, method), []

    def signalling(*arguments):
        calls.append(1)
        if len(calls) == 3:
            os.kill(os.getpid(), number)
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, signalling)
        assert cli("train", *tiny_run, "steps=6")[0] == 128 + number
    assert names(tmp_path) == [f"step-{saved:06d}"]
    run(tiny_run, "steps=6")
    run(tiny_run, "steps=6", f"out={tmp_path}/unbroken")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


def test_a_full_disk_leaves_the_previous_checkpoint_whole(tiny_run, cli, tmp_path):
    def fill_the_disk(tensors, file, metadata):
        file.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run(tiny_run, "keep_checkpoints=1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "save_file", fill_the_disk)
        status, _, errors = cli("train", *tiny_run, "keep_checkpoints=1", "steps=4")
    assert status == 2 and "No space left" in errors and names(tmp_path) == ["step-000002"]
    run(tiny_run, "steps=3")
    assert [line["step"] for line in RunFolder(tmp_path / "run").read("metrics")] == [1, 2, 3]


def test_a_folder_in_use_or_of_something_else_is_refused(tiny_run, tmp_path):
    with RunFolder(tmp_path / "run").locked(), pytest.raises(InputError, match="another process"):
        run(tiny_run)
    (tmp_path / "run/model").mkdir()
    with pytest.raises(InputError, match="not a run's folder"):
        run(tiny_run)


def test_a_finished_run_without_checkpoints_is_not_overwritten(tiny_run):
    run(tiny_run, "keep_checkpoints=0")
    with pytest.raises(InputError, match="has ended"):
        run(tiny_run)


def test_changes_are_reported_key_by_key(tiny_run, cli, tmp_path):
    run(tiny_run)
    status, _, errors = cli("train", *tiny_run, "seed=1", "recipe.kv_cache=fp8", "steps=3")
    assert status == 2 and "seed: 0 -> 1" in errors and 'kv_cache: "bf16" -> "fp8"' in errors
    with pytest.raises(InputError, match="is at step 2"):
        run(tiny_run, "steps=1")
    status, _, errors = cli("train", *tiny_run, "steps=3")
    assert status == 0 and "changed steps: 2 -> 3" in errors
    with (tmp_path / "prompts.jsonl").open("a") as file:
        file.write('{"prompt": "new", "label": 1}\n')
    with pytest.raises(InputError, match="the prompts or labels"):
        run(tiny_run, "steps=4")


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step-000002/state.json"])
def test_a_newer_format_is_refused_by_name(file, tiny_run, tmp_path):
    run(tiny_run)
    path = tmp_path / "run" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    with pytest.raises(InputError, match="format version 3"):
        run(tiny_run)


def test_a_damaged_checkpoint_is_named(tiny_run, tmp_path):
    run(tiny_run)
    os.truncate(tmp_path / "run/checkpoints/step-000002/tensors-00000.safetensors", 9000)
    with pytest.raises(InputError, match=r"step-000002/tensors-00000.safetensors does not"):
        run(tiny_run)


def test_memory_stays_flat_over_a_thousand_steps(tiny_run, monkeypatch):
    resident, sync = [], Models.sync

    def measuring(self):
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)
        return sync(self)

    monkeypatch.setattr(Models, "sync", measuring)
    run(tiny_run, "steps=1000", "save_every=50", "rollout.prompts=1", "optim.lr=1e-6")
    assert max(resident[-200:]) - max(resident[:400]) < 16 << 20  # The allocator's play.


def test_a_reward_that_fails_late_loses_no_step(tiny_run, tmp_path):
    (tmp_path / "judge.py").write_text(
        "def judge(completions, completion_ids, trainer_state, **kwargs):\n"
        "    assert trainer_state.global_step < 3, 'the judge is down'\n"
        "    return [ids[0] / len(ids) for ids in completion_ids]\n"
    )
    with pytest.raises(InputError, match="the judge is down"):
        run(tiny_run, f"reward={tmp_path}/judge.py:judge", "steps=9")
    assert names(tmp_path) == ["step-000003"]
