"""`minite bench` and `minite profile`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from minite.cli.common import Device, Json, print_json, print_table
from minite.support.errors import InputError

if TYPE_CHECKING:
    from minite.bench.workbench import Workbench

Shape = Annotated[
    str | None,
    Option(
        help="Random weights at a shape such as tiny, qwen3-0.6b or qwen3-8b. "
        "Default: qwen3-4b on a GPU, smollm2-135m on the CPU."
    ),
]
ModelPath = Annotated[str | None, Option(help="A real model, in place of --shape.")]
Recompute = Annotated[bool, Option(help="Recompute layers in the backward pass, on all sides.")]
MicroBatchTokens = Annotated[int, Option(min=1, help="Tokens in one forward and backward pass.")]

_KERNEL_NAME_CHARS = 110


def bench(
    benchmarks: Annotated[
        list[str],
        Argument(
            help="gemm, attention, sampler, learner, step, triage, linear, experts, moe or all. "
            "Sizes may follow a colon, as in "
            "gemm:8,8192 attention:8x2048,32x16384+1 sampler:8x256+1024,32x16384 learner:8x2048 "
            "step:16x8x256+128-1024. The size of a step or sampler may also be long-tail or "
            "FILE.json."
        ),
    ],
    shape: Shape = None,
    model: ModelPath = None,
    recipe: Annotated[
        list[str] | None, Option(help="May be repeated. Default: each benchmark's own list.")
    ] = None,
    baseline: Annotated[
        list[str] | None, Option(help="vendor, bf16, transformers or fp8; may be repeated.")
    ] = None,
    repeats: Annotated[int, Option(min=1, help="Timings of each side.")] = 3,
    recompute: Recompute = True,
    micro_batch_tokens: MicroBatchTokens = 16384,
    offload: Annotated[bool, Option("--offload", help="Optimiser state on the host.")] = False,
    each_gemm: Annotated[bool, Option("--each-gemm", help="Also time each GEMM alone.")] = False,
    device: Device = "auto",
    as_json: Json = False,
    lora_rank: Annotated[
        int, Option(min=0, max=256, help="For step: train adapters, on all sides.")
    ] = 0,
    memory: Annotated[
        float | None, Option(help="GiB of the GPU to stay within, as a smaller card would.")
    ] = None,
    keep_attention: Annotated[
        bool, Option("--keep-attention", help="With --recompute: keep attention's result.")
    ] = False,
) -> None:
    """Time kernels, sampling, updates or whole steps against the fastest BF16."""
    from minite.bench.suites import select
    from minite.bench.workbench import Workbench
    from minite.support.race import describe_failure

    workbench = Workbench.create(
        shape,
        model,
        device,
        recipes=recipe or (),
        baselines=baseline or (),
        repeats=repeats,
        recompute=recompute,
        micro_batch_tokens=micro_batch_tokens,
        offload=offload,
        each_gemm=each_gemm,
        lora_rank=lora_rank,
        memory_gib=memory,
        keep_attention=keep_attention,
    )
    cases = [case for request in benchmarks for case in select(request, workbench.on_gpu)]
    if lora_rank and (others := [c.name for c in cases if not c.name.startswith("step:")]):
        raise InputError(f"--lora-rank is for the benchmark step alone, not {others[0]}")
    stream = sys.stderr if as_json else sys.stdout
    setting = _print_setting(workbench, stream)
    print("name | speedup | ours | baseline", file=stream, flush=True)
    rows, failures = [], {}
    for case in cases:
        try:
            workbench.tidy()
            for row in case.run(workbench, *case.sizes):
                print(row, file=stream, flush=True)
                rows.append(row.to_dict())
        except (RuntimeError, MemoryError, ValueError) as error:
            if isinstance(error, ValueError) and len(cases) == 1:
                raise
            failures[case.name] = describe_failure(error)
            print(f"{case.name} | {failures[case.name]}", file=stream, flush=True)
    if as_json:
        print_json(setting | {"rows": rows, "failures": failures})
    if failures or any(row["speedup"] is None for row in rows):
        raise Exit(1)


def profile(
    work: Annotated[
        str,
        Argument(
            help="step, learner or decode. A size may follow a colon, as in "
            "step:16x8x256+32-256, learner:8x2048 or decode:32x16384."
        ),
    ] = "step",
    shape: Shape = None,
    model: ModelPath = None,
    recipe: str = "nvfp4",
    trace: Annotated[Path, Option(help="Where the Chrome trace goes.")] = Path("trace.json"),
    top: Annotated[int, Option(min=0, help="How many kernels to list.")] = 20,
    recompute: Recompute = True,
    micro_batch_tokens: MicroBatchTokens = 16384,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Show where the time of a step, an update or 32 decode steps goes."""
    from minite.bench import profiling
    from minite.bench.rows import format_seconds
    from minite.bench.workbench import Workbench

    settings = {"recompute": recompute, "micro_batch_tokens": micro_batch_tokens}
    workbench = Workbench.create(shape, model, device, recipes=[recipe], **settings)
    result = profiling.profile(workbench, work, recipe, trace, top)
    setting = _print_setting(workbench, sys.stderr if as_json else sys.stdout)
    if as_json:
        print_json(setting | result)
        return

    def cells(seconds: float) -> list[str]:
        return [f"{seconds / result['seconds']:.1%}", format_seconds(seconds)]

    def by_phase(phases: dict[str, float]) -> str:
        return ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in phases.items())

    print(f"{result['name']} took {format_seconds(result['seconds'])}; the trace is in {trace}\n")
    parts = [[n, *cells(p["seconds"]), by_phase(p["phases"])] for n, p in result["parts"].items()]
    print_table(["part", "share", "time", "phases"], [*parts, ["idle", *cells(result["idle"]), ""]])
    print()
    print_table(
        ["share", "time", "count", "mean", "part", "kernel"],
        (
            [
                *cells(kernel["count"] * kernel["mean"]),
                kernel["count"],
                format_seconds(kernel["mean"]),
                kernel["part"],
                kernel["name"][:_KERNEL_NAME_CHARS],
            ]
            for kernel in result["kernels"]
        ),
    )


def _print_setting(workbench: "Workbench", stream: Any) -> dict[str, Any]:
    setting = workbench.describe()
    print("; ".join(f"{key}: {value}" for key, value in setting.items()), file=stream)
    return setting
