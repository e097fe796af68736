"""NVFP4 layers inside Megatron-Core. docs/megatron.md shows how to use them."""

from minite.adapters.common import require_version

require_version("megatron-core", "0.16")

from minite.adapters.megatron.building import convert, layer_spec  # noqa: E402
from minite.adapters.megatron.experts import (  # noqa: E402
    ColumnParallelGroupedLinear,
    RowParallelGroupedLinear,
)
from minite.adapters.megatron.exporting import export, packed_weights  # noqa: E402
from minite.adapters.megatron.linear import (  # noqa: E402
    ColumnParallelLinear,
    NormColumnParallelLinear,
    RowParallelLinear,
)
from minite.adapters.megatron.slime_hooks import slime_pack_update, slime_spec  # noqa: E402

__all__ = [
    "ColumnParallelGroupedLinear",
    "ColumnParallelLinear",
    "NormColumnParallelLinear",
    "RowParallelGroupedLinear",
    "RowParallelLinear",
    "convert",
    "export",
    "layer_spec",
    "packed_weights",
    "slime_pack_update",
    "slime_spec",
]
