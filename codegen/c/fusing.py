"""The one rule by which multiplications are fused with additions, for C and for CUDA.

Compilers are never left to choose, as they choose anew for each copy of an expression, and across
statements.
"""

from dataclasses import dataclass

from tir.ir.dtypes import DType
from tir.ir.expr import Expr, Op, cast, factors_of, op


@dataclass(frozen=True)
class MultiplyAdd:
    """A call of a function of scalars.h, or of its form for vectors, on operands of one type."""

    # "fma" for a * b + c, "fnma" for c - a * b, "plus_square" for c + a * a, or "minus_square"
    function: str
    operands: tuple[Expr, ...]
    dtype: DType


def multiply_add(expr: Op) -> MultiplyAdd | None:
    """A sum or a difference, fused with the first operand that is a product of its own type.

    The product may be negated.
    """
    if expr.name not in ("+", "-") or not expr.dtype.is_float:
        return None
    left, right = (cast(arg, expr.dtype) for arg in expr.args)
    if expr.name == "-":
        right = op("neg", right)
    return _fused(left, right, expr.dtype) or _fused(right, left, expr.dtype)


def _fused(term: Expr, addend: Expr, dtype: DType) -> MultiplyAdd | None:
    is_negated = False
    while isinstance(term, Op) and term.name == "neg":
        term, is_negated = term.args[0], not is_negated
    factors = factors_of(term)
    if factors is None:
        return None
    first, second = (cast(factor, dtype) for factor in factors)
    if first == second:  # written once, or nested squares would double the text each time
        return MultiplyAdd("minus_square" if is_negated else "plus_square", (addend, first), dtype)
    return MultiplyAdd("fnma" if is_negated else "fma", (first, second, addend), dtype)
