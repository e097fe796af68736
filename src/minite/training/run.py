"""Sets a run up, cheapest checks first, and resumes it if its folder has a checkpoint."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from minite.data.examples import Example, fingerprint, load_examples
from minite.data.prompts import Prompts, load_tokenizer
from minite.distributed.ranks import Ranks
from minite.rewards import Answer, Reward
from minite.runs.folder import RunFolder
from minite.runs.shared_folder import FollowedFolder, check_shared
from minite.runs.sources import Source
from minite.support.settings import flatten
from minite.training.config import TrainConfig
from minite.training.defaults import fill_defaults
from minite.training.journal import Journal
from minite.training.learner import Learner
from minite.training.models import Models
from minite.training.resume import check_folder
from minite.training.rollouts import Collector
from minite.training.saving import Progress, Saver
from minite.training.trackers import open_trackers, require_wandb
from minite.training.validation import Validation

_CALIBRATION_PROMPTS = 64


@dataclass(frozen=True)
class Run:
    """The parts that the loop works with."""

    config: TrainConfig
    progress: Progress
    models: Models
    collector: Collector
    learner: Learner
    validation: Validation
    saver: Saver
    journal: Journal


@contextmanager
def open_run(config: TrainConfig, ranks: Ranks) -> Iterator[Run]:
    """Leaving it ends the folder's lock, the reward and the logs."""
    with ExitStack() as resources:
        yield _set_up(config, ranks, resources)


def _set_up(config: TrainConfig, ranks: Ranks, resources: ExitStack) -> Run:
    config.recipes()
    path = config.model.path
    model_path = Source.find(path).folder if Path(path).expanduser().is_dir() else path
    if config.log.wandb:
        require_wandb()
    reward = resources.enter_context(_open_reward(config))
    examples, held_out = _load_data(config, reward)

    folder = (RunFolder if ranks.leads else FollowedFolder)(config.out)
    resources.enter_context(folder.locked())
    check_shared(folder, ranks)
    config = fill_defaults(config, folder, len(examples))
    manifest, notes = check_folder(config, folder, fingerprint(examples), ranks)

    models = Models(config, model_path, ranks)
    tokenizer = load_tokenizer(models.policy.folder)
    limits = models.policy.config.max_positions, config.rollout.max_new_tokens
    prompts = Prompts(examples, tokenizer, config.data, *limits)
    held_out_data = replace(config.data, path=config.eval.path or config.data.path)
    held_out_prompts = Prompts(held_out, tokenizer, held_out_data, *limits) if held_out else None
    collector = Collector(config, models.sampler, prompts, reward, ranks)
    learner = _make_learner(config, models, ranks)

    # Before any checkpoint is read, so that a resumed run gets the same scales.
    models.calibrate(map(prompts.encode, examples[:_CALIBRATION_PROMPTS]))
    saver = Saver(config, folder, models.policy, learner.optimizer, ranks)
    if resumed := saver.restore():
        models.sync()
    step = saver.progress.step

    folder.write_manifest(manifest)
    folder.rewind_logs(step if resumed else -1)
    ranks.wait()  # Each rank's journal reads the logs as rank 0 has left them.
    tracks = (
        open_trackers(config.log, folder.path, manifest, step, resources) if ranks.leads else []
    )
    journal = Journal(config, folder, prompts, tracks, models.aligned, quiet=not ranks.leads)
    journal.say("\n".join([models.policy.describe(), *notes]))
    journal.show_progress(resources)
    ranks.take_metrics()  # Setting up is no part of the first step.
    validation = Validation(config, held_out_prompts, collector, journal)
    return Run(config, saver.progress, models, collector, learner, validation, saver, journal)


def _make_learner(config: TrainConfig, models: Models, ranks: Ranks) -> Learner:
    total_steps = config.optim.total_steps or max(config.steps * config.updates_per_rollout, 1)
    fixed_length = config.loss.fixed_length or config.rollout.max_new_tokens
    return Learner(
        models.policy,
        replace(config.optim, total_steps=total_steps),
        replace(config.loss, fixed_length=fixed_length),
        micro_batch_tokens=config.micro_batch_tokens,
        temperature=config.rollout.temperature,
        aligned=models.aligned,
        updates_per_rollout=config.updates_per_rollout,
        later_updates=config.later_updates or "ratio",
        reference=models.reference,
        kl_weight=config.kl_weight,
        ranks=ranks,
    )


def _open_reward(config: TrainConfig) -> Reward:
    return Reward(
        config.reward,
        config.reward_time_limit,
        {key.replace(".", "_"): value for key, value in flatten(asdict(config))},
        weights=config.reward_weights,
        workers=config.reward_workers,
        retries=config.reward_retries,
    )


def _load_data(config: TrainConfig, reward: Reward) -> tuple[list[Example], list[Example]]:
    """The training and the validation examples. One group's worth tries the reward out."""
    needs = {"need_labels": reward.needs_labels, "keep_records": reward.needs_records}
    examples = load_examples(config.data, **needs)
    if not reward.is_built_in:
        reward([Answer(examples[0], examples[0].label or "0", [0], [0])] * config.rollout.n)
    if not config.eval.path:
        return examples, []
    validation = replace(config.data, path=config.eval.path, split=config.eval.split or "test")
    return examples, load_examples(validation, **needs)[: config.eval.limit]
