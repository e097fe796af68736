"""Tells a unit or a counted noun after a value from letters that belong to the value."""

import re

_NAMES = {
    "\u00b0": "degree deg", "%": "percent pct", "rad": "radian", "m": "meter metre",
    "cm": "centimeter centimetre", "mm": "millimeter millimetre", "km": "kilometer kilometre",
    "in": "inch inche", "ft": "foot feet", "yd": "yard", "mi": "mile", "g": "gram",
    "kg": "kilogram", "mg": "milligram", "lb": "pound", "oz": "ounce", "l": "liter litre",
    "ml": "milliliter millilitre", "s": "second sec", "min": "minute", "h": "hour hr",
    "dollar": "usd", "/": "per", "^2": "square sq", "^3": "cubic",
}  # fmt: skip
_SYMBOL_OF = {name: symbol for symbol, names in _NAMES.items() for name in names.split()}
# Outside \text{}, any other short run of letters is a product of variables.
_SHORT = "cm|mm|km|kg|mg|ml|mL|ft|yd|mi|lbs?|oz|mph|min|sec|hrs?|deg|rad|sq|Hz|[ap]\\.m\\.?|[AP]M"
_LETTERS = "[mgshlLKNJWVACFT]|in|[ap]m|eV|Pa|[kMG][A-Zg]|[nmu\u03bc][msA-Z]"
_ORDINAL = "st|nd|rd|th"
# These change the value, or take it back.
_NOT_UNITS = re.compile(
    r"\b(?:or|not|no|than|least|most|maybe|perhaps|possibly|probably|wrong|incorrect"
    r"|if|unless|except|plus|minus|negative|squared|cubed|factorial|root|pi|half|halves|thirds?"
    r"|fourths?|fifths?|tenths?|hundredths?|hundreds|thousands|millions"
    r"|two|three|four|five|six|seven|eight|nine|ten|abcd?|xyzw?)\b",
    re.I,
)
_POWER = r"(?: ?\^\{-?\d\})?"
_INNER = rf"[^\W\d](?:[^{{}}\d^]{_POWER}){{2,}}|{_SHORT}|{_LETTERS}|{_ORDINAL}|[\u4e00-\u9fff]+"
_TEXT = rf"\\text\{{ ?(?:{_INNER}){_POWER} ?\}}|\^\{{(?:\\text\{{)?(?:{_ORDINAL})\}}+"
_BARE = (
    rf"(?<![\\a-zA-Z])(?:(?<!\d)mg|(?!mg)(?:{_SHORT})|m/s)(?![a-zA-Z])"
    r"|(?<=[\d}] )[A-Za-z][a-z]{3,}\b"
)
_ONE = rf"(?>(?:{_TEXT}|{_BARE}|\u00b0(?: ?[CF]\b)?|%){_POWER})"
_FURTHER = rf"(?:{_ONE}|(?<=/)[hs]\b{_POWER}|(?<= )[a-z]{{2,}}\b)"
_TRAILING = re.compile(rf"{_ONE}(?:(?: ?(?:/|\\cdot) ?| )?{_FURTHER}){{0,5}} ?\Z")


def split_unit(text: str) -> tuple[str, str]:
    """The value, and its unit in one spelling or ""."""
    unit = _TRAILING.search(text, 1)
    value = text[: unit.start()].strip() if unit else ""
    is_value = re.search(r"\d|\\(?!text)", value) and not re.search(r"[-+*/=^_<>(]\Z", value)
    if not unit or not is_value or _NOT_UNITS.search(unit[0]):
        return text, ""
    plain = re.sub(r"\\text|\\cdot|[{}.]", "", unit[0].replace("}\\text", " ")).lower()
    words = re.findall(r"\^-?\d|[^\W\d]+|\S", plain.replace("mph", "mi/h"))
    singular = (word.removesuffix("s") if len(word) > 2 else word for word in words)
    symbols = [_SYMBOL_OF.get(word, word) for word in singular]
    if symbols[0].startswith("^"):  # "square feet"
        symbols = symbols[1:2] + symbols[:1] + symbols[2:]
    return value, " ".join(symbols)
