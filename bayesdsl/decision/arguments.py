"""Checks of the arguments that several verbs share."""

import math
from typing import Any

from bayesdsl.errors import ModelError


def check_prob(prob: float) -> float:
    """`prob` as a float strictly between 0 and 1."""
    number = _number(prob)
    if not 0 < number < 1:
        raise ModelError(f"prob must lie strictly between 0 and 1, and is {prob!r}. For 95%, give prob=0.95.")
    return number


def check_cost(name: str, cost: float) -> float:
    """`cost` as a positive, finite float."""
    number = _number(cost)
    if not 0 < number < math.inf:
        raise ModelError(f"{name} must be one positive, finite number, and is {cost!r}.")
    return number


def draws_needed(prob: float, count: int) -> int:
    """The fewest of `count` draws that make up a share `prob`."""
    return math.ceil(prob * count * (1 - 1e-14))  # 0.07 * 100 rounds to just over 7


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError):
        return math.nan
