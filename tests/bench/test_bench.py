"""`minite bench` and `minite profile`. No test here depends on how long anything takes."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

import pytest
from typer.testing import CliRunner

from minite.bench import gemm, suites, workloads
from minite.bench.rows import compare
from minite.bench.trace import TraceReader, summarize
from minite.cli import app
from minite.support.errors import InputError
from minite.support.race import Trial, race


def run(device, *arguments, shape="tiny"):
    options = ["--shape", shape, "--device", device, "--json"]
    result = CliRunner().invoke(app, [*arguments, *options], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


def test_sides_run_in_turn_and_the_fastest_baseline_counts():
    order = []

    def side(name, *seconds):
        times = iter(seconds)
        return lambda: order.append(name) or Trial(next(times))

    rivals = {"slow": side("slow", 9), "fast": side("fast", 4, 4, 5)}
    (row,) = compare("case", *race({"ours": side("ours", 1, 3, 2)}, [rivals], repeats=3))
    assert order == ["ours", "slow", "fast", "ours", "fast", "ours", "fast"]
    assert (row.name, row.speedup, row.ours.spread) == ("case ours vs fast", 2, 1)


def test_a_failing_side_keeps_the_others():
    def broken():
        raise RuntimeError("no such kernel")

    sides = {"broken": broken, "sound": lambda: Trial(1)}
    failed, sound = compare("case", *race(sides, [{"base": lambda: Trial(3)}], repeats=2))
    assert failed.speedup is None and "no such kernel" in str(failed)
    assert sound.speedup == 3


def test_a_failing_size_keeps_the_others(monkeypatch):
    def layer(bench, rows):
        if rows == 1:
            raise MemoryError
        return gemm.layer(bench, rows)

    monkeypatch.setitem(suites.SUITES["gemm"].forms, "ROWS", layer)
    status, result = run("cpu", "bench", "gemm:1,2", "--repeats", "1")
    assert (status, result["failures"]) == (1, {"gemm:1": "out of memory"})
    assert result["rows"][0]["name"].startswith("gemm 2 ")


@pytest.mark.parametrize(
    "request_",
    [
        "gemm:3",
        "attention:2x70,2x70+1",
        "sampler:2x5+4,2x70",
        "turns:2x3x9+4",
        "learner:2x16",
        "step:2x2x8+2-6",
        "triage:2x2x8+2-6",
    ],
)
def test_each_benchmark_gives_ratios(device, request_):
    status, result = run(device, "bench", request_, "--repeats", "1")
    assert status == 0 and result["rows"], result
    for row in result["rows"]:
        assert row["speedup"] == pytest.approx(row["baseline"] / row["ours"])
        assert row["ours_details"].get("error", 0) < 0.2
        assert row["ours_details"].get("gap_max_abs", 0) == 0


@pytest.fixture
def workload(tmp_path):
    (tmp_path / "own.json").write_text('{"prompt_tokens": 5, "lengths": [[2, 40], [3, 1]]}')
    return tmp_path / "own.json"


def test_a_workload_meets_bf16_and_fp8_with_equal_and_unequal_caches(device, workload):
    status, result = run(device, "bench", f"step:{workload}", "--repeats", "1")
    rows = result["rows"]
    assert status == 0 and {row["ours_details"]["gap_max_abs"] for row in rows} == {0}
    assert [row["baseline_name"].replace("vendor", "bf16") for row in rows] == [
        *("bf16", "bf16,kv_cache=fp8", "fp8,backward=fp8", "fp8,kv_cache=fp8,backward=fp8"),
        *("bf16", "fp8"),
    ]


@pytest.mark.parametrize("shape", ["tiny", "tiny-moe"])
def test_a_workload_is_sampled_alone(device, workload, shape):
    status, result = run(device, "bench", f"sampler:{workload}", "--repeats", "1", shape=shape)
    assert status == 0 and len(result["rows"]) == 2
    for row in result["rows"]:
        assert row["ours"] * row["ours_details"]["tokens_per_s"] == pytest.approx(2 + 40 + 3 + 1)


def test_the_long_tail_is_the_one_that_the_manual_describes():
    assert suites.select("step", on_gpu=True)[0].name == "step:long-tail"
    lengths = workloads.find("long-tail").lengths
    assert (len(lengths), sum(lengths), max(lengths)) == (128, 335_398, 8192)
    assert max(lengths) > 3 * median(lengths)


@pytest.mark.parametrize("lengths", ["[]", "[[]]", "[[1], [2, 3]]", "[[0]]", "[[1.5]]", "[3]", "["])
def test_a_bad_workload_is_refused(workload, lengths):
    workload.write_text(f'{{"prompt_tokens": 5, "lengths": {lengths}}}')
    with pytest.raises(InputError, match="must be JSON such as"):
        suites.select(f"step:{workload}", on_gpu=False)
    with pytest.raises(InputError, match="cannot read the workload"):
        suites.select(f"step:{workload}.json", on_gpu=False)


STAND_IN = """
import json, sys
from types import SimpleNamespace as Record
SamplingParams = Record
__version__ = "stand-in"
class LLM:
    def __init__(self, folder, **options):
        assert json.load(open(folder + "/config.json"))["architectures"] == ["Qwen3ForCausalLM"]
        assert not {"torch", "minite.support.build"} & sys.modules.keys()
    def reset_prefix_cache(self): pass
    def generate(self, prompts, limits, **_):
        print([(len(p["prompt_token_ids"]), one.max_tokens) for p, one in zip(prompts, limits)])
        return [Record(outputs=[Record(token_ids=[0] * one.max_tokens)]) for one in limits]
"""


def test_the_vllm_script_finds_the_package_of_its_own_name(workload, tmp_path):
    (tmp_path / "vllm.py").write_text(STAND_IN)
    script = Path(__file__).parents[2] / "benchmarks/vllm.py"
    command = [sys.executable, script, workload, "--repeats", "1"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    _, asked, result = output.decode().splitlines()
    assert asked == "[(5, 2), (5, 40), (5, 3), (5, 1)]" and json.loads(result)["vllm"] == "stand-in"


def test_gemm_rows_follow_the_recipes_activation_scale(device):
    recipes = ["nvfp4,rule=max", "nvfp4-tensor", "nvfp4,activation_outer=static"]
    options = [word for recipe in recipes for word in ("--recipe", recipe)]
    status, result = run(device, "bench", "gemm:3", "--repeats", "1", *options)
    rows = [row for row in result["rows"] if "+quantising" in row["name"]]
    errors = {row["ours_details"]["error"] for row in rows}
    assert status == 0 and len(errors) == len(recipes) and max(errors) < 0.2


@pytest.mark.parametrize("request_", ["gem", "gemm:0", "gemm:8x8", "step:1x2", "sampler:-1x4"])
def test_a_bad_name_or_size_is_refused(request_):
    with pytest.raises(InputError, match=r"Did you mean|a size for"):
        suites.select(request_, on_gpu=False)


def test_profile_accounts_for_a_step(device, tmp_path):
    trace = tmp_path / "trace.json"
    status, result = run(device, "profile", "step:2x2x8+2-6", "--trace", str(trace))
    assert status == 0 and json.loads(trace.read_text(), strict=False)["traceEvents"]
    assert {"gemm", "quantize", "attention", "head", "optimizer", "sync"} <= set(result["parts"])
    assert set(result["parts"]["gemm"]["phases"]) == {"rollout", "forward", "backward"}


def test_a_replayed_kernel_belongs_to_the_range_that_first_launched_it():
    def event(kind, name, start, length, **args):
        return {"ph": "X", "cat": kind, "name": name, "ts": start, "dur": length, "args": args}

    work = TraceReader().read(
        [
            event("cpu_op", "minite::gemm", 0, 10),
            event("cuda_runtime", "cudaLaunchKernel", 1, 1, correlation=1),
            event("kernel", "multiply", 20, 30, correlation=1),
            event("cuda_runtime", "cudaGraphLaunch", 15, 1, correlation=2),
            event("kernel", "multiply", 40, 30, correlation=2),
        ]
    )
    summary = summarize(work, seconds=80e-6, top=1)
    assert summary["parts"]["gemm"]["seconds"] == pytest.approx(50e-6)
    assert summary["idle"] == pytest.approx(30e-6)
