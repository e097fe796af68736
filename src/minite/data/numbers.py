"""Numbers as spreadsheets write them into a table's cells."""

import re

from minite.support.errors import InputError

_WHOLE = re.compile(r"(-?\d+)\.0")
_SPACED = re.compile(r"-?\d{1,3}([\xa0\u202f]\d{3})+([.,]\d+)?")
_CONTINENTAL = re.compile(r"-?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?")
_EITHER = re.compile(r"-?[1-9]\d{0,2},\d{3}")


def plain_number(cell: str, delimiter: str, decimal_comma: bool | None) -> str:
    """The cell as JSON would have it, if it is a number. Any other text stays as it is.

    Spreadsheets part cells by semicolons where the comma is the decimal sign.
    """
    if _SPACED.fullmatch(cell):
        cell = "".join(cell.split())
    if decimal_comma is None and delimiter == ";" and "," in cell:
        if _EITHER.fullmatch(cell):
            raise InputError(
                f"the label {cell} may be {cell.replace(',', '.')} or {cell.replace(',', '')}. "
                "Set data.decimal_comma to true for the first, or to false for the second."
            )
        decimal_comma = True
    if decimal_comma and _CONTINENTAL.fullmatch(cell):
        cell = cell.replace(".", "").replace(",", ".")
    whole = _WHOLE.fullmatch(cell)
    return whole[1] if whole else cell
