"""Products of sizes, which isl cannot multiply out."""

import functools
from typing import Any

from tir.ir.arith import Linear, product
from tir.ir.dtypes import index
from tir.ir.expr import Expr, Op, dtype_of
from tir.ir.stack import recursive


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
                x, y = convert(a), convert(b)
                return x + y if name == "+" else x - y if name == "-" else x * y
        # Division and remainder stay opaque: sympy simplifies Mod and floor wrongly.
        atoms[symbol := sympy.Symbol(repr(part))] = part
        return symbol

    total = Linear({})
    for monomial, factor in sympy.expand(convert(expr)).as_coefficients_dict().items():
        powers = sorted(monomial.as_powers_dict().items(), key=str) if monomial != 1 else []
        term = product(atoms[symbol] for symbol, power in powers for _ in range(power))
        total = total.plus(Linear({term: 1}) if powers else Linear({}, 1), int(factor))
    return total
