"""What a run saves, and when: the masters, the optimiser's moments and its progress."""

from dataclasses import asdict, dataclass, field

from minite.distributed.ranks import Ranks
from minite.model import Model
from minite.optim import ClippedAdamW
from minite.runs.checkpoints import Saved, Tensors, find_checkpoints
from minite.runs.folder import RunFolder
from minite.runs.model_state import load_model_state, moments_of, save_model_state
from minite.runs.shared_folder import replacing_together
from minite.support.atomic import discard
from minite.support.errors import InputError
from minite.training.config import TrainConfig


@dataclass
class Progress:
    """Data order and random draws are functions of these and the seed, so they need no state."""

    step: int = 0
    position: int = 0
    """How many prompts have been drawn."""


@dataclass
class Saver:
    config: TrainConfig
    folder: RunFolder
    model: Model
    optimizer: ClippedAdamW
    ranks: Ranks
    progress: Progress = field(default_factory=Progress)

    def restore(self) -> bool:
        """Loads the last checkpoint, if there is one. The caller syncs the model afterwards."""
        checkpoints = find_checkpoints(self.folder)
        if not checkpoints:
            return False
        saved = Saved(checkpoints[-1])
        saved.verify(self.ranks)
        values = saved.values
        self.progress.step, self.progress.position = values["step"], values["position"]
        if self.progress.step > self.config.steps:
            raise InputError(
                f"the run in {self.folder.path} is at step {self.progress.step}, past "
                f"steps={self.config.steps}. Raise steps, or choose another out."
            )
        self.optimizer.num_updates = values["updates"]
        load_model_state(saved, self.model, self._moments(), self.ranks)
        return True

    def save_if_due(self) -> None:
        if self.config.save_every and self.progress.step % self.config.save_every == 0:
            self.save()

    def save(self) -> None:
        if not (keep := self.config.keep_checkpoints):
            return
        target = self.folder.checkpoints / f"step-{self.progress.step:06d}"
        if not self.ranks.gather(target.exists())[0]:
            self.folder.flush_logs()
            values = asdict(self.progress) | {"updates": self.optimizer.num_updates}
            save_model_state(target, self.model, self._moments(), values, self.ranks)
        for old in find_checkpoints(self.folder)[:-keep] if self.ranks.leads else []:
            discard(old)

    def save_after_fault(self) -> None:
        """Keeps the steps so far, unless the other ranks would have to take part."""
        if self.progress.step and not self.ranks.joined:
            self.save()

    def write_model(self) -> None:
        with replacing_together(self.folder.model, self.ranks) as draft:
            self.model.save_pretrained(draft)

    def _moments(self) -> Tensors:
        return moments_of(self.model, self.optimizer, self.ranks)
