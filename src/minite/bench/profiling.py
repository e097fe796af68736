"""`minite profile`: runs some work under torch's profiler."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from minite.bench import learning, sampling, workloads
from minite.bench.clocks import Call
from minite.bench.suites import DECODE_FORM, STEP_FORM, UPDATE_FORM, read_size
from minite.bench.trace import TraceReader, Work, summarize
from minite.bench.workbench import Workbench
from minite.support.clock import seconds_for
from minite.support.errors import InputError, suggest

# Each gives a warm-up, which returns the work to profile.
Subject = Callable[..., Callable[[], Call]]


def _step(bench: Workbench, recipe: str, *sizes: int) -> Callable[[], Call]:
    run = learning.Step(bench, workloads.uniform(*sizes)).prepare(recipe)

    def warm_up() -> Call:
        run(True)
        return partial(run, False)

    return warm_up


def _learner(bench: Workbench, recipe: str, batch: int, length: int) -> Callable[[], Call]:
    rollouts = learning.fixed_rollouts(bench.random_tokens(batch, length + 1), bench)
    learner = learning.make_learner(bench, bench.model(recipe), learning.make_optimizer(bench))
    run = partial(learning.update_and_sync, learner, rollouts)
    run()
    return lambda: run


def _decode(bench: Workbench, recipe: str, batch: int, context: int) -> Callable[[], Call]:
    sampler = sampling.decode_sampler(bench.model(recipe), batch, context)
    return partial(sampler.stage_decode, batch, context, sampling.DECODE_STEPS)


_SUBJECTS: dict[str, tuple[Subject, str, str, str]] = {
    "step": (_step, STEP_FORM, "16x8x256+32-256", "2x4x32+8-32"),
    "learner": (_learner, UPDATE_FORM, "8x2048", "8x128"),
    "decode": (_decode, DECODE_FORM, "8x1024", "16x128"),
}


def profile(bench: Workbench, request: str, recipe: str, trace: Path, top: int) -> dict[str, Any]:
    """Profiles "name" or "name:size", and leaves the Chrome trace at `trace`."""
    name, _, size = request.partition(":")
    if name not in _SUBJECTS:
        raise InputError(f"cannot profile '{name}'. {suggest(name, _SUBJECTS)}")
    subject, form, on_gpu, on_cpu = _SUBJECTS[name]
    size = size or (on_gpu if bench.on_gpu else on_cpu)
    numbers = read_size(form, size)
    if numbers is None:
        raise InputError(f"a size for {name} is {form}, as in {name}:{on_gpu}; got '{size}'")
    trace.touch()  # The profiler only logs a path that it cannot write.

    reader = TraceReader()
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if bench.on_gpu else [])]

    def read(recording: torch.profiler.profile) -> list[Work]:
        recording.export_chrome_trace(str(trace))
        return reader.read(json.loads(trace.read_bytes(), strict=False)["traceEvents"])

    warm_up = subject(bench, recipe, *numbers)
    with torch.profiler.profile(activities=activities) as recording:
        run = warm_up()
    if bench.on_gpu:
        read(recording)
    with torch.profiler.profile(activities=activities) as recording:
        seconds = seconds_for(run, bench.device)
    summary = summarize(read(recording), seconds, top)
    return {"name": f"{name} {size}", "recipe": recipe, "trace": str(trace)} | summary
