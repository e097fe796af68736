"""The checks of `minite verify` that run the models: logits, and the size of each layer's input."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache

import torch

from minite.checkpoint.causes import Fault
from minite.engine.sampler import Sampler
from minite.model import Model, parameter_shapes
from minite.model.divergence import Text, divergence
from minite.model.layouts import INPUT_RANGE, is_linear, layer_of, stored_layers
from minite.model.reader import ModelReader
from minite.quant.recipe import Recipe

_PROBE_SEQUENCES = 4
_PROBE_TOKENS = 32
# Another tool's rounding may cost more than ours, though not this many times as much.
_KL_FACTOR, _KL_FLOOR = 3.0, 0.02
# Calibration on other text finds another amax, though not by this factor.
_INPUT_FACTOR = 200.0


def compare_behaviour(
    copy: ModelReader, model: ModelReader, made_by: Recipe | None, device: str
) -> tuple[float, list[Fault]]:
    """The KL from `model` in BF16 to `copy` with BF16 activations for NVFP4, and the faults."""

    def load(reader: ModelReader, recipe: Recipe | str) -> Model:
        return Model.from_pretrained(reader.folder, recipe, device, masters=False)

    @cache
    def inputs_seen() -> dict[str, float]:
        watched = load(model, "nvfp4,rule=max,activation_outer=static")
        watched.calibrate(text.sequences())
        return watched.input_amax

    text, exact = _probe(load(model, "bf16"))
    usual_recipe = "nvfp4,rule=max" if copy.has_nvfp4 else "fp8" if copy.layout else "bf16"
    recipe = made_by or Recipe.resolve(usual_recipe)
    recipe = recipe.everywhere(activations="bf16", activation_outer="row", backend="auto")
    loaded, online = (load(source, recipe).logits(*text) for source in (copy, model))
    kl, usual = divergence(exact, loaded), divergence(exact, online)

    faults = list(_compare_input_scales(copy, inputs_seen))
    if made_by and not all(map(torch.equal, loaded, online)):
        faults.append(Fault("logits", "differ from those of the model under the same recipe"))
    elif not kl <= _KL_FACTOR * usual + _KL_FLOOR:
        faults.append(Fault("logits", f"have a KL of {kl:.3g}; quantising explains {usual:.3g}"))
    return kl, faults


def _probe(model: Model) -> tuple[Text, list[torch.Tensor]]:
    """The model's own samples, which need no tokenizer, and their logits."""
    step = model.config.vocab_size // (_PROBE_SEQUENCES + 1)
    prompts = [[step * (i + 1)] for i in range(_PROBE_SEQUENCES)]
    done = Sampler(model).generate(prompts, max_new_tokens=_PROBE_TOKENS, ignore_eos=True)
    text = Text(prompts, [answer.tokens for answer in done])
    return text, model.logits(*text)


def _compare_input_scales(
    copy: ModelReader, inputs_seen: Callable[[], Mapping[str, float]]
) -> Iterator[Fault]:
    if copy.layout is None:
        return
    shapes = parameter_shapes(copy.config)
    for name in filter(is_linear, shapes):
        for layer in filter(copy.is_packed, stored_layers(name, shapes[name])):
            stored, noted = copy.input_amax(layer), copy.noted(layer).get("input_amax")
            if not stored or stored == noted:
                continue
            right = inputs_seen().get(layer_of(name), stored) if noted is None else noted
            inverted = not _is_near(stored, right) and _is_near(INPUT_RANGE**2 / stored, right)
            # Without notes, a far-off scale proves little: an expert may have seen few tokens.
            if inverted or noted is not None:
                cause = f"stands for inputs up to {stored:.3g}, but they reach {right:.3g}"
                cause += ": it is a reciprocal scale" * inverted
                yield Fault(f"{layer}.{copy.layout.input_scale}", cause)


def _is_near(amax: float, other: float) -> bool:
    return other / _INPUT_FACTOR <= amax <= other * _INPUT_FACTOR
