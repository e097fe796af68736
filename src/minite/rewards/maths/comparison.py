"""Whether a completion's final answer is the label: all of its parts, and nothing besides."""

import re
from collections.abc import Sequence

from minite.rewards.answers import spellings
from minite.rewards.maths import expressions
from minite.rewards.maths.extraction import MAX_ANSWER_CHARS, final_answer, label_answer
from minite.rewards.maths.spelling import bracketed, parts, respell, split
from minite.rewards.maths.units import split_unit

_INTEGER = re.compile(r"-?\d+")
_SPACED_SIGN = re.compile(r" ?([^\w .]) ?")
_CLOCK = re.compile(r"\d\d?:\d\d")
_OPTION = re.compile(
    r"(?:[Oo]ption |[Cc]hoice )?(?:\(([A-Ja-e])\)|([A-J])(?:[).:](?= |\Z)|\Z))"
    r"(?: ?\\cdot)?[.:]?(.*)"
)
_SYMBOL = r"(?:\\?[A-Za-z]+|[\u03b1-\u03c9])(?:_(?:\w|\{[^{}]*\}))?"
_NAME = re.compile(
    rf"(?:\\angle(?: ?[A-Z](?:_\{{?\d\}}?)?)+|{_SYMBOL}|[A-Za-z]{{3,}}(?: [a-z]+)+)"
    rf"(?: ?\([\w ,]+\))?"
    rf"|\({_SYMBOL}(?:, ?{_SYMBOL})+\)"
)
_INEQUALITY = re.compile(r"[<>]|\\[lg]e\b")


def is_correct(completion: str, label: object) -> bool:
    for spelling in spellings(label):
        wanted = respell(label_answer(spelling)[:MAX_ANSWER_CHARS])
        brackets, items = bracketed(wanted) or ("", [])
        given = respell(final_answer(completion, len(items if brackets == "()" else parts(wanted))))
        if given and wanted and _same_answer(given, wanted):
            return True
    return False


def _same_answer(given: str, wanted: str) -> bool:
    (letter, value), (wanted_letter, wanted_value) = _option(given), _option(wanted)
    if letter and wanted_letter:
        return letter == wanted_letter and (
            not (value and wanted_value) or _same_parts(value, wanted_value)
        )
    return _same_parts(value or given, wanted_value or wanted)


def _option(text: str) -> tuple[str, str]:
    """The letter of a multiple choice, and the value that follows it."""
    option = _OPTION.fullmatch(_plain(text).strip())
    if not option or re.search(r"\([A-J]\)|\bor\b|\band [A-J]\b|\A ?[,/&]|\A ?[A-J]\Z", option[3]):
        return "", ""
    is_algebra = option[3] and (option[1] or "").islower()
    return ("", "") if is_algebra else ((option[1] or option[2]).upper(), option[3].strip())


def _same_parts(given: str, wanted: str) -> bool:
    ours, theirs = parts(given), parts(wanted)
    if len(ours) > len(theirs) > 1:  # The parts, and then all of them again.
        ours = list(dict.fromkeys(ours))
    if len(ours) == len(theirs):
        return _match_up(ours, theirs)
    if len(theirs) == 1 and all(_same(part, theirs[0]) for part in ours):
        return True  # One answer in several spellings.
    if min(len(ours), len(theirs)) > 1:
        return False
    text, several, one = (given, ours, theirs[0]) if len(ours) > 1 else (wanted, theirs, ours[0])
    if all(map(_INEQUALITY.search, several)):
        return expressions.have_same_solutions(several, " and " in text, _sides(one)[1][-1])
    # `x = 1, y = 2` is the pair (1, 2), but `1 or 2` and a set are not.
    brackets, items = bracketed(_sides(one)[1][-1]) or ("", [])
    is_sequence = not re.search(r"\bor\b|\\\{|\\pm", text)
    return brackets == "()" and is_sequence and _in_order(several, items)


def _match_up(ours: list[str], theirs: list[str]) -> bool:
    left = list(theirs)
    for part in ours:
        match = part if part in left else next((one for one in left if _same(part, one)), None)
        if match is None:
            return False
        left.remove(match)
    return True


def _in_order(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    return len(ours) == len(theirs) and all(map(_same, ours, theirs))


def _same(given: str, wanted: str) -> bool:
    """One part, which may be an equation."""
    if _SPACED_SIGN.sub(r"\1", given) == _SPACED_SIGN.sub(r"\1", wanted):
        return True
    (name, values), (wanted_name, wanted_values) = _sides(given), _sides(wanted)
    names_agree = not (name and wanted_name) or name == wanted_name
    if names_agree and all(_same_value(v, w) for v in values for w in wanted_values):
        return True
    return "=" in given and "=" in wanted and expressions.are_equal(given, wanted)


def _sides(text: str) -> tuple[str, list[str]]:
    """The name on the left of an equation, if it is one, and the sides that must have the value."""
    exact, *rounded = split(text, r"\\approx")
    if rounded and (not exact or (_NAME.fullmatch(_plain(exact)) and exact != r"\pi")):
        exact = f"{exact}={rounded[0]}".lstrip("=")
    first, *rest = split(exact, r"(?<!!)=|(?<=!)=|\\in(?![a-z])")
    if rest and _NAME.fullmatch(_plain(first).strip()):
        return re.sub(r"[ {}]", "", _plain(first)), rest
    return "", [first, *rest]


def _same_value(given: str, wanted: str) -> bool:
    (value, unit), (wanted_value, wanted_unit) = split_unit(given), split_unit(wanted)
    if unit and wanted_unit and unit != wanted_unit:
        return False
    if _same_quantity(value, wanted_value):
        return True
    # The unit of one may be a variable of the other.
    return bool(unit) != bool(wanted_unit) and expressions.are_equal(given, wanted)


def _same_quantity(given: str, wanted: str) -> bool:
    if given == wanted:
        return given != ""
    if _INTEGER.fullmatch(given) and _INTEGER.fullmatch(wanted):
        return int(given) == int(wanted)
    if _CLOCK.fullmatch(given) and _CLOCK.fullmatch(wanted):
        return given.lstrip("0") == wanted.lstrip("0")
    if _is_words(given) or _is_words(wanted):
        # As products of letters, all anagrams would be equal.
        return _plain(given).strip().casefold() == _plain(wanted).strip().casefold()
    ours, theirs = bracketed(given), bracketed(wanted)
    if ours and theirs:
        same_items = _match_up if ours[0] == r"\{\}" else _in_order
        return (
            ours[0] == theirs[0]
            and len(ours[1]) == len(theirs[1])
            and same_items(ours[1], theirs[1])
        )
    return expressions.are_equal(given, wanted)


def _is_words(text: str) -> bool:
    plain = _plain(text).strip()
    is_long = re.search(r"[^\W\d_][^\W\dA-Z_]{3}|\A(?i:yes|no|odd)\Z", plain) or (
        plain != text and len(plain) > 1
    )
    return bool(is_long and re.fullmatch(r"[^\W\d_]+(?:[ '-][^\W\d_]+)*", plain))


def _plain(text: str) -> str:
    return re.sub(r"\\text\{([^{}]*)\}", r"\1", text)
