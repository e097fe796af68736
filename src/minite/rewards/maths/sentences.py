"""Finds the result in a sentence that mixes words and maths."""

import re

_NOT_PROSE = (
    "and|or|sqrt|abs|exp|log|gcd|mod|inf|infinity|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?"
    "|hundred|thousand|million|billion|trillion|squared|cubed|factorial"
)
_SHORT_WORDS = "am|an|as|at|be|by|do|go|he|if|in|is|it|me|my|no|of|on|so|to|up|us|we"
_WORD = re.compile(
    rf"(?<![\w\\^/+])(?!(?:{_NOT_PROSE})\b)"
    rf"(?:[a-z]{{3,}}|{_SHORT_WORDS}|[ai](?= [a-z]{{2}}| \$?\d|'))(?:['\u2019-][a-z]+)*(?![\w^+{{])"
    r"|(?-i:[\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u0400-\u1fff\u3040-\ud7af]+)",
    re.I,
)
_GROUP = re.compile(r"\{[^{}]*\}")
_END = re.compile(r"(?<![ap]\.m)[.?](?=[\s*]|\Z)|!(?= [A-Z][a-z ])|[\n\u3002]")
_REASON = re.compile(
    r"\b(?:because|since|not|I hope|(?<=[,(] )(?:which|as) (?:is|can|we|shown))\b|\u2014", re.I
)
_IS_MATHS = re.compile(r"[\d\\$=<>\u00bc-\u00be\u03c0\u221e]|\([A-J]\)|\A\W*[B-H]\W*\Z")
_EDGE = r"(?:[\s,;:=*.?\uff0c\uff1a]|\band\b|\bor\b)"
_QUALIFIED = re.compile(
    r"(?:\bnot|n't|\bnever|\bthan|\bat least|\bat most|\bup to|\bexcept|\bbetween|\bminus"
    r"|\bnegative|\b(?:root|half|twice|square) of)(?: be| equal to)?\W*\Z",
    re.I,
)
_DOUBT = re.compile(
    r"\b(?:maybe|perhaps|possibly|alternatively|either|could (?:also )?be|might (?:also )?be"
    r"|or (?:more|less|fewer|higher|lower|greater|so))\b",
    re.I,
)
_TOTAL = re.compile(
    r"= ?(\$?-?[\d.,]*\d%?(?: [a-z]{2}(?:(?!\bso\b)[^=,;])*|(?=/[a-z])))[^=\d]*\Z"
    r"|= ?(?=\$?[\d.,]+%?\$?\Z)(.*)"
)
_UNIT = re.compile(r" ?(?:[a-z]{3,}|in)\b(?: (?:feet|inches|meters|metres|units|miles))?")
_LETTER_UNIT = re.compile(r"(-?[\d.,]+) ([mgshL])")


def has_words(text: str) -> bool:
    return bool(_WORD.search(_masked(text)))


def first_sentence(text: str) -> str:
    """Up to the full stop, or to where a reason for the result begins."""
    masked = _masked(text)
    option = re.match(r"\W*[A-J]\.(?= \S)", masked)
    end = _END.search(masked, option.end() if option else 0)
    stop = end.start() if end else len(text)
    reason = _REASON.search(masked, 0, stop)
    if reason and _IS_MATHS.search(text[: reason.start()]) and not _DOUBT.search(text[:stop]):
        stop = reason.start()
    return text[:stop].strip().rstrip(",;( ")


def last_result(text: str) -> str:
    """Of the last sentence that has any maths. In a sum, it follows the last equals sign."""
    ends = [0, *(end.end() for end in _END.finditer(_masked(text))), len(text)]
    sentences = (text[start:stop] for start, stop in zip(ends[-2::-1], ends[:0:-1], strict=True))
    sentence = next((first_sentence(one.strip()) for one in sentences if results(one)), "")
    total = _TOTAL.search(sentence)
    if total and not re.search(r"\bor\b|[a-z] ?= ?\S+ and [a-z] ?=", sentence):
        return result(total[1] or total[2], opens_with_it=True)
    return result(sentence)


def result(sentence: str, opens_with_it: bool = False) -> str:
    """The sentence's last stretch of maths, or its first if it may open with the result.

    A sentence that hedges, or only bounds or denies the value, is returned whole.
    """
    found = results(sentence)
    if not has_words(sentence) or not found:
        measure = _LETTER_UNIT.fullmatch(sentence)  # Outside LaTeX, `5 m` is no product.
        return f"{measure[1]}\\text{{ {measure[2]}}}" if measure else sentence
    is_opening = opens_with_it and opens_with_result(sentence)
    start, stop = found[0 if is_opening else -1]
    is_choice = len(found) > 1 and re.search(
        r"\bor\b", _masked(sentence)[found[0][1] : found[-1][0]]
    )
    if (
        is_choice
        or _QUALIFIED.search(sentence[:start])
        or _DOUBT.search(sentence[min(start, found[0][1]) :])
    ):
        return sentence
    value, unit = sentence[start:stop].rstrip("!"), _UNIT.match(sentence, stop)
    return f"{result(value)}\\text{{{unit[0]}}}" if unit and is_opening else result(value)


def opens_with_result(sentence: str) -> bool:
    found = results(sentence)
    return bool(found) and not has_words(sentence[: found[0][0]])


def results(sentence: str) -> list[tuple[int, int]]:
    """Where the stretches of maths between the words start and stop."""
    edges = [edge for word in _WORD.finditer(_masked(sentence)) for edge in word.span()]
    spans = []
    for start, stop in zip([0, *edges[1::2]], [*edges[::2], len(sentence)], strict=True):
        piece = sentence[start:stop]
        lead = re.match(rf"(?:(?!\.\d){_EDGE}|\))*", piece)
        tail = re.match(r"(?:[\s,;:=*.?(\uff0c\u3002]|\bdna\b|\bro\b)*", piece[::-1])
        assert lead and tail
        if _IS_MATHS.search(piece[lead.end() : len(piece) - tail.end()].strip("$")):
            spans.append((start + lead.end(), stop - tail.end()))
    return spans


def _masked(text: str) -> str:
    """With what stands in braces blanked, since that is LaTeX and not the sentence."""
    for _ in range(8):
        text = _GROUP.sub(lambda group: "0" * len(group[0]), text)
    return text
