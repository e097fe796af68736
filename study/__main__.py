"""Runs arms x seeds in parallel, then writes report.md and curves.svg. Run it again to resume.

python -m study sums runs/sums    # a small Qwen3 that is trained on the spot, for a GPU
python -m study demo runs/study   # the demo's model and task
"""

import argparse
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

_PRELOADED = ["torch", "torch._dynamo", "transformers.models.auto.tokenization_auto"]


class Jobs:
    """Runs each distinct call once, in a pool of processes."""

    def __init__(self, pool: ProcessPoolExecutor) -> None:
        self._pool = pool
        self._futures: dict[tuple[Any, ...], Future[Any]] = {}
        self._lock = threading.Lock()

    def __call__(self, job: Callable[..., Any], *arguments: Any) -> Future[Any]:
        with self._lock:
            key = (job.__name__, *arguments)
            if key not in self._futures:
                self._futures[key] = self._pool.submit(job, *arguments)
            return self._futures[key]


def run_arm(study: Any, jobs: Jobs, arm: Any) -> None:
    from study.jobs import TUNING_SEED

    setting = study.setting
    jobs(study.base, arm.start.model).result()
    runs = [jobs(study.untrained, arm.start.model)]
    jobs(study.start, arm.start).result()
    rate = setting.rates[0]
    if len(setting.rates) > 1:
        trials = [jobs(study.run, arm, "tuning", lr, TUNING_SEED) for lr in setting.rates]
        rate = max((trial.result() for trial in trials), key=lambda r: r["scores"]["own"])["lr"]
    runs += [jobs(study.run, arm, "final", rate, seed) for seed in range(setting.seeds)]
    for run in runs:
        run.result()


def run_long(study: Any, jobs: Jobs, arm: Any) -> None:
    jobs(study.base, arm.start.model).result()
    jobs(study.run, arm, "long", study.setting.rates[0], 0).result()


def main() -> int:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("setting", choices=["sums", "demo"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--arm", action="append", help="only this one, or 'long'; may be repeated")
    parser.add_argument("--workers", type=int, default=cores)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--report", action="store_true", help="only report what has run so far")
    args = parser.parse_args()
    if args.workers < 1:
        parser.error("--workers must be at least 1")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // args.workers)))

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with ProcessPoolExecutor(args.workers, context) as pool:
        from study.jobs import Study
        from study.report import write_report
        from study.settings import SETTINGS

        setting = SETTINGS[args.setting]
        study, jobs = Study(setting, args.out.resolve(), args.device), Jobs(pool)
        tasks = {arm.name: (run_arm, arm) for arm in setting.arms}
        if setting.long_steps:
            tasks = {"long": (run_long, tasks["nvfp4"][1])} | tasks
        if unknown := set(args.arm or ()) - tasks.keys():
            parser.error(f"unknown arm '{unknown.pop()}'. Choose from: {'; '.join(tasks)}")
        chosen = [] if args.report else [tasks[name] for name in args.arm or tasks]
        study.write_data()
        # Only some arms are open at a time, so that a study that is cut short has whole arms.
        with ThreadPoolExecutor(args.workers // 2 + 2) as threads:
            outcomes = [threads.submit(task, study, jobs, arm) for task, arm in chosen]
    errors = {error for outcome in outcomes if (error := outcome.exception())}
    for error in errors:
        traceback.print_exception(error)
    print(write_report(setting, study.folder))
    return int(bool(errors))


if __name__ == "__main__":
    sys.exit(main())
