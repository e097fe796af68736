"""GRPO: sample, score, update, sync."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from minite.distributed.launch import join_ranks
from minite.support.errors import InputError
from minite.training.config import TrainConfig
from minite.training.run import Run, open_run
from minite.training.signals import Stopped, StopSignals

_TO_FIT_ROLLOUT = "Lower rollout.cache_tokens or rollout.max_batch, or set recipe.kv_cache=fp8."
_TO_FIT_UPDATE = "Lower micro_batch_tokens, or set model.recompute=true or optim.offload=true."


def train(config: TrainConfig) -> dict[str, Any]:
    """Trains to `config.steps`, from the last checkpoint in `config.out` if there is one.

    Returns a summary. On Ctrl-C or SIGTERM it saves a checkpoint and raises KeyboardInterrupt.
    Under torchrun, every rank calls it.
    """
    with (
        join_ranks(config.device) as ranks,
        open_run(config, ranks) as run,
        StopSignals(ranks) as signals,
    ):
        try:
            while run.progress.step < run.config.steps:
                _step(run, signals)
                run.saver.save_if_due()
            run.saver.save()
            with signals.interruptible(), _fitting("sampling", _TO_FIT_ROLLOUT):
                run.validation.run_if_due(run.progress.step)
        except Stopped:
            run.saver.save()
            run.journal.say(f"stopped after step {run.progress.step}")
            raise
        run.saver.write_model()
        return run.journal.summary()


def _step(run: Run, signals: StopSignals) -> None:
    try:
        with signals.interruptible(), _fitting("sampling", _TO_FIT_ROLLOUT):
            run.validation.run_if_due(run.progress.step)
            experience = run.collector.collect(run.progress.position, run.progress.step)
    except InputError:
        run.saver.save_after_fault()
        raise
    with _fitting("the update", _TO_FIT_UPDATE):
        metrics = run.learner.update(experience.rollouts, run.journal.monitor.tail_threshold)
        metrics |= run.models.sync()
    run.progress.step += 1
    run.progress.position = experience.position
    run.journal.record_step(run.progress.step, experience, metrics, run.learner.gaps)


@contextmanager
def _fitting(phase: str, advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        cause = str(error).partition("\n")[0].partition(". GPU")[0]
        raise InputError(f"out of memory during {phase} ({cause}). {advice}") from error
