"""How large an integer expression can get, for every operator and for data too.

`arith.interval` serves simplification, and knows less: it would be wrong for an index that a pass
has reduced to its low bits.
"""

import math
from collections.abc import Callable

from tir.ir.arith import ANYTHING, Interval, Ranges
from tir.ir.dtypes import i64, index
from tir.ir.expr import Const, Expr, Op, Scalar, Size, Var, dtype_of
from tir.ir.stack import recursive

MOST_SIZE = 2**62 - 1  # every call checks it
MOST_BITS = 1000  # a larger bound counts as infinite


@recursive
def bounds(expr: Expr, ranges: Ranges, most_size: int = MOST_SIZE) -> Interval:
    """The least and the greatest value of an integer or a boolean.

    A variable that has no range is any i64.
    """
    dtype = dtype_of(expr)
    match expr:
        case int():
            return expr, expr
        case Const(value):
            return int(value), int(value)
        case Size():
            return 0, most_size
        case Var(name):
            return ranges.get(name, i64.limits)
        case Scalar(name) if name in ranges:
            return ranges[name]
        case Op("cast", (operand,)) if not dtype_of(operand).is_float and dtype.kind != "b":
            inner = bounds(operand, ranges, most_size)
            return inner if dtype is index or is_within(inner, dtype.limits) else dtype.limits
        case Op("select", (_, then, otherwise)) if dtype is index:
            return union(bounds(then, ranges, most_size), bounds(otherwise, ranges, most_size))
        case Op(name, args) if dtype is index and name != "cast":
            return operator_bounds(name, *(bounds(arg, ranges, most_size) for arg in args))
    least, greatest = dtype.limits
    return int(least), int(greatest)


def operator_bounds(name: str, *operands: Interval) -> Interval:
    """The bounds of an operator on Python's integers, from those of its operands."""
    low, high = _RULES[name](*operands)
    most = 2**MOST_BITS
    return -math.inf if low < -most else min(low, most), math.inf if high > most else max(
        high, -most
    )


def loop_range(start: Expr, stop: Expr, ranges: Ranges, most_size: int = MOST_SIZE) -> Interval:
    """The values of a loop's variable, which has 64 bits."""
    least, greatest = i64.limits
    low = min(max(bounds(start, ranges, most_size)[0], least), greatest)
    high = min(bounds(stop, ranges, most_size)[1], greatest) - 1
    return low, max(low, high)


def is_within(inner: Interval, outer: Interval) -> bool:
    return bool(outer[0] <= inner[0] and inner[1] <= outer[1])


def union(one: Interval, other: Interval) -> Interval:
    return min(one[0], other[0]), max(one[1], other[1])


def magnitude(of: Interval) -> float:
    return max(-of[0], of[1])  # type: ignore[no-any-return]


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _quotient(a: Interval, b: Interval) -> Interval:
    if b[0] < 0:
        return -magnitude(a), magnitude(a)
    if b[0] == 0 or math.isinf(b[1]):
        return union(a, (0, 0))
    corners = [x if math.isinf(x) else x // y for x in a for y in b]
    return min(corners), max(corners)


def _raised(base: float, exponent: float) -> float:
    """For a base and an exponent that are not negative."""
    if base <= 1 or exponent == 0:
        return 1
    is_huge = (
        math.isinf(base)
        or exponent > MOST_BITS
        or (int(base).bit_length() - 1) * exponent > MOST_BITS
    )
    power = math.inf if is_huge else base**exponent
    return math.inf if power > 2**MOST_BITS else power


def _power(base: Interval, exponent: Interval) -> Interval:
    most = _raised(magnitude(base), max(exponent[1], 0))
    is_even = exponent[0] == exponent[1] and exponent[0] % 2 == 0
    return 0 if base[0] >= 0 or is_even else -most, most


def _shifted_left(a: Interval, by: Interval) -> Interval:
    return _product(a, (1 if by[0] >= 0 else 0, _raised(2, max(by[1], 0))))


def _shifted_right(a: Interval, by: Interval) -> Interval:
    least = min(max(by[0], 0), MOST_BITS)
    return union(_quotient(a, (2**least, 2**least)), (0, 0))


def _bits(a: Interval, b: Interval) -> Interval:
    """All numbers that have no more bits than these."""
    low, high = union(a, b)
    if math.isinf(low) or math.isinf(high):
        return (0, math.inf) if low >= 0 else ANYTHING
    span = 2 ** max(-low - 1, high, 0).bit_length()
    return 0 if low >= 0 else -span, span - 1


def _masked(a: Interval, b: Interval) -> Interval:
    masks = [high for low, high in (a, b) if low >= 0]
    return (0, min(masks)) if masks else _bits(a, b)


_RULES: dict[str, Callable[..., Interval]] = {
    "+": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "-": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "*": _product,
    "//": _quotient,
    "%": lambda a, b: (min(b[0] + 1, 0), max(b[1] - 1, 0)),
    "**": _power,
    "neg": lambda a: (-a[1], -a[0]),
    "~": lambda a: (-a[1] - 1, -a[0] - 1),
    "abs": lambda a: (max(a[0], -a[1], 0), magnitude(a)),
    "minimum": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "maximum": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "<<": _shifted_left,
    ">>": _shifted_right,
    "&": _masked,
    "|": _bits,
    "^": _bits,
}
