"""The benchmarks by name, and the sizes that each runs unless told otherwise."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from minite.bench import attention, gemm, layers, learning, sampling, turns, workloads
from minite.bench.rows import Row
from minite.support.errors import InputError, suggest


class Suite(NamedTuple):
    forms: dict[str, Callable[..., Iterator[Row]]]
    """Each capital word stands for a number."""
    on_gpu: str
    on_cpu: str


class Case(NamedTuple):
    name: str
    run: Callable[..., Iterator[Row]]
    sizes: list[int] | list[str]


STEP_FORM = "PROMPTSxANSWERSxPROMPT+SHORTEST-LONGEST"
DECODE_FORM = "BATCHxCONTEXT"
UPDATE_FORM = "BATCHxLENGTH"
SUITES = {
    "gemm": Suite({"ROWS": gemm.layer}, "8,64,8192", "1,512"),
    "attention": Suite(
        {"BATCHxLENGTH": attention.forward, "BATCHxCONTEXT+1": attention.decode},
        "8x2048,1x16384,32x2048+1,32x16384+1",
        "1x1024,16x1024+1",
    ),
    "sampler": Suite(
        {"BATCHxPROMPT+NEW": sampling.generate, DECODE_FORM: sampling.decode},
        "8x768,32x16384,8x256+1024,64x256+2048",
        "1x32+128,16x32+128",
    ),
    "turns": Suite({"BATCHxTURNSxGIVEN+SAMPLED": turns.episodes}, "64x8x256+256", "4x4x32+16"),
    "learner": Suite({UPDATE_FORM: learning.update}, "8x2048,1x16384,1x20480", "8x128"),
    "step": Suite({STEP_FORM: learning.step}, "long-tail,16x8x256+128-1024", "2x4x32+8-32"),
    "triage": Suite({STEP_FORM: learning.triage}, "1x16x128+512-3584", "1x12x4+16-64"),
    "linear": Suite({"ROWS": layers.linear}, "8192", "512"),
    "experts": Suite({"TOKENS": layers.experts}, "32,16384", "32"),
    "moe": Suite({"TOKENS": layers.moe}, "16384", "256"),
}
_ON_WORKLOADS = {"sampler": sampling.rollout, "step": learning.workload_step}
_ONLY_BY_NAME = ("triage", "experts", "moe")


def read_size(form: str, size: str) -> list[int] | None:
    """The numbers in `size`, if it has the form."""
    match = re.fullmatch(re.sub("[A-Z]+", "([1-9][0-9]{0,6})", re.escape(form)), size)
    return [int(number) for number in match.groups()] if match else None


def select(request: str, on_gpu: bool) -> list[Case]:
    """The benchmarks and sizes that "all", "name" or "name:size,size" stands for."""
    if request == "all":
        return [
            case for name in SUITES if name not in _ONLY_BY_NAME for case in select(name, on_gpu)
        ]
    name, _, sizes = request.partition(":")
    if name not in SUITES:
        raise InputError(f"unknown benchmark '{name}'. {suggest(name, [*SUITES, 'all'])}")
    suite = SUITES[name]
    cases = []
    for size in (sizes or (suite.on_gpu if on_gpu else suite.on_cpu)).split(","):
        if name in _ON_WORKLOADS and (size == workloads.LONG_TAIL or size.endswith(".json")):
            workloads.find(size)  # A bad file is refused before anything is timed.
            cases.append(Case(f"{name}:{size}", _ON_WORKLOADS[name], [size]))
            continue
        readings = ((run, read_size(form, size)) for form, run in suite.forms.items())
        found = [Case(f"{name}:{size}", run, numbers) for run, numbers in readings if numbers]
        if not found:
            raise InputError(
                f"a size for {name} is {' or '.join(suite.forms)} with positive numbers, "
                f"as in {name}:{suite.on_gpu}; got '{size}'"
            )
        cases += found
    return cases
