"""Checks the numbers that a step is given."""

import operator
from typing import Any

from tir.errors import ScheduleError


def whole_number(value: Any, what: str, least: int = 1) -> int:
    is_integer = hasattr(value, "__index__") and not isinstance(value, bool)
    if not is_integer or not least <= operator.index(value) < 2**31:
        raise ScheduleError(f"{what} must be a whole number from {least} to 2**31, not {value!r}")
    return operator.index(value)


def factor_list(factors: Any, inferred: bool) -> list[Any]:
    """Checks a list of factors, of which one may be None if it can be `inferred`."""
    if isinstance(factors, str) or not hasattr(factors, "__len__"):
        example = "[None, 8]" if inferred else "[8, 16, 1]"
        raise ScheduleError(f"the factors are a list, such as {example}, not {factors!r}")
    checked = [
        None if one is None and inferred else whole_number(one, "a factor") for one in factors
    ]
    if checked.count(None) > 1:
        raise ScheduleError("only one factor can be None")
    return checked
