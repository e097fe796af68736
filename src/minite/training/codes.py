"""How much of an update reaches the FP4 codes, which only move when a master crosses a border."""

from minite.model import Model

# A sample: reading every layer back would cost more than the sync itself.
_NUM_LAYERS = 4


class CodeWatch:
    def __init__(self, model: Model) -> None:
        self._model = model
        layers = model.packed().linear_layers()
        names = [name for name, policy in layers.items() if policy["weights"] == "nvfp4"]
        count = min(_NUM_LAYERS, len(names))
        chosen = [names[index * (len(names) - 1) // max(count - 1, 1)] for index in range(count)]
        self._codes = {name: model.packed().read_codes(name)[0] for name in chosen}

    def changed_share(self) -> dict[str, float]:
        """Since the last call. Empty for a model that has no FP4 weights."""
        changed = total = 0
        for name, kept in self._codes.items():
            flipped = self._model.packed().read_codes(name)[0] ^ kept
            kept.bitwise_xor_(flipped)  # A new tensor could settle where the KV cache was.
            changed += int((flipped & 0x0F).count_nonzero() + (flipped >> 4).count_nonzero())
            total += 2 * flipped.numel()
        return {"codes_changed": changed / total} if total else {}
