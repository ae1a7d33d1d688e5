"""Python's integers on NumPy arrays: an array is int64 where that holds it, and of Python's own
objects elsewhere.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Array = Any  # a NumPy array or scalar
MOST_BITS = 2**22  # of a power or a shift, which could otherwise take all memory


def _power(base: int, exponent: int) -> int:
    """A negative power is its true value, rounded towards zero."""
    if abs(base) <= 1:
        return 1 if exponent == 0 else base if exponent % 2 else abs(base)
    if exponent * (base.bit_length() - 1) > MOST_BITS:
        raise OverflowError
    return 0 if exponent < 0 else int(base**exponent)


def _shift_left(value: int, by: int) -> int:
    if value and by > MOST_BITS:
        raise OverflowError
    return value << by if value and by >= 0 else 0


# Each gives a value where Python would raise, and it is the one that the integers of fixed width
# give.
EXACT: dict[str, Callable[..., int]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "neg": operator.neg, "abs": abs, "maximum": max, "minimum": min,
    "&": operator.and_, "|": operator.or_, "^": operator.xor, "~": operator.invert, "**": _power, "<<": _shift_left,
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    ">>": lambda a, b: a >> b if b >= 0 else -(a < 0),
}  # fmt: skip

# For the operators that can leave 64 bits, the bits that the result may need, from the operands'
# greatest magnitudes.
_BITS: dict[str, Callable[..., int]] = {
    "+": lambda a, b: (a + b).bit_length(),
    "-": lambda a, b: (a + b).bit_length(),
    "*": lambda a, b: (a * b).bit_length(),
    "//": lambda a, b: a.bit_length(),
    "neg": int.bit_length,
    "abs": int.bit_length,
    "**": lambda a, b: a.bit_length() * b,
    "<<": lambda a, b: a.bit_length() + b,
}


def exactly(values: Any) -> Array:
    """Integers of any type, as the one kind of array or the other."""
    array = np.asarray(
        values, object if isinstance(values, int) and not -(2**63) <= values < 2**63 else None
    )
    if (
        array.dtype in (object, np.uint64)
        and array.size
        and not -(2**63) <= array.min() <= array.max() < 2**63
    ):
        return array.astype(object)
    return array.astype(np.int64, copy=False)


def may_overflow(name: str, values: Sequence[Array]) -> bool:
    """Whether NumPy's int64 could give a wrong value for an operator."""
    if any(value.dtype == object for value in values):
        return True
    return name in _BITS and _BITS[name](*map(_magnitude, values)) > 63


def _magnitude(values: Array) -> int:
    return (
        max(-int(values.min(initial=0)), int(values.max(initial=0)))
        if values.ndim
        else abs(int(values))
    )


def apply(name: str, values: Sequence[Array]) -> Array:
    """Raises OverflowError for a power or a shift that is beyond all reason."""
    function: Any = np.frompyfunc(EXACT[name], len(values), 1)
    return exactly(function(*(value.astype(object) for value in values)))


def low_bits(values: Array) -> Array:
    return np.asarray(values & (2**64 - 1), object).astype(np.uint64)


def to_floats(values: Array) -> Array:
    """The nearest doubles. Past the greatest, they are infinite."""
    beyond = 2**1024 - 2**970
    inside = np.where(np.abs(values) < beyond, values, 0).astype(np.float64)
    return np.where(values >= beyond, np.inf, np.where(values <= -beyond, -np.inf, inside))
