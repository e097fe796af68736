"""Notices a run that is not learning, and says what is the likely cause."""

from typing import Any

FLAT_STEPS = 20
SKIPPED_STEPS = 5

_OVERFLOW = "Lower optim.lr, and look for huge rewards or weights of loss terms."
_BROKEN_MODEL = (
    "The model's log-probs are not finite: its weights are damaged, or an earlier update ruined "
    "them. Check model.path, or go back to an earlier checkpoint with a lower optim.lr."
)


class CannotLearn(RuntimeError):
    """The run is stopped, since going on would only spend time."""


class Health:
    """Its state follows from the metrics alone, so a resumed run shows it the old ones again."""

    def __init__(self, masks_truncated: bool = False) -> None:
        self._masks_truncated = masks_truncated
        self.skipped_steps = 0
        """How many of the latest steps in a row had all their updates skipped as not finite."""
        self._flat_steps = 0
        self._last: dict[str, Any] = {}

    def observe(self, metrics: dict[str, Any]) -> list[str]:
        """Takes a step's metrics as they are logged, and returns warnings."""
        self._last = metrics
        is_finite = metrics["grad_norm"] is not None
        self.skipped_steps = 0 if is_finite or metrics["updated"] else self.skipped_steps + 1
        is_flat = metrics.get("zero_advantage_share") == 1 and "teacher_kl" not in metrics
        self._flat_steps = self._flat_steps + 1 if is_flat else 0
        warnings = []
        if not is_finite:
            warnings.append(
                "the loss or its gradient was not finite, so the update was skipped. "
                + self._why_not_finite()
            )
        if metrics.get("truncated_share") == 1 and self._masks_truncated:
            warnings.append(
                "every answer was cut off, so loss.mask_truncated leaves nothing to learn from. "
                "Raise rollout.max_new_tokens."
            )
        if self._flat_steps and self._flat_steps % FLAT_STEPS == 0:
            warnings.append(
                f"for {self._flat_steps} steps all answers to each prompt have had equal rewards, "
                f"so there is nothing to learn from. {self._why_flat()}"
            )
        return warnings

    def check(self, num_steps: int) -> None:
        """Raises after several skipped steps in a row, or after all of a shorter run's."""
        if self.skipped_steps >= min(SKIPPED_STEPS, num_steps):
            raise CannotLearn(
                f"every update of the last {self.skipped_steps} steps was skipped as not finite. "
                + self._why_not_finite()
            )

    def _why_not_finite(self) -> str:
        is_broken = None in (self._last.get("gap_max_abs", 0), self._last.get("entropy", 0))
        return _BROKEN_MODEL if is_broken else _OVERFLOW

    def _why_flat(self) -> str:
        reward = self._last["reward"]
        if reward is None:
            return "The reward scores no answer: see whether it returns None or times out."
        if self._last["entropy"] is not None and self._last["entropy"] < 0.01:
            return "The answers hardly vary: raise rollout.temperature, or lower optim.lr."
        if reward == 0 and self._last["truncated_share"] > 0.9:
            return "Nearly all answers are cut off: raise rollout.max_new_tokens."
        return (
            f"The mean reward is {reward:.3g}: the prompts are too easy or too hard, or the reward "
            "misreads the answers or the labels. Read some in samples.jsonl."
        )
