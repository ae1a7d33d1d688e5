"""Computes a vector of integers in lanes of another width, where that gives the same."""

from tir.codegen.passes.short_lanes import WRAPPING
from tir.ir.arith import Ranges
from tir.ir.dtypes import DType, i32, index, u64
from tir.ir.expr import Expr, Op, cast, dtype_of, is_const
from tir.ir.intervals import is_within
from tir.ir.magnitudes import bounds
from tir.ir.traversal import find, variables

# These need their operands whole.
WHOLE = ("//", "%", "minimum", "maximum", "abs")


def fits_i32(expr: Expr, ranges: Ranges) -> bool:
    # A u64 in an index may stand for the low bits of a negative number, which `bounds` cannot know.
    has_wrapped = any(node.dtype is u64 for node in find(expr, Op))
    return not has_wrapped and is_within(bounds(expr, ranges), i32.limits)


def narrowed(expr: Expr, dtype: DType, lane: str, ranges: Ranges) -> Expr | None:
    """For an index that is about to be converted to `dtype`, a narrow integer that will do as well.

    Only the outermost operator is rewritten. Its operands become casts, to be narrowed in turn.
    """
    if not isinstance(expr, Op) or expr.dtype is not index or lane not in variables(expr):
        return None
    if dtype.is_integer and dtype.bytes < 8:
        wrapped = _low_bits(expr, dtype)
        if wrapped is not None:
            return wrapped
    if dtype.strong is index.strong or not fits_i32(expr, ranges):
        return None
    is_whole = expr.name in WHOLE or (expr.name == ">>" and _is_short_shift(expr, i32))
    if is_whole and all(fits_i32(arg, ranges) for arg in expr.args):
        return _in_type(expr, i32)
    return _low_bits(expr, i32)


def widened_first(expr: Expr, dtype: DType) -> Expr | None:
    """For bits of a narrow integer that are about to be widened, the same bits of the wide one.

    Several parts of one byte then share its widening, and x86 cannot shift bytes.
    """
    if not isinstance(expr, Op) or not expr.dtype.is_integer or expr.dtype.bytes >= i32.bytes:
        return None
    is_bits = expr.name in ("&", "|", "^") or (expr.name == ">>" and is_const(expr.args[1]))
    least, most = expr.dtype.limits
    is_plain = all(
        least <= arg <= most if isinstance(arg, int) else dtype_of(arg) is expr.dtype
        for arg in expr.args
    )
    return _in_type(expr, i32) if is_bits and is_plain and dtype.bytes >= i32.bytes else None


def _low_bits(expr: Op, dtype: DType) -> Expr | None:
    match expr.name, expr.args:
        case "cast", (operand,) if not dtype_of(operand).is_float:
            return cast(operand, dtype)
        case "select", (test, then, otherwise):
            return Op("select", (test, cast(then, dtype), cast(otherwise, dtype)), dtype)
    is_wrapping = expr.name in WRAPPING or (expr.name == "<<" and _is_short_shift(expr, dtype))
    return _in_type(expr, dtype) if is_wrapping else None


def _is_short_shift(shift: Op, dtype: DType) -> bool:
    by = shift.args[1]
    return isinstance(by, int) and 0 <= by < 8 * dtype.bytes


def _in_type(expr: Op, dtype: DType) -> Op:
    return Op(expr.name, tuple(cast(arg, dtype) for arg in expr.args), dtype)
