"""Whether two single expressions are equal, by math-verify with its lenient readings off."""

import functools
import re
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify import verify
from sympy.core.evalf import PrecisionExhausted

# math-verify's own `parse` drops letters as units, folds their case, and falls back on any number
# in a text that it cannot read. So its parser is called directly.
_NORMALIZATION = NormalizationConfig(units=False, malformed_operators=True, boxed="none")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
# The parser would skip these, or read them as other things.
_BASE = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?) ?_\{ ?\(?(\d+)\)? ?\}")
_UNREADABLE = re.compile(r"\d \d|(?<![\w.])\d+ ?_|\\[lc]?dots|\.\.|\\approx|%")
_APPROXIMATE = 1e-4
_DOUBLE = 1e-15


def are_equal(given: str, wanted: str) -> bool:
    try:
        return _are_equal(_parse(given), _parse(wanted))
    except MemoryError:
        raise
    except Exception:  # What sympy cannot read or compare is not the answer.
        return False


def have_same_solutions(inequalities: list[str], all_hold: bool, other: str) -> bool:
    """Whether several inequalities in one variable describe the set that `other` does."""
    try:
        joined = (sympy.And if all_hold else sympy.Or)(*map(_parse, inequalities))
        return _are_equal(joined.as_set(), _parse(other))
    except MemoryError:
        raise
    except Exception:
        return False


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> Any:
    text = _BASE.sub(lambda m: f"\\variable{{n{m[1].replace('.', 'p')}base{m[2]}}}", text)
    if _UNREADABLE.search(text):
        raise ValueError(text)
    text = re.sub(r"\\text\{ ?([a-zA-Z]) ?\}", r" \1", text)
    # To the parser these are an exponent, the imaginary unit, a transpose and Euler's constant.
    text = re.sub(r"(?<![\\a-zA-Z])([EIT])(?![a-zA-Z])|\\(gamma)", r"\\hat{\1\2}", text)
    text = text.replace("'", "_{p}").replace("\u00b0", "").replace(",", ", ")
    # `n(n+1)` is a product. Only f, g and h are taken for functions.
    text = re.sub(r"(?<![\\a-zA-Z])([a-ei-zA-Z]+) ?\(", r"{\1}(", text)
    parsed = latex2sympy(
        text, is_real=True, normalization_config=_NORMALIZATION, conversion_config=_CONVERSION
    )
    with sympy.evaluate(False):
        return parsed.xreplace({sympy.Symbol("i", real=True): sympy.I})


def _are_equal(given: Any, wanted: Any) -> bool:
    exact = [_with_exact_decimals(value) for value in (given, wanted)]
    if all(isinstance(value, sympy.Expr) and not value.is_Matrix for value in exact):
        first, second = (value.doit() for value in exact)
        if first.has(sympy.nan, sympy.zoo):
            return False
        if _differ(first, second):
            return _is_rounded(given, first, second, wanted) or _is_rounded(
                wanted, second, first, given
            )
        exact = [first, second]
    elif isinstance(given, sympy.Equality) != isinstance(wanted, sympy.Equality):
        return False  # math-verify would take an equation for its right side.
    elif isinstance(wanted, sympy.Equality) and not sympy.solve(exact[1]):
        # To math-verify, all equations without a real solution are the same.
        return _verify(*(side.lhs - side.rhs for side in exact))
    return _verify(*exact)


def _verify(given: Any, wanted: Any) -> bool:
    return verify(
        wanted, given, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True
    )


def _with_exact_decimals(value: Any) -> Any:
    decimals = {number: sympy.Rational(str(number)) for number in value.atoms(sympy.Float)}
    with sympy.evaluate(False):
        return value.xreplace(decimals)


def _differ(first: sympy.Expr, second: sympy.Expr) -> bool:
    """Whether they surely differ at one point. To math-verify all tiny values are equal."""
    symbols = sorted(first.free_symbols | second.free_symbols, key=str)
    point = {symbol: sympy.Rational(17 + 6 * place, 7) for place, symbol in enumerate(symbols)}
    try:
        difference = (first - second).subs(point).evalf(20, strict=True)
    except PrecisionExhausted:
        return False
    return bool(difference.is_number and difference.is_zero is False and difference.is_finite)


def _is_rounded(decimal: Any, its_value: Any, value: Any, other: Any) -> bool:
    """Whether `decimal` is `value` to six places, where no decimal could be exact."""
    if not (decimal.has(sympy.Float) and its_value.is_Rational and value.is_number):
        return False
    ends = value.is_Rational and 10 ** value.q.bit_length() % value.q == 0
    tolerance = _DOUBLE if ends else _APPROXIMATE
    is_near = abs(its_value - value).evalf(20) <= tolerance * abs(value).evalf(20)
    return bool(is_near) and _verify(decimal, other)
