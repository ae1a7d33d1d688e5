"""The part of an address that a swizzle leaves alone."""

from tir.ir.arith import Linear, linear
from tir.ir.expr import Expr

CHUNK_BYTES, LINE_BYTES = 16, 128  # a swizzle XORs the number of a line into that of a chunk


def split_at_period(position: Expr, span: int, element_bytes: int) -> tuple[Expr, Expr]:
    """An element's position as whole periods of a swizzle, and the rest.

    Only the rest needs to be swizzled, and that is often the same in every iteration of a loop.
    """
    if not span:
        return position, 0
    period = span // CHUNK_BYTES * LINE_BYTES // element_bytes
    form = linear(position)
    terms = {atom: factor for atom, factor in form.terms.items() if factor % period == 0}
    periods = Linear(terms, form.constant // period * period)
    return periods.expr(), form.plus(periods, -1).expr()
