"""Numbers as spreadsheets write them into a table's cells."""

import re

from minite.support.errors import InputError
from minite.support.terminal import named, warn

_WHOLE = re.compile(r"(-?\d+)\.0")
_SPACED = re.compile(r"-?\d{1,3}([\xa0\u202f]\d{3})+([.,]\d+)?")
_CONTINENTAL = re.compile(r"-?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?")
_EITHER = re.compile(r"-?[1-9]\d{0,2},\d{3}")


class LabelColumn:
    """The labels of one table. Spreadsheets part cells by semicolons where commas are decimal."""

    def __init__(self, path: str, decimal_comma: bool | None) -> None:
        self._path = path
        self._decimal_comma = decimal_comma
        self._with_comma = ""
        self._with_points = ""

    def plain(self, cell: str, delimiter: str, where: str) -> str:
        """The cell as JSON would have it, if it is a number. Any other text stays as it is."""
        if _SPACED.fullmatch(cell):
            cell = "".join(cell.split())
        if _CONTINENTAL.fullmatch(cell):
            number = cell.replace(".", "").replace(",", ".")
            guessing = self._decimal_comma is None and delimiter == ";"
            if self._decimal_comma or (guessing and self._guess(cell, number, where)):
                cell = number
        whole = _WHOLE.fullmatch(cell)
        return whole[1] if whole else cell

    def _guess(self, cell: str, number: str, where: str) -> bool:
        setting = named("data.decimal_comma")
        if _EITHER.fullmatch(cell):
            raise InputError(
                f"the label {cell} may be {number} or {cell.replace(',', '')}. "
                f"Set {setting} to true for the first, or to false for the second."
            )
        if "," in cell and not self._with_comma:
            self._with_comma = f"{cell} ({where})"
            warn(
                f"{self._path}, {where}: reading the label {cell} as {number}. If such labels are "
                f"lists, set {setting} to false."
            )
        if "," not in cell and "." in cell:
            self._with_points = f"{cell} ({where})"
        if self._with_comma and self._with_points:
            raise InputError(
                f"the label {self._with_comma} has a decimal comma, so the point in "
                f"{self._with_points} may part thousands. Set {setting} to true if it does, or "
                "write all labels with a decimal point."
            )
        return "," in cell
