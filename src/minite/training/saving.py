"""What a run saves, and when: the masters, the optimiser's moments and its progress."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from minite.distributed.ranks import Ranks
from minite.optim import ClippedAdamW
from minite.runs.checkpoints import Saved, find_checkpoints
from minite.runs.folder import RunFolder
from minite.runs.holds import discard_unless_held
from minite.runs.model_state import load_model_state, load_moments, moments_of, save_model_state
from minite.runs.shared_folder import replacing_together
from minite.support.atomic import replacing
from minite.training.config import TrainConfig
from minite.training.models import Models


@dataclass
class Progress:
    """Data order and random draws are functions of these and the seed, so they need no state."""

    step: int = 0
    position: int = 0
    """How many prompts have been drawn."""


@dataclass
class Saver:
    """All ranks make the same calls."""

    config: TrainConfig
    folder: RunFolder
    manifest: dict[str, Any]
    models: Models
    optimizer: ClippedAdamW
    ranks: Ranks
    progress: Progress = field(default_factory=Progress)

    def restore(self, saved: Saved) -> None:
        values, policy = saved.values, self.models.policy
        self.progress.step, self.progress.position = values["step"], values["position"]
        self.optimizer.num_updates = values["updates"]
        load_model_state(saved, policy, {}, self.ranks)
        load_moments(saved, policy, self.optimizer, self.ranks)
        self.models.restore_scales(values.get("input_amax", {}))
        self.models.sync()

    def save_if_due(self) -> None:
        step, every = self.progress.step, self.config.save_every
        if step == self.config.steps or (every and step % every == 0):
            self.save()

    def save(self) -> None:
        if self.config.keep_checkpoints:
            self._write_checkpoint()
            self._prune()

    def save_after_fault(self) -> None:
        """Keeps the steps so far, unless the other ranks would have to take part."""
        if self.progress.step and not self.ranks.joined:
            self.save()

    def keep_best(self, scores: dict[int, float]) -> None:
        """Points `best` at the step with the highest score, of this one and those still on disk."""
        if self.progress.step not in scores:
            return
        kept = [s for s in scores if s == self.progress.step or self._checkpoint(s).exists()]
        best = self.ranks.gather(max(kept, key=scores.__getitem__))[0]
        if best == self.progress.step:
            self._write_checkpoint()
        if self.ranks.leads:
            with replacing(self.folder.best) as link:
                link.symlink_to(self._checkpoint(best).relative_to(self.folder.path))
        self._prune()

    def write_model(self) -> None:
        with replacing_together(self.folder.model, self.ranks) as draft:
            if not self.models.policy.lora:
                self.models.policy.save_pretrained(draft)
            elif self.ranks.leads:
                self.models.policy.save_adapter(draft)
        self.folder.write_manifest(self.manifest | {"ended": True})

    def _checkpoint(self, step: int) -> Path:
        return self.folder.checkpoints / f"step-{step:06d}"

    def _write_checkpoint(self) -> None:
        target, policy = self._checkpoint(self.progress.step), self.models.policy
        if self.ranks.gather(target.exists())[0]:
            return
        self.folder.flush_logs()
        values = asdict(self.progress) | {"updates": self.optimizer.num_updates}
        values["input_amax"] = self.models.scales()
        moments = moments_of(policy, self.optimizer, self.ranks)
        save_model_state(target, policy, moments, values, self.ranks)

    def _prune(self) -> None:
        newest_first = find_checkpoints(self.folder)[::-1] if self.ranks.leads else []
        for old in newest_first[self.config.keep_checkpoints :]:
            if old.resolve() != self.folder.best.resolve():
                discard_unless_held(old)
