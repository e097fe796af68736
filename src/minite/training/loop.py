"""GRPO: sample, score, update, sync."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from minite.distributed.launch import join_ranks
from minite.support.errors import InputError
from minite.training.config import TrainConfig
from minite.training.run import Run, open_run
from minite.training.signals import Stopped, StopSignals

_TO_FIT_ROLLOUT = "Lower rollout.cache_tokens or rollout.max_batch, or set recipe.kv_cache=fp8."
_TO_FIT_UPDATE = (
    "Lower micro_batch_tokens, or set model.recompute=true, model.keep_attention=false, "
    "optim.offload=true or optim.moments=int8."
)


def train(config: TrainConfig) -> dict[str, Any]:
    """Trains to `config.steps`, from the last checkpoint in `config.out` if there is one.

    Returns a summary. On Ctrl-C or SIGTERM it saves a checkpoint and raises KeyboardInterrupt.
    It raises CannotLearn if update after update is not finite. Under torchrun, every rank calls it.
    """
    with (
        join_ranks(config.device) as ranks,
        open_run(config, ranks) as run,
        StopSignals(ranks) as signals,
    ):
        try:
            _validate(run, signals)
            while run.progress.step < run.config.steps:
                _step(run, signals)
                run.journal.health.check(run.config.steps)
                if not run.journal.health.skipped_steps:  # Ruined weights must not oust good ones.
                    run.saver.save_if_due()
                _validate(run, signals)
            run.saver.save()
        except Stopped:
            run.saver.save()
            run.journal.say(f"stopped after step {run.progress.step}")
            raise
        run.saver.write_model()
        return run.journal.summary()


def _step(run: Run, signals: StopSignals) -> None:
    with _sampling(run, signals):
        experience = run.collector.collect(run.progress.position, run.progress.step)
    with _fitting("the update", _TO_FIT_UPDATE), _seeded(run), run.ranks.together():
        metrics = run.learner.update(experience.rollouts, run.journal.monitor.tail_threshold)
        metrics |= run.models.sync()
    run.progress.step += 1
    run.progress.position = experience.position
    run.journal.record_step(run.progress.step, experience, metrics, run.learner.gaps)


def _validate(run: Run, signals: StopSignals) -> None:
    with _sampling(run, signals):
        run.validation.run_if_due(run.progress.step)
    run.saver.keep_best(run.validation.scores())


@contextmanager
def _sampling(run: Run, signals: StopSignals) -> Iterator[None]:
    """Sampling and scoring leave the weights alone, so a signal or a fault there loses no step."""
    try:
        with signals.interruptible(), _fitting("sampling", _TO_FIT_ROLLOUT):
            yield
    except InputError:
        run.saver.save_after_fault()
        raise


@contextmanager
def _seeded(run: Run) -> Iterator[None]:
    """Stochastic rounding draws from torch's generator, which the caller gets back as it was."""
    device = run.ranks.device
    generator = torch.default_generator
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        generator = torch.cuda.default_generators[index]
    entropy = np.random.SeedSequence([run.config.seed, run.progress.step, run.ranks.rank])
    state = generator.get_state()
    generator.manual_seed(int(entropy.generate_state(1)[0]))
    try:
        yield
    finally:
        generator.set_state(state)


@contextmanager
def _fitting(phase: str, advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        cause = str(error).partition("\n")[0].partition(". GPU")[0]
        raise InputError(f"out of memory during {phase} ({cause}). {advice}") from error
