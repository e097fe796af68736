"""A tool for `minite train examples/calculator.yaml`.

Its type hints and docstring are what the model is told. It evaluates no text as code.
"""

from operator import add, mul, sub, truediv
from typing import Literal

_OPERATORS = {"+": add, "-": sub, "*": mul, "/": truediv}


def calculate(left: float, operator: Literal["+", "-", "*", "/"], right: float) -> str:
    """Does one step of arithmetic.

    Args:
        left: The first number.
        operator: What to do with the two.
        right: The second number.
    """
    if operator not in _OPERATORS:
        raise ValueError(f"the operator must be one of {' '.join(_OPERATORS)}")
    return f"{_OPERATORS[operator](float(left), float(right)):.15g}"
