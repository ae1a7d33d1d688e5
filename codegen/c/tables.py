"""Values that depend on just four bits, as weights of 4 bits do.

Their 16 possible values fit in one vector, from which one shuffle picks each lane's.
"""

from typing import NamedTuple

from tir.ir.dtypes import f32, i32, u8
from tir.ir.expr import Expr, Op, Var, cast, dtype_of, is_const, number
from tir.ir.traversal import rewrite

ENTRIES = 16
STEPS = ("cast", "+", "-", "*", "^", "neg")  # from the four bits to the value


class Lookup(NamedTuple):
    table: Expr  # in lane n, the value for the bits n
    position: Expr  # an i32, of which only the last four bits count


def as_lookup(expr: Expr, lane: str) -> Lookup | None:
    """An f32 that is made of four bits and constants alone."""
    if dtype_of(expr) is not f32:
        return None
    bits = expr
    while isinstance(bits, Op) and bits.name in STEPS:
        varying = [arg for arg in bits.args if not is_const(arg)]
        if len(varying) != 1:
            return None
        (bits,) = varying
    position = _position(bits)
    if position is None:
        return None
    each = cast(Var(lane), dtype_of(bits))
    return Lookup(rewrite(expr, lambda node: each if node == bits else None, Op), position)


def _position(bits: Expr) -> Expr | None:
    if not isinstance(bits, Op) or bits.dtype.weak or not bits.dtype.is_integer:
        return None
    match bits.name, bits.args:
        case "&", (word, mask) if is_const(mask) and number(mask) == ENTRIES - 1:
            return cast(word, i32)
        case ">>", (_, by) if bits.dtype is u8 and is_const(by) and number(by) == 4:
            return cast(bits, i32)
    return None
