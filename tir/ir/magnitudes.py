"""How large an integer expression can get, for every operator and for data too.

`arith.interval` serves simplification, and knows less: these bounds would be wrong for an index
that a pass has reduced to its low bits.
"""

from tir.ir.arith import Ranges
from tir.ir.dtypes import i64, index
from tir.ir.expr import Const, Expr, Op, Scalar, Size, Var, dtype_of
from tir.ir.intervals import Interval, is_within, union
from tir.ir.operators import operator_bounds
from tir.ir.stack import recursive

MOST_SIZE = 2**62 - 1  # every call checks it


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


def loop_range(start: Expr, stop: Expr, ranges: Ranges, most_size: int = MOST_SIZE) -> Interval:
    """The values of a loop's variable, which has 64 bits."""
    least, greatest = i64.limits
    first, _ = bounds(start, ranges, most_size)
    _, last_stop = bounds(stop, ranges, most_size)
    low = min(max(first, least), greatest)
    high = min(last_stop, greatest) - 1
    return low, max(low, high)
