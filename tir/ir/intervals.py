"""Interval arithmetic: bounds on what each operator gives on Python's integers."""

import math
from typing import Any, TypeAlias

Interval: TypeAlias = tuple[Any, Any]  # the least and the greatest value; either may be infinite
ANYTHING = (-math.inf, math.inf)
MOST_BITS = 1000  # a larger bound counts as infinite


def is_within(inner: Interval, outer: Interval) -> bool:
    return bool(outer[0] <= inner[0] and inner[1] <= outer[1])


def union(one: Interval, other: Interval) -> Interval:
    return min(one[0], other[0]), max(one[1], other[1])


def magnitude(of: Interval) -> float:
    greatest: float = max(-of[0], of[1])
    return greatest


def capped(of: Interval) -> Interval:
    """An interval around this one, whose finite ends have `MOST_BITS` at most."""
    most = 2**MOST_BITS
    low = -math.inf if of[0] < -most else min(of[0], most)
    high = math.inf if of[1] > most else max(of[1], -most)
    return low, high


def add(a: Interval, b: Interval) -> Interval:
    return a[0] + b[0], a[1] + b[1]


def subtract(a: Interval, b: Interval) -> Interval:
    return a[0] - b[1], a[1] - b[0]


def negative(a: Interval) -> Interval:
    return -a[1], -a[0]


def absolute(a: Interval) -> Interval:
    return max(a[0], -a[1], 0), magnitude(a)


def minimum(a: Interval, b: Interval) -> Interval:
    return min(a[0], b[0]), min(a[1], b[1])


def maximum(a: Interval, b: Interval) -> Interval:
    return max(a[0], b[0]), max(a[1], b[1])


def multiply(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]  # 0 * inf would be NaN
    return min(corners), max(corners)


def divide(a: Interval, b: Interval) -> Interval:
    if b[0] < 0:
        return -magnitude(a), magnitude(a)
    if b[0] == 0 or math.isinf(b[1]):
        return union(a, (0, 0))
    corners = [x if math.isinf(x) else x // y for x in a for y in b]
    return min(corners), max(corners)


def remainder(a: Interval, b: Interval) -> Interval:
    return min(b[0] + 1, 0), max(b[1] - 1, 0)


def power(base: Interval, exponent: Interval) -> Interval:
    most = _raised(magnitude(base), max(exponent[1], 0))
    is_even = exponent[0] == exponent[1] and exponent[0] % 2 == 0
    least = 0 if base[0] >= 0 or is_even else -most
    return least, most


def _raised(base: float, exponent: float) -> float:
    """A bound on a power whose base and exponent are not negative."""
    if base <= 1 or exponent == 0:
        return 1
    if math.isinf(base) or exponent > MOST_BITS:
        return math.inf
    if (int(base).bit_length() - 1) * exponent > MOST_BITS:
        return math.inf
    exact: float = base**exponent
    return math.inf if exact > 2**MOST_BITS else exact


def shift_left(a: Interval, by: Interval) -> Interval:
    least_factor = 1 if by[0] >= 0 else 0  # a negative shift moves all bits out
    return multiply(a, (least_factor, _raised(2, max(by[1], 0))))


def shift_right(a: Interval, by: Interval) -> Interval:
    least_divisor = 2 ** min(max(by[0], 0), MOST_BITS)
    return union(divide(a, (least_divisor, least_divisor)), (0, 0))


def invert(a: Interval) -> Interval:
    return -a[1] - 1, -a[0] - 1


def same_bits(a: Interval, b: Interval) -> Interval:
    """All numbers that have no more bits than these."""
    low, high = union(a, b)
    if math.isinf(low) or math.isinf(high):
        return (0, math.inf) if low >= 0 else ANYTHING
    span = 2 ** max(-low - 1, high, 0).bit_length()
    least = 0 if low >= 0 else -span
    return least, span - 1


def mask(a: Interval, b: Interval) -> Interval:
    """Of `a & b`."""
    masks = [high for low, high in (a, b) if low >= 0]
    return (0, min(masks)) if masks else same_bits(a, b)
