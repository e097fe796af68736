"""`minite sensitivity`: what each GEMM costs in KL, and a recipe that spares the worst."""

from collections.abc import Sequence
from functools import partial

from minite.engine.sampler import Sampler
from minite.model import Model
from minite.model.divergence import Text, divergence, logits_of
from minite.model.layouts import layer_of
from minite.ptq.sparing import FALLBACKS, Gemm, candidates, check_fallback, sparing, within_budget
from minite.quant.recipe import Recipe
from minite.support.clock import seconds_for
from minite.support.errors import InputError
from minite.support.race import Trial, race

_TIMED_BATCH, _TIMED_CONTEXT, _TIMED_STEPS, _TIMINGS = 16, 64, 8, 5


class Sensitivity:
    """Measures on `text`. `exact` is the model in BF16."""

    def __init__(self, exact: Model, recipe: Recipe, fallback: str, text: Text) -> None:
        check_fallback(fallback)
        self._exact, self._recipe, self._fallback, self._text = exact, recipe, fallback, text
        self._gemms = candidates(exact.config)
        policies = {p: recipe.policy_for(layer_of(c.weights[0])) for p, c in self._gemms.items()}
        self._policies = {p: one for p, one in policies.items() if one["weights"] != "bf16"}
        self.patterns = list(self._policies)
        """Of the GEMMs that the recipe quantises."""
        if not self.patterns:
            raise InputError(f"the recipe {recipe} quantises nothing")
        self._wanted = list(logits_of(exact, text))

    def measure(self, pattern: str) -> Gemm:
        def kl_with(policy: dict[str, str]) -> float:
            if policy["weights"] == "bf16":
                return 0.0
            model = self._model(Recipe.named("bf16").replace(overrides={pattern: policy}))
            return divergence(self._wanted, logits_of(model, self._text))

        policy = self._policies[pattern]
        kl, left = kl_with(policy), kl_with(policy | FALLBACKS[self._fallback])
        return Gemm(pattern, self._gemms[pattern].flops_share, kl, kl - left)

    def choose(
        self, gemms: Sequence[Gemm], flops_share: float, slowdown: float | None = None
    ) -> tuple[list[Gemm], float]:
        """Those that gain most for their FLOPs within both limits, and their measured slowdown."""
        while True:
            chosen = within_budget(gemms, flops_share)
            cost = self._slowdown(self.sparing(chosen)) if chosen else 0.0
            if slowdown is None or cost <= slowdown:
                return chosen, cost
            flops_share = sum(g.flops_share for g in chosen) * min(0.9, slowdown / cost)

    def sparing(self, gemms: Sequence[Gemm]) -> Recipe:
        return sparing(self._recipe, gemms, self._fallback)

    def kl_of(self, recipe: Recipe, text: Text) -> float:
        return divergence(logits_of(self._exact, text), logits_of(self._model(recipe), text))

    def _slowdown(self, recipe: Recipe) -> float:
        """How much longer a decode step takes than under the first recipe, as a share."""
        context = min(_TIMED_CONTEXT, self._exact.config.max_positions // 2)

        def trial(sampler: Sampler) -> Trial:
            steps = sampler.stage_decode(_TIMED_BATCH, context, _TIMED_STEPS)
            return Trial(seconds_for(steps, self._exact.device))

        recipes = {"before": self._recipe, "after": recipe}
        sides = {name: partial(trial, Sampler(self._model(r))) for name, r in recipes.items()}
        timings, _ = race(sides, [], _TIMINGS)
        before, after = (timing.median for timing in timings)
        if before is None or after is None:
            raise InputError(f"cannot time decoding: {timings[0].failure or timings[1].failure}")
        return after.seconds / before.seconds - 1

    def _model(self, recipe: Recipe) -> Model:
        model = self._exact.with_recipe(recipe)
        if model.needs_calibration:
            model.calibrate(self._text.sequences())
        return model
