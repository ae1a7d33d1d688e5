"""Indices whose quotients and remainders cancel."""

from tir.analysis.facts import Facts
from tir.ir.arith import Linear, is_affine, linear, simplify
from tir.ir.expr import Expr, Var, op
from tir.ir.traversal import variables
from tir.ir.tree import substitute


def without_quotients(index: Expr, facts: Facts) -> Expr:
    """An equal sum of variables times constants if there is one, and else the index itself.

    So `m // 100 * 100 + m // 10 % 10 * 10 + m % 10` is `m`.
    """
    if not is_affine(index) or all(isinstance(atom, Var) for atom in linear(index).terms):
        return index
    origin: dict[str, Expr] = dict.fromkeys(sorted(variables(index)), 0)
    start = simplify(substitute(index, origin))
    terms: dict[Expr, int] = {}
    for name in origin:
        step = simplify(substitute(index, origin | {name: 1}) - start)
        if not isinstance(step, int) or not isinstance(start, int):
            return index
        if step:
            terms[Var(name)] = step
    guess = simplify(Linear(terms).expr() + start)
    return guess if facts.proves(op("==", index, guess)) else index
