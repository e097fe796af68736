"""Brings the usual ways to write an answer to one, and takes it apart. Nothing is dropped."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from fractions import Fraction

_SIGNS = {
    "\u2212": "-", "\u2013": "-", "\u00d7": r"\times ", "\u00b7": r"\cdot ", "\u22c5": r"\cdot ",
    "\u00f7": "/", "\u2044": "/", "\u03c0": r"\pi ", "\u221e": r"\infty ", "\u00b1": r"\pm ",
    "\u2264": r"\le ", "\u2265": r"\ge ", "\u2260": r"\ne ", "\u2248": r"\approx ",
    "\u222a": r"\cup ", "\u2208": r"\in ", "\u2205": r"\emptyset ", "\u221a": r"\sqrt ",
    "\u2220": r"\angle ", "\u27e8": "(", "\u27e9": ")", "\u3001": ",", "\u3002": ".",
}  # fmt: skip
_SCALES = {
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
_FUNCTIONS = "sqrt|pi|ln|log|exp|(?:arc)?(?:sin|cos|tan|cot|sec|csc)"
_SIMPLE = r"(?:\d+|\d+/\d+|\\frac\{\d+\}\{\d+\})"


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match[1] or "0", match[2], match[3]
    value = Fraction(f"{whole}.{fixed}0") + Fraction(
        int(period), int("9" * len(period)) * 10 ** len(fixed)
    )
    return f"{{\\frac{{{value.numerator}}}{{{value.denominator}}}}}"


_Rule = tuple[str, str | Callable[[re.Match[str]], str]]
_RULES: list[_Rule] = [
    # Markup.
    (r"(?<!\\)\\\\(?=(?:d?frac|sqrt|text|pi|left|right|circ|cdot|times|infty)\b)", r"\\"),
    (r"\\\\", "\0"),  # A matrix's line break, kept from the rules below.
    (r"(?<=\d)(?:,\\!\s*|\{,\}|\\[,;: ]|~)(?=\d{3}(?!\d))", ""),
    (r"\\?[$\u20ac\u00a3\u00a5]|\\[()\[\]]|\\!|`|\\(?:display|text)style|\\(?:rm|bf|it)\b", ""),
    (r"\\(?:left|right|[bB]igg?[lr]?)(?![a-z])\.?", ""),
    (r"\\[,;: ]|~|\\q?quad\b|\s", " "),
    (r"(?<=[\w)])\*\*(?=[\d(-]|[a-z]\b)", "^"),
    (r"\*\*|\A *\*|\* *\.? *\Z", ""),
    (
        r"\\(?:boxed|fbox|mathbf|boldsymbol|bm|underline) *\{([^{}]*(?:\{[^{}]*\}[^{}]*)*)\}",
        r" \1 ",
    ),
    (r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|it|sf)|mbox) *\{", r"\\text{"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\[dt]binom", r"\\binom"),
    (r"\\(le|ge|ne)(?:qslant|q)?(?![a-z])", r"\\\1 "),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r"\\lt\b", "<"),
    (r"\\gt\b", ">"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\lbrace", r"\\{"),
    (r"\\rbrace", r"\\}"),
    (r"\\varnothing", r"\\emptyset"),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"\\(?:text)?color\{\w+\}|\\operatorname(?=\{)|\b(?:np|math)\.|&(?==)|\bm(?=\\angle)", ""),
    (r"\{((?:arc)?(?:sin|cos|tan|cot|sec|csc)|ln|log|exp)\}", r" \1"),
    # Words that are maths, and maths that is set as text.
    (r"\\text\{ *\}", " "),
    (r"\\text\{([^{}]*(?:\d|\b(?:or|and)\b|[,;%])[^{}]*)\}(?!\^)", r" \1 "),
    (r"(?i)\A *(?:\\text\{ *)?(?:the )?(?:final )?answer(?: is|:) *\}?", ""),
    (r"\A *\\\{ *[a-z] *(?:\||:|\\mid)([^{}]*[<>\\][^{}]*)\\\} *\Z", r"\1"),
    (r"\\text\{([ie])\}", r" \1"),
    (rf"(?:\\text\{{ *|\b)({'|'.join(_SCALES)})\b(?: *\}})?", lambda m: f"\\cdot {_SCALES[m[1]]} "),
    (r"(?<![\\a-z])(?:infinity|inf|oo)\b", r"\\infty "),
    (rf"(?<![\\a-zA-Z])({_FUNCTIONS})(?![a-z])", r"\\\1"),
    (r"\\sqrt *\(([^()]*(?:\([^()]*\)[^()]*)*)\)", r"\\sqrt{\1}"),
    (r"\^ *\(([^()]*(?:\([^()]*\)[^()]*)*)\)", r"^{\1}"),
    (r"\^ *(-?\d+(?:\.\d+)?)", r"^{\1}"),
    (r"(\\sqrt|_) *(\d+)", r"\1{\2}"),
    (r"\\frac *(\d) *(\d)", r"\\frac{\1}{\2}"),
    # Signs that are units.
    (r"\^ *\{ *\\circ *\}|\^ *\\circ|\\(?:text)?degree\b|\^\{o\}", "\u00b0"),
    (r"(\\(?:sin|cos|tan|cot|sec|csc)) *([({]?) *([\d.]+) *\u00b0", r"\1\2{\\frac{\3\\pi}{180}}"),
    (r"\\?%", "%"),
    # Numbers.
    (r"(?<![\d.])(\d*)\.(\d*)\\(?:overline|bar) *\{(\d+)\}", _repeating),
    (r"(?<![\w.])\.(?=\d)", "0."),
    (r"(?<![\d.,^_])\d{1,3}(?: \d{3})+(?![\d/])", lambda m: m[0].replace(" ", "")),
    (r"(?<![\d.])(\d+(?:\.\d+)?)(?:[eE]\+?(\d+)|(?:E|(?<=\d)e)(-\d+))\b", r"\1 \\cdot 10^{\2\3}"),
    (r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    # The parser would read `2(3)` as the mixed number 2 + 3.
    (rf"((?<![\d_^])\d+|\)) *(?=\( *{_SIMPLE} *\))", r"\1 \\cdot "),
    (r"\) *(?=\d|\\frac)", r") \\cdot "),
    (r" +", " "),
    ("\0", r"\\\\"),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _RULES]
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_BRACKET = re.compile(r"\\[{}]|\\begin|\\end|[(\[{)\]}]")
_MATRIX = re.compile(
    r"[(\[]? *\\begin\{([pb]?matrix|array)\}(?:\{[clr]+\})?(.*)\\end\{\1\} *[)\]]?"
)


def respell(answer: str) -> str:
    text = re.sub("\u221a ?(\\d+(?:\\.\\d+)?)", r"\\sqrt{\1}", answer.replace("\u00ba", "\u00b0"))
    text = re.sub("[\u2070\u00b9\u00b2\u00b3\u2074-\u207b\u207f]+", r"^{\g<0>}", text)
    text = re.sub("[\u2080-\u2089]+", r"_{\g<0>}", text)
    text = re.sub("[\u00bc-\u00be\u2150-\u215e]", r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans(_SIGNS))
    for pattern, replacement in _COMPILED:
        text = pattern.sub(replacement, text)
    # Between brackets a comma parts the items: (12,102) is a pair.
    depths = list(_depths(text, with_groups=False))
    text = _THOUSANDS.sub(lambda m: m[0] if depths[m.start()] else m[0].replace(",", ""), text)
    return text.strip().lstrip("=").rstrip(".,; ").strip()


def split(text: str, separator: str) -> list[str]:
    """At each match of the pattern `separator` that is outside all brackets."""
    depths = list(_depths(text))
    cuts = [
        edge for m in re.finditer(separator, text) if not depths[m.start()] for edge in m.span()
    ]
    spans = zip([0, *cuts[1::2]], [*cuts[::2], len(text)], strict=True)
    return [text[start:stop].strip() for start, stop in spans]


def parts(text: str) -> list[str]:
    """The members of a list or a set. A ± makes two."""
    found = []
    for part in split(text, r"[,;] *(?:(?:and|or)\b)?|\b(?:and|or)\b"):
        name, _, value = part.rpartition(
            r"\in" if r"\in \{" in part.replace(r"\in\{", r"\in \{") else "="
        )
        inner = bracketed(value.strip())
        if inner and inner[0] == r"\{\}" and "|" not in value and ":" not in value:
            found += [f"{name}={one}" if name else one for one in parts(",".join(inner[1]))]
        elif re.search(r"\\pm(?![a-z])", part):
            for signs in ("+-", "-+"):
                found.append(re.sub(r"\\mp\b", signs[1], re.sub(r"\\pm(?![a-z])", signs[0], part)))
        else:
            found.append(part)
    return found


def bracketed(text: str) -> tuple[str, list[str]] | None:
    """The brackets and the items of a tuple, an interval, a set or a matrix."""
    if matrix := _MATRIX.fullmatch(text):
        rows = [split(row, "&") for row in split(matrix[2], r"\\\\") if row]
        if len(rows) == 1:
            return "()", rows[0]
        return "()", [row[0] if len(row) == 1 else f"({','.join(row)})" for row in rows]
    match = re.fullmatch(r"(\\\{|[(\[])(.+?)(\\\}|[)\]])", text)
    if not match or 0 in list(_depths(text))[match.start(2) : match.end(2)]:
        return None
    items = split(match[2], "[,;]")
    return (match[1] + match[3], items) if len(items) > 1 or match[1] == r"\{" else None


def _depths(text: str, with_groups: bool = True) -> Iterator[int]:
    """How many brackets are open before each character."""
    depth = position = 0
    for bracket in _BRACKET.finditer(text):
        yield from [depth] * (bracket.end() - position)
        position = bracket.end()
        if with_groups or bracket[0] not in "{}":
            depth += 1 if bracket[0] in ("(", "[", "{", r"\{", r"\begin") else -1 if depth else 0
    yield from [depth] * (len(text) + 1 - position)
