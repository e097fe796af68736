"""`minite recipes`"""

from typing import Annotated

import typer

from minite.cli.common import Json, print_json, print_table

_COLUMNS = ("weights", "activations", "rule", "activation_outer", "kv_cache", "backward")


def recipes(
    chosen: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RECIPE]...", help="Such as nvfp4,kv_cache=fp8 or a YAML file. Default: all."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """List recipes, and say of each whether it guarantees zero gap."""
    from minite.quant.recipe import Recipe

    found = {name: Recipe.resolve(name) for name in chosen or Recipe.names()}
    if json:
        print_json(
            [
                {"name": name, "zero_gap": r.zero_gap, "gap_reason": r.gap_reason, **r.to_dict()}
                for name, r in found.items()
            ]
        )
        return
    print_table(
        ["recipe", *_COLUMNS, "zero gap"],
        (
            [
                name,
                *(getattr(r, c) for c in _COLUMNS),
                "yes" if r.zero_gap else f"no: {r.gap_reason}",
            ]
            for name, r in found.items()
        ),
    )
