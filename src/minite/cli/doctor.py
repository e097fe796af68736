"""`minite doctor`."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Exit, Option

from minite.cli.common import Device, Json, print_json, print_table
from minite.cli.plan import print_plan
from minite.support.errors import InputError


def doctor(
    settings: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="With --plan, as for train.")
    ] = None,
    recipe: Annotated[
        list[str] | None, Option(help="May be repeated. Default: every named recipe.")
    ] = None,
    speed: Annotated[
        bool, Option("--speed", help="Also time a layer's GEMMs against BF16.")
    ] = False,
    plan: Annotated[
        str | None, Option(metavar="CONFIG", help="Instead, estimate a run's memory and traffic.")
    ] = None,
    gpus: Annotated[int, Option(min=1, max=2**20, help="With --plan.")] = 1,
    memory: Annotated[
        float | None, Option(metavar="GIB", help="Of each GPU. Default: this machine's.")
    ] = None,
    prompt_tokens: Annotated[
        int | None, Option(min=1, max=2**31, help="With --plan. Default: 256.")
    ] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Show the machine and each recipe's back end, and check values and gap.

    Exits with 1 if a check fails, or if the planned run does not fit.
    """
    if plan is not None:
        fits = print_plan([plan, *(settings or [])], gpus, memory, prompt_tokens, as_json)
        raise Exit(int(not fits))
    if settings or gpus > 1 or memory is not None or prompt_tokens:
        raise InputError("settings, --gpus, --memory and --prompt-tokens need --plan CONFIG")

    from minite._native import resolve_device
    from minite.doctor.checks import check_recipe
    from minite.doctor.machine import describe_backends, describe_machine
    from minite.quant.recipe import Recipe

    # No check has a backward pass, so by default none asks for one that some cards refuse.
    named = [Recipe.named(name).replace(backward="bf16") for name in Recipe.names()]
    recipes = [Recipe.resolve(text) for text in recipe] if recipe else named
    place = resolve_device(device)
    machine, backends = describe_machine(place), describe_backends(place)
    if not as_json:  # First, so that a refusal or a crash below has its context.
        print("\n".join(f"{key.replace('_', ' ')}: {value}" for key, value in machine.items()))
        print()
        print_table(["back end", "runs W4A4 on"], backends.items())
        print(flush=True)
    checks = [check_recipe(each, place) for each in recipes]
    # `auto` passes over a back end that fails its own check, but its owner should hear of it.
    passed = all(check.passed for check in checks) and not any(
        "self-check failed" in state for state in backends.values()
    )
    timings = _time_gemms(device, recipe or ["nvfp4"]) if speed else []
    if as_json:
        results = [asdict(check) | {"passed": check.passed} for check in checks]
        rows = [row.to_dict() for row in timings]
        print_json(
            machine | {"backends": backends, "recipes": results, "speed": rows, "passed": passed}
        )
    else:
        _print_checks(checks)
        if timings:
            print("\nname | speedup | ours | baseline", *timings, sep="\n")
        print("\nall checks passed" if passed else "\na check FAILED")
    raise Exit(int(not passed))


def _print_checks(checks: list[Any]) -> None:
    def verdict(check: Any) -> str:
        if not check.passed:
            return "FAILED"
        return "ok" if check.zero_gap else "ok (it does not promise zero gap)"

    print_table(
        ["recipe", "back end", "units", "value error", "gap", "result"],
        ([c.recipe, c.backend, c.units, c.value_error, c.gap, verdict(c)] for c in checks),
    )


def _time_gemms(device: str, recipes: list[str]) -> list[Any]:
    from minite.bench.suites import select
    from minite.bench.workbench import Workbench

    workbench = Workbench.create(None, None, device, recipes=recipes)
    cases = select("gemm", workbench.on_gpu)
    return [row for case in cases for row in case.run(workbench, *case.sizes)]
