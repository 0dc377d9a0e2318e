"""The tool of experiment=grpo_calculator. Its name, hints and docstring make its schema."""

import operator
import re

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculator(expression: str) -> float:
    """Compute exactly.

    Args:
        expression: Such as 12 * 34.
    """
    # The model wrote this text, so it is matched and never passed to eval.
    match = re.fullmatch(r"\s*(-?\d+)\s*([-+*/])\s*(-?\d+)\s*", expression)
    if not match:
        raise ValueError("Give two whole numbers with one of + - * / between them.")
    return _OPERATIONS[match[2]](int(match[1]), int(match[3]))
