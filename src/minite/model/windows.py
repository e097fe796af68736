"""Which layers attend within a sliding window, and how wide it is."""

from collections.abc import Callable

from minite.model.keys import Keys, per_layer, size
from minite.support.errors import InputError

FULL, SLIDING = "full_attention", "sliding_attention"


def layer_types(config: Keys, slides: Callable[[int], bool]) -> list[str]:
    """The config's own list if it has one, or else that of the family's rule `slides`."""
    return per_layer(
        config, "layer_types", (FULL, SLIDING), lambda i: SLIDING if slides(i) else FULL
    )


def windows(config: Keys, slides: Callable[[int], bool], enabled: bool = True) -> tuple[int, ...]:
    """`ModelConfig.windows`. `enabled` is for families that have a `use_sliding_window`."""
    enabled = enabled and "sliding_window" in config
    types = layer_types(config, lambda index: enabled and slides(index))
    if SLIDING not in types:
        return ()
    if not enabled:
        raise InputError(
            f"the model's layer_types has {SLIDING}, but its sliding_window is not set or "
            "use_sliding_window is off. Set those, or remove layer_types"
        )
    return tuple(size(config, "sliding_window") if kind == SLIDING else 0 for kind in types)
