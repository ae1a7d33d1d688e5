"""Computes in 16 bits what a vectorized loop widens its bytes for, so that it gets more lanes.

In `u8((77 * i32(r) + 150 * i32(g)) >> 8)` the sum is below 2**16, whatever the bytes are.
"""

import itertools
import operator
from collections.abc import Callable

from tir.codegen.passes.vectors import widest_bytes
from tir.ir.dtypes import DType, i16, u16
from tir.ir.expr import Expr, Op, cast, dtype_of, is_const, number
from tir.ir.operators import COMPARISONS
from tir.ir.program import Program
from tir.ir.stack import recursive
from tir.ir.stmt import For
from tir.ir.traversal import rewrite

# The low bits of their results follow from the low bits of their operands.
WRAPPING = ("+", "-", "*", "neg", "&", "|", "^", "~")
# Each takes its least and its greatest value at corners of its operands' ranges.
MONOTONE: dict[str, Callable[..., int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "neg": operator.neg,
    "minimum": min,
    "maximum": max,
}
# The same, for a second operand that is a constant in this range.
BY_CONSTANT = {
    "<<": (operator.lshift, range(16)),
    ">>": (operator.rshift, range(16)),
    "//": (operator.floordiv, range(1, 2**15)),
}


def shorten_lanes(program: Program) -> Program:
    def rule(loop: For) -> For | None:
        if loop.kind != "vectorized":
            return None
        shortened = rewrite(loop, _shortened, Op)
        return shortened if widest_bytes(shortened) < widest_bytes(loop) else None

    return rewrite(program, rule, For)


def _is_wide(expr: Expr) -> bool:
    dtype = dtype_of(expr)
    return dtype.is_integer and not dtype.weak and dtype.bytes > 2


def _shortened(node: Op) -> Expr | None:
    """Wide integers end in a cast to a short one, or in a comparison."""
    if not any(map(_is_wide, node.args)):
        return None
    if node.name == "cast" and node.dtype.is_integer and node.dtype.bytes <= 2:
        low = _low_bits(node.args[0], u16)
        return None if low is None else cast(low, node.dtype)
    if node.name in COMPARISONS and (operands := _whole(node.args)):
        return Op(node.name, operands, node.dtype)
    return None


@recursive
def _low_bits(expr: Expr, short: DType) -> Expr | None:
    """The same as `cast(expr, short)`, with no wider value in it."""
    dtype = dtype_of(expr)
    if not isinstance(expr, Op) or not _is_wide(expr):
        is_short = dtype.bytes <= 2 and not dtype.is_float
        return cast(expr, short) if is_short or _constant(expr) is not None else None
    name, args = expr.name, expr.args
    if name == "cast":
        return _low_bits(args[0], short)
    if name in (*WRAPPING, "select") or (name == "<<" and _is_by_constant(expr)):
        tests, operands = (args[:1], args[1:]) if name == "select" else ((), args)
        low = [one for arg in operands if (one := _low_bits(arg, short)) is not None]
        return Op(name, (*tests, *low), short) if len(low) == len(operands) else None
    if name in ("minimum", "maximum", "abs") or _is_by_constant(expr):
        if whole := _whole(args):
            return cast(Op(name, whole, dtype_of(whole[0])), short)
    return None


def _whole(operands: tuple[Expr, ...]) -> tuple[Expr, ...] | None:
    """The operands in a short type that holds all their values."""
    if any(dtype_of(one).is_float for one in operands):
        return None
    ends = [end for one in operands for end in _range(one)]
    for short in (i16, u16):
        if short.limits[0] <= min(ends) and max(ends) <= short.limits[1]:
            low = [one for arg in operands if (one := _low_bits(arg, short)) is not None]
            return tuple(low) if len(low) == len(operands) else None
    return None


def _constant(expr: Expr) -> int | None:
    return int(number(expr)) if is_const(expr) and dtype_of(expr).is_integer else None


def _is_by_constant(expr: Op) -> bool:
    return expr.name in BY_CONSTANT and _constant(expr.args[1]) in BY_CONSTANT[expr.name][1]


@recursive
def _range(expr: Expr) -> tuple[int, int]:
    """Of an integer or a truth value. Where it may have wrapped, that is its type's whole range."""
    dtype = dtype_of(expr)
    if (value := _constant(expr)) is not None:
        return value, value
    if dtype.kind == "b":
        return 0, 1
    least, most = dtype.limits
    if dtype.weak or not isinstance(expr, Op) or any(dtype_of(x).is_float for x in expr.args):
        return least, most
    ranges = list(map(_range, expr.args))
    ends = [least, most]
    if expr.name in ("cast", "select"):
        ends = [end for one in ranges[expr.name == "select" :] for end in one]
    elif expr.name == "abs":
        ends = [0, *map(abs, ranges[0])]
    elif expr.name in MONOTONE or _is_by_constant(expr):
        function = MONOTONE.get(expr.name) or BY_CONSTANT[expr.name][0]
        ends = list(itertools.starmap(function, itertools.product(*ranges)))
    fits = all(least <= end <= most for one in (ends, *ranges) for end in one)
    return (min(ends), max(ends)) if fits else (least, most)
