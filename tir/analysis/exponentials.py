"""The algebra of `fuse_reductions`: by what factor a term changes when a running value does."""

import math
from typing import Any

from tir.expr import Expr, Op, dtype_of, is_const, number


def growth_rate(exponential: Op, variable: Expr) -> float | None:
    """The `c` for which `exponential` changes by the factor `exp(c * (a - b))` when `variable` goes from b to a, if any."""
    import sympy  # slow to import, and most programs never come here

    old, new = sympy.symbols("old new", real=True)

    def convert(part: Expr, value: Any) -> Any:
        match part:
            case _ if part == variable:
                return value
            case _ if is_const(part) and math.isfinite(number(part)):
                return sympy.Rational(float(number(part)))
            case Op("cast" | "neg" as name, (operand,), dtype) if dtype.is_float and dtype_of(operand).is_float:
                return convert(operand, value) * (-1 if name == "neg" else 1)
            case Op("+" | "-" | "*" | "/" as name, args, dtype) if dtype.is_float:
                a, b = (convert(arg, value) for arg in args)
                return a + b if name == "+" else a - b if name == "-" else a * b if name == "*" else a / b
            case Op(name, args):  # sympy is told nothing of it, least of all of floor and remainder
                return sympy.Function(f"f {name}", real=True)(*(convert(arg, value) for arg in args))
        return sympy.Symbol(repr(part), real=True)

    base = {"exp": sympy.E, "exp2": 2}.get(exponential.name) or convert(exponential.args[0], None)
    before, after = (convert(exponential.args[-1], value) for value in (old, new))
    rate = sympy.cancel(sympy.expand(before - after) / (old - new)) * sympy.log(base)
    return float(rate) if rate.is_number and rate.is_real else None
