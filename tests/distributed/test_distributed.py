"""Runs of several processes, on this host's loopback."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from minite.distributed import hosts
from minite.distributed.ranks import Ranks
from minite.distributed.watchdog import Watchdog
from minite.quant import moments
from minite.rollout.batches import Rollout
from minite.runs.checkpoints import Saved
from minite.support.errors import InputError
from minite.training.balance import count_tokens, deal

LOCAL = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
WORKER = Path(__file__).with_name("ranks_worker.py")


def run_ranks(count, *arguments):
    """Each rank's exit status and stderr. Unlike torchrun, it ends none when another fails."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": str(count)}
    job |= LOCAL | {"TORCHELASTIC_USE_AGENT_STORE": "True"}
    processes = [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | job | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(count)
    ]
    try:
        errors = [process.communicate(timeout=900)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], errors


def read_log(folder, name):
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def test_ranks_agree_with_one_process(device, tmp_path):
    count = 3 if device == "cpu" else 1
    statuses, errors = run_ranks(count, WORKER, device, tmp_path)
    assert not any(statuses), "\n".join(errors)


def test_two_gloo_ranks_on_one_device_agree_with_one_process(device, tmp_path):
    """On a GPU this runs the gathers and the gradient sums, which one rank would skip."""
    statuses, errors = run_ranks(2, WORKER, device, tmp_path, "one-device")
    assert not any(statuses), "\n".join(errors)


def test_ranks_that_wait_for_each_other_are_stopped(monkeypatch):
    monkeypatch.setenv("MINITE_STALL_SECONDS", "3")
    script = (
        "import torch\n"
        "from minite.distributed.launch import join_ranks\n"
        "with join_ranks('cpu') as ranks, ranks.together():\n"
        "    torch.distributed.recv(torch.zeros(1), 1) if ranks.leads else ranks.wait()\n"
    )
    statuses, errors = run_ranks(2, "-c", script)
    assert statuses == [1, 1], errors
    assert all("no rank has made progress for 3 s" in error for error in errors), errors


def test_a_rank_makes_progress_unless_it_stands_still_among_the_others():
    ranks = Ranks(torch.device("cpu"))
    with ranks.together():
        assert [ranks.take_progress() for _ in range(2)] == [True, False]
        with ranks.together():
            pass
        assert [ranks.take_progress() for _ in range(2)] == [True, False]
    assert [ranks.take_progress() for _ in range(2)] == [True, True]


@pytest.mark.parametrize(
    ("networks", "address", "interface", "is_refused"),
    [
        ("ab", "127.0.1.1", "", True),
        ("ab", "::1", "", True),
        ("ab", None, "", True),
        ("ab", "127.0.1.1", "eth0", False),
        ("ab", "192.0.2.2", "", False),
        ("aa", "127.0.1.1", "", False),
    ],
)
def test_a_host_name_that_means_loopback_is_refused(
    monkeypatch, networks, address, interface, is_refused
):
    store, own = dist.HashStore(), threading.local()

    def resolve(name, *_, **__):
        if not (found := {"node0": "192.0.2.1", "node1": address}[name]):
            raise socket.gaierror
        return [(0, 0, 0, "", (found, 0))]

    def join(rank):
        own.rank = rank
        try:
            hosts.check_addresses(store, rank, 2)
        except InputError as error:
            return str(error)
        return ""

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", interface)
    monkeypatch.setattr(hosts, "_network", lambda: networks[own.rank])
    monkeypatch.setattr(socket, "gethostname", lambda: f"node{own.rank}")
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(join, range(2))
    assert first == second
    assert ("name of node1 resolves" in first and "GLOO_SOCKET_IFNAME" in first) == is_refused


# `minite train`, in which one rank fails as it starts to sample from a given position.
FAILING_RUN = """
import os, signal, sys
from minite.cli import main
from minite.training.rollouts import Collector
collect, (how, rank, position) = Collector.collect, sys.argv[1:4]
def failing(self, at, *rest):
    if (os.environ["RANK"], str(at)) == (rank, position):
        if how == "raise":
            raise ZeroDivisionError("on purpose")
        os.kill(os.getpid(), getattr(signal, how))
    return collect(self, at, *rest)
Collector.collect = failing
sys.argv[1:4] = ["train"]
main()
"""


def test_a_run_survives_faults_and_changes_of_world_size(tiny_run, tmp_path, cli):
    settings = [*tiny_run, "steps=5", "save_every=1", "log.samples=16"]
    settings += [f"eval.path={tmp_path}/prompts.jsonl", "eval.every=2", "eval.keep_best=reward"]
    run, alone = tmp_path / "run", tmp_path / "alone"
    assert cli("train", *settings, f"out={alone}")[0] == 0

    statuses, errors = run_ranks(2, "-c", FAILING_RUN, "raise", 1, 4, *settings)
    assert statuses == [1, 1], errors
    assert "because rank 1 raised ZeroDivisionError: on purpose" in errors[0]
    assert "Traceback" not in errors[0]
    ours, theirs = (read_log(folder, "samples")[0]["samples"] for folder in (run, alone))
    assert ours == theirs

    statuses, errors = run_ranks(3, "-c", FAILING_RUN, "SIGKILL", 2, 8, *settings)
    assert statuses == [1, 1, -signal.SIGKILL], errors
    assert all("resumes from the last checkpoint" in error for error in errors[:2]), errors

    assert cli("train", *settings, "steps=3")[0] == 0  # without torch.distributed
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [sys.executable, *torchrun, "-m", "minite", "train", *settings, "--json"],
        env=os.environ | LOCAL,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["steps"] == 5

    metrics, expected = read_log(run, "metrics"), read_log(alone, "metrics")
    assert [line["step"] for line in metrics] == [1, 2, 3, 4, 5]
    assert {line["gap_max_abs"] for line in metrics} == {0}
    assert metrics[0]["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=0.01)
    assert (run / "best/state.json").exists()
    assert {"time_idle_rank2", "tokens_rank2", "bytes_fsdp_reduce"} <= metrics[1].keys()
    assert load_file(run / "model/model.safetensors").keys() == (
        load_file(alone / "model/model.safetensors").keys()
    )


# Several runs of `minite train` in one job. A comma parts their own settings from the next one's.
RUNS = """
import contextlib, sys
from minite.training import config, loop
with loop.join_ranks("cpu") as ranks:
    loop.join_ranks = lambda _: contextlib.nullcontext(ranks)
    for own in sys.argv[1].split(","):
        loop.train(config.TrainConfig.load(None, [*sys.argv[2:], *own.split()]))
"""


def test_a_run_in_less_memory_has_no_gap_and_resumes_exactly(tiny_run, tmp_path, cli):
    settings = [*tiny_run, "recipe.backward=dequantized", "optim.moments=int8", "optim.reduce=bf16"]
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    runs = f"steps=1,steps=3,steps=3 out={unbroken},steps=4 out={unbroken} optim.moments=fp32"
    statuses, errors = run_ranks(2, "-c", RUNS, runs, *settings)
    assert statuses == [0, 0], errors
    ours, theirs = (folder / "checkpoints/step-000003/state.json" for folder in (run, unbroken))
    assert ours.read_text() == theirs.read_text()  # which has every file's checksum
    for line in read_log(unbroken, "metrics"):
        assert (line["gap_max_abs"], line["updated"]) == (0, 1) and "bytes_fsdp_gather" not in line

    # One process goes on from the bytes of two, as those two did from the same moments in FP32.
    assert cli("train", *settings, "steps=4")[0] == 0
    ours, theirs = (Saved(folder / "checkpoints/step-000004") for folder in (run, unbroken))
    name = "model.layers.0.mlp.down_proj.weight"
    stored = {key.partition("/")[0]: ours.read(key) for key in ours.names if key.endswith(name)}
    for kind, found in zip(("exp_avg", "exp_avg_sq"), moments.read(stored, "cpu"), strict=True):
        wanted = theirs.read(f"{kind}/{name}")
        assert 0 < (found - wanted).norm() < 0.03 * wanted.norm()


def test_ranks_play_the_episodes_of_one_process(tiny_run, tmp_path, cli):
    (tmp_path / "echo.py").write_text(
        "class Echo:\n"
        "    def reset(self, **row): pass\n"
        "    def respond(self, messages): return messages[-1]['content']\n"
    )
    settings = [*tiny_run, f"rollout.environment={tmp_path}/echo.py:Echo", "log.samples=16"]
    settings += ["steps=1", "rollout.max_new_tokens=40", "rollout.max_turn_tokens=3"]
    assert cli("train", *settings, f"out={tmp_path}/alone")[0] == 0
    statuses, errors = run_ranks(2, "-m", "minite", "train", *settings)
    assert statuses == [0, 0], errors
    assert read_log(tmp_path / "run", "samples") == read_log(tmp_path / "alone", "samples")
    (ours,), (theirs,) = (read_log(tmp_path / name, "metrics") for name in ("run", "alone"))
    assert ours["gap_max_abs"] == 0 and ours["turns"] > 1
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=0.01)


def test_a_silent_rank_is_named():
    stopped, faults = threading.Event(), []

    class Recording(Watchdog):
        def stop(self, fault):
            self.close()
            faults.append(fault)
            stopped.set()

    Recording(dist.HashStore(), rank=0, size=2, silence=1.5)
    assert stopped.wait(60)
    assert "has been silent for 1.5 s" in faults[0]


@pytest.mark.parametrize("seed", range(20))
def test_rollouts_are_dealt_once_each_and_evenly(seed):
    draw = random.Random(seed)
    ranks, limit = draw.choice([2, 3, 8]), draw.choice([100, 1000, 4000])
    prompts = [[index] * draw.randint(1, 40) for index in range(draw.choice([0, 1, 5, 64]))]
    rollouts = [
        Rollout(prompt, [0] * draw.randint(1, 200), torch.zeros(0))
        for prompt in prompts
        for _ in range(8)
    ]
    dealt = deal(rollouts, limit, ranks)
    batches = [batch for own in dealt for batch in own]
    assert sorted(id(r) for batch in batches for r in batch) == sorted(map(id, rollouts))
    assert len({len(own) for own in dealt}) == 1
    assert all(len(batch) < 2 or count_tokens(batch) <= limit for batch in batches)
    if len(prompts) == 64:
        loads = [sum(map(count_tokens, own)) for own in dealt]
        assert max(loads) <= 1.1 * min(loads)
