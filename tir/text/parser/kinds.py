"""What is known of a number before the program runs, and so which types can hold it."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from tir.ir.arith import Ranges
from tir.ir.dtypes import DType, i64, index, promote
from tir.ir.expr import Expr, Op, const, dtype_of, is_const, is_held_by, number
from tir.ir.intervals import ANYTHING, Interval, is_within, magnitude, union
from tir.ir.magnitudes import bounds
from tir.ir.stack import recursive

MOST_LITERALS = 8  # of a number that may be one of more, only the type and the bounds are kept


@dataclass(frozen=True)
class Kind:
    """A type, and what is known of the values that a number of it takes."""

    dtype: DType
    bounds: Interval = ANYTHING  # of an integer or a boolean
    literals: frozenset[Expr] | None = None  # of a Python number, if it is surely one of these

    @staticmethod
    def of(expr: Expr, ranges: Ranges) -> Kind:
        dtype = dtype_of(expr)
        if not dtype.weak:
            return Kind.any(dtype)
        return Kind(dtype, ANYTHING if dtype.is_float else bounds(expr, ranges), _literals(expr))

    @staticmethod
    def any(dtype: DType) -> Kind:
        """That of a number which may have any value of a type."""
        if dtype.is_float:
            return Kind(dtype)
        least, greatest = dtype.limits
        return Kind(dtype, (int(least), int(greatest)))

    def union(self, other: Kind) -> Kind:
        """With another of the same type."""
        literals = _either(self.literals, other.literals)
        return Kind(self.dtype, union(self.bounds, other.bounds), literals)

    def fits(self, dtype: DType) -> bool:
        """Whether a type holds the number exactly."""
        if dtype is self.dtype or self.dtype.kind == "b":
            return True
        if not dtype.is_float:
            are_integers = dtype.is_integer and self.dtype.is_integer
            return are_integers and (dtype is index or is_within(self.bounds, dtype.limits))
        if self.literals is not None:
            return all(is_held_by(one, dtype) for one in self.literals)
        if self.dtype.is_float:
            return promote(self.dtype.strong, dtype.strong) is dtype.strong
        return bool(magnitude(self.bounds) <= 2**dtype.strong.digits)

    def rounds_to(self, dtype: DType) -> bool:
        """Whether a type holds the number, or is a float that only rounds this Python number."""
        if self.fits(dtype):
            return True
        if not self.dtype.weak or not dtype.is_float:
            return False
        if self.literals is None:
            return not dtype.is_small_float  # it may overflow
        return all(
            math.isclose(number(const(number(one), dtype)), number(one), rel_tol=2**-7)
            for one in self.literals
        )


@recursive
def _literals(expr: Expr) -> frozenset[Expr] | None:
    if isinstance(expr, Op) and expr.name == "select":
        return _either(_literals(expr.args[1]), _literals(expr.args[2]))
    return frozenset([expr]) if is_const(expr) else None


def _either(one: frozenset[Expr] | None, other: frozenset[Expr] | None) -> frozenset[Expr] | None:
    if one is None or other is None or len(one | other) > MOST_LITERALS:
        return None
    return one | other


def promoted(kinds: Iterable[Kind]) -> DType:
    return functools.reduce(promote, (kind.dtype for kind in kinds))


def absorbing(kinds: Collection[Kind]) -> DType | None:
    """The one NumPy type among these, if it is a float or i64.

    A Python number that it holds can be taken for one of its own.
    """
    match list({kind.dtype for kind in kinds if not kind.dtype.weak}):
        case [only] if only.is_float or only is i64:
            return only
    return None
