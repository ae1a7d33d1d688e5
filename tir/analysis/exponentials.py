"""The algebra of `fuse_reductions`: by what factor a term changes when a running value does."""

import math
from collections.abc import Mapping
from typing import Any

from tir.ir.expr import Expr, Op, dtype_of, is_const, number
from tir.ir.stack import recursive


def growth_rate(exponential: Op, variable: Expr) -> float | None:
    """The `c` for which `exponential` changes by `exp(c * (a - b))`, or exp2's own, when `variable`
    goes from b to a, if any.
    """
    import sympy  # slow to import, and most programs never come here

    old, new = sympy.symbols("old new", real=True)
    before, after = (_exponent(exponential, {variable: value}) for value in (old, new))
    rate = sympy.cancel(sympy.expand(before - after) / (old - new))
    return float(rate) if rate.is_number and rate.is_real else None


def is_at_most_one(exponential: Op, extreme: Expr) -> bool:
    """Whether it surely is, whatever finite value `extreme` has."""
    import sympy

    return bool(
        sympy.expand(
            _exponent(exponential, {extreme: sympy.Symbol("extreme", real=True)})
        ).is_nonpositive
    )


def _exponent(exponential: Op, known: Mapping[Expr, Any]) -> Any:
    import sympy

    @recursive
    def convert(part: Expr) -> Any:
        match part:
            case _ if part in known:
                return known[part]
            case _ if is_const(part) and math.isfinite(number(part)):
                return sympy.Rational(float(number(part)))
            case Op("cast" | "rounded" | "neg" as name, (operand,), dtype) if (
                dtype.is_float and dtype_of(operand).is_float
            ):
                return convert(operand) * (-1 if name == "neg" else 1)
            case Op("+" | "-" | "*" | "/" as name, args, dtype) if dtype.is_float:
                a, b = map(convert, args)
                return (
                    a + b
                    if name == "+"
                    else a - b
                    if name == "-"
                    else a * b
                    if name == "*"
                    else a / b
                )
            case Op("maximum" | "minimum" as name, args) if own := [
                arg for arg in map(convert, args) if arg in known.values()
            ]:
                return own[0] + sympy.Dummy(nonnegative=True) * (1 if name == "maximum" else -1)
            case Op(name, args):  # sympy is told nothing of it, least of all of floor and remainder
                return sympy.Function(f"f {name}", real=True)(*map(convert, args))
        return sympy.Symbol(repr(part), real=True)

    *base, power = map(convert, exponential.args)
    return power * sympy.log(*base) if base else power
