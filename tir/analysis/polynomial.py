"""Products of sizes, which isl cannot multiply out."""

import functools
import operator
from typing import Any

from tir.ir.arith import Linear, product
from tir.ir.dtypes import index
from tir.ir.expr import Expr, Op, dtype_of
from tir.ir.stack import recursive

RING_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


@functools.lru_cache(maxsize=1024)
def multiplied_out(expr: Expr) -> Linear:
    """An index as a sum of monomials, spelled the same whatever the order of its factors."""
    import sympy  # slow to import, and most programs never come here

    atoms: dict[Any, Expr] = {}

    @recursive
    def convert(part: Expr) -> Any:
        match part:
            case int():
                return sympy.Integer(part)
            case Op("+" | "-" | "*" as name, (a, b)) if dtype_of(a) is dtype_of(b) is index:
                return RING_OPERATORS[name](convert(a), convert(b))
        # Division and remainder stay opaque: sympy simplifies Mod and floor wrongly.
        symbol = sympy.Symbol(repr(part))
        atoms[symbol] = part
        return symbol

    total = Linear({})
    for monomial, coefficient in sympy.expand(convert(expr)).as_coefficients_dict().items():
        if monomial == 1:
            term = Linear({}, 1)
        else:
            powers = sorted(monomial.as_powers_dict().items(), key=str)
            factors = [atoms[symbol] for symbol, power in powers for _ in range(power)]
            term = Linear({product(factors): 1})
        total = total.plus(term, int(coefficient))
    return total
