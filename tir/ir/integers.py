"""Python's integers, which have no width.

An array of them is int64 where that holds it, and of Python's own objects elsewhere. Where Python
would raise, the operators here give the value that the integers of fixed width give.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tir.ir.dtypes import i64
from tir.ir.intervals import Interval, is_within

Array = Any  # a NumPy array or scalar
MOST_BITS = 2**22  # of a power or a shift, which could otherwise take all memory


def divide(a: int, b: int) -> int:
    return a // b if b else 0


def remainder(a: int, b: int) -> int:
    return a % b if b else 0


def power(base: int, exponent: int) -> int:
    """A negative power is its true value, rounded towards zero."""
    if exponent == 0:
        return 1
    if abs(base) <= 1:
        return base if exponent % 2 else abs(base)
    if exponent * (base.bit_length() - 1) > MOST_BITS:
        raise OverflowError
    return 0 if exponent < 0 else int(base**exponent)


def shift_left(value: int, by: int) -> int:
    if value == 0 or by < 0:
        return 0
    if by > MOST_BITS:
        raise OverflowError
    return value << by


def shift_right(value: int, by: int) -> int:
    if by < 0:
        return -1 if value < 0 else 0
    return value >> by


def span(values: Array) -> Interval:
    """Bounds on the integers of an array."""
    if not values.ndim:
        return int(values), int(values)
    return int(values.min(initial=0)), int(values.max(initial=0))


def exactly(values: Any) -> Array:
    """Integers of any type, as the one kind of array or the other."""
    if isinstance(values, int):
        return np.asarray(values, np.int64 if -(2**63) <= values < 2**63 else object)
    array = np.asarray(values)
    if array.dtype in (object, np.uint64) and not is_within(span(array), i64.limits):
        return array.astype(object)
    return array.astype(np.int64, copy=False)


def apply(function: Callable[..., int], values: Sequence[Array]) -> Array:
    """Raises OverflowError for a power or a shift of more than `MOST_BITS`."""
    on_arrays: Any = np.frompyfunc(function, len(values), 1)
    return exactly(on_arrays(*(value.astype(object) for value in values)))


def low_bits(values: Array) -> Array:
    return np.asarray(values & (2**64 - 1), object).astype(np.uint64)


def to_floats(values: Array) -> Array:
    """The nearest doubles. Past the greatest, they are infinite."""
    beyond = 2**1024 - 2**970  # the least number that rounds to infinity
    inside = np.where(np.abs(values) < beyond, values, 0).astype(np.float64)
    return np.where(values >= beyond, np.inf, np.where(values <= -beyond, -np.inf, inside))
