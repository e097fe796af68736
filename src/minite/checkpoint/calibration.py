"""The static input scales that other engines need for W4A4."""

from collections.abc import Callable

from minite.data.examples import DataOptions, load_prompts
from minite.model import Model
from minite.quant.recipe import Recipe
from minite.rollout.workload import Workload

_ANSWER_TOKENS = 32


def calibrate(
    load: Callable[[Recipe], Model], recipe: Recipe, data: DataOptions, prompts: int
) -> dict[str, float]:
    """Each layer's largest input, on the first prompts and the start of an answer to each."""
    examples = load_prompts(data)[:prompts]
    model = load(recipe.everywhere(activation_outer="static"))
    workload = Workload.of(examples, data, model, _ANSWER_TOKENS)
    rollouts = workload.sample(workload.calibrated(model))
    model.calibrate([[*rollout.prompt, *rollout.tokens] for rollout in rollouts])
    return model.input_amax
