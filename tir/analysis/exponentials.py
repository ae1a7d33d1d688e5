"""The algebra of `fuse_reductions`: by what factor a term changes when a running value does.

sympy is slow to import and most programs never come here, so each function imports it.
"""

import math
import operator
from collections.abc import Mapping
from typing import Any

from tir.ir.expr import Expr, Op, dtype_of, is_const, number
from tir.ir.stack import recursive

ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def growth_rate(exponential: Op, variable: Expr) -> float | None:
    """The constant `c`, if there is one, for which the exponent is `c * variable + rest`.

    The exponent of an `exp2` is to the base 2, and any other to the base e.
    """
    import sympy

    first, second = sympy.symbols("old new", real=True)
    rise = _exponent(exponential, {variable: first}) - _exponent(exponential, {variable: second})
    rate = sympy.cancel(sympy.expand(rise) / (first - second))
    return float(rate) if rate.is_number and rate.is_real else None


def is_at_most_one(exponential: Op, extreme: Expr) -> bool:
    """Whether an exponential is surely at most 1, whatever finite value `extreme` has."""
    import sympy

    exponent = _exponent(exponential, {extreme: sympy.Symbol("extreme", real=True)})
    return bool(sympy.expand(exponent).is_nonpositive)


def _exponent(exponential: Op, symbols: Mapping[Expr, Any]) -> Any:
    """The exponent of an `exp`, an `exp2` or a `**`, in sympy's real arithmetic."""
    import sympy

    @recursive
    def convert(part: Expr) -> Any:
        if part in symbols:
            return symbols[part]
        if is_const(part) and math.isfinite(number(part)):
            return sympy.Rational(float(number(part)))
        if not isinstance(part, Op):
            return sympy.Symbol(repr(part), real=True)
        name, operands = part.name, list(map(convert, part.args))
        if name in ("cast", "rounded", "neg"):
            if part.dtype.is_float and dtype_of(part.args[0]).is_float:
                return -operands[0] if name == "neg" else operands[0]
        elif name in ARITHMETIC and part.dtype.is_float:
            return ARITHMETIC[name](*operands)
        elif name in ("maximum", "minimum"):
            for operand in operands:
                if operand in symbols.values():
                    excess = sympy.Dummy(nonnegative=True)
                    return operand + excess if name == "maximum" else operand - excess
        # Any other operator is an unknown function. sympy simplifies floor and remainder wrongly.
        return sympy.Function(f"f {name}", real=True)(*operands)

    *base, power = map(convert, exponential.args)
    return power * sympy.log(*base) if base else power
