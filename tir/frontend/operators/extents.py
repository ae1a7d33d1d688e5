"""Extents and indices as polynomials, for the products of sizes that symbolic shapes bring."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeVar

from tir.ir.arith import Linear, interval, linear, product, simplify
from tir.ir.dtypes import index
from tir.ir.expr import Expr, Op, Size, Var, dtype_of
from tir.ir.traversal import rewrite, variables

T = TypeVar("T")
Monomial = tuple[Expr, ...]  # its factors, sorted
Polynomial = dict[Monomial, int]  # no coefficient is 0

LARGE_SIZE = 2**20  # what a symbolic size counts as, where sizes are compared


def normal(extent: Expr) -> Expr:
    """One spelling for all equal polynomials, so that extents can be compared with `==`."""
    return extent if isinstance(extent, int) else _spelled(_expanded(extent))


def count_of(extents: Iterable[Expr]) -> Expr:
    """The number of elements in a shape."""
    return normal(math.prod(extents))


def estimate(extents: Iterable[Expr]) -> int:
    """The number of elements in a shape, if every symbolic size is large."""
    count = rewrite(count_of(extents), lambda _: LARGE_SIZE, Size)
    assert isinstance(count, int)
    return count


def quotient(extent: Expr, divisor: Expr) -> Expr | None:
    """`extent / divisor`, if that is whole at every size."""
    if divisor == 0:
        return None
    whole, rest = _long_division(_expanded(extent), _expanded(divisor))
    return None if rest else _spelled(whole)


def is_below(value: Expr, bound: Expr, extents: Mapping[str, Expr]) -> bool:
    """Whether `0 <= value < bound` plainly holds, for variables that run from 0 to an extent."""
    steps: dict[Expr, Polynomial] = {}  # by the part of a term that varies
    for monomial, coefficient in _expanded(value).items():
        varying = [factor for factor in monomial if variables(factor)]
        if len(varying) > 1:
            return False
        fixed = tuple(factor for factor in monomial if factor not in varying)
        steps.setdefault(varying[0] if varying else 1, {})[fixed] = coefficient
    greatest: Expr = 0
    for varying_part, step in steps.items():
        most = _greatest(varying_part, extents)
        if most is None or not (_is_never_negative(step) or _spelled(step) in extents.values()):
            return False
        greatest += most * _spelled(step)
    return _is_never_negative(_expanded(bound - 1 - greatest))


def divided(value: Expr, divisor: Expr, extents: Mapping[str, Expr]) -> tuple[Expr, Expr] | None:
    """The quotient and the remainder without a division: `b` and `s` for `(b * S + s) // S`."""
    whole, rest = map(_spelled, _long_division(_expanded(value), _expanded(divisor)))
    return (whole, rest) if is_below(rest, divisor, extents) else None


def without_divisions(root: T, extents: Mapping[str, Expr]) -> T:
    """Works out the divisions by symbolic extents, which `simplify` leaves."""

    def rule(node: Op) -> Expr | None:
        if node.name not in ("//", "%") or node.dtype is not index:
            return None
        value, divisor = node.args
        if variables(divisor) or not variables(value) or divisor == 0:
            return None
        parts = divided(value, divisor, extents)
        return parts and parts[0 if node.name == "//" else 1]

    return rewrite(root, rule, Op)


def _greatest(varying: Expr, extents: Mapping[str, Expr]) -> Expr | None:
    """The greatest value of a factor that is never negative."""
    match varying:
        case int():
            return varying
        case Var(name) if name in extents:
            return extents[name] - 1
        case Op("%", (_, modulus)) if not variables(modulus) and interval(modulus)[0] >= 0:
            return modulus - 1
    return None


def _is_never_negative(polynomial: Polynomial) -> bool:
    return all(
        coefficient > 0 and all(interval(factor)[0] >= 0 for factor in monomial)
        for monomial, coefficient in polynomial.items()
    )


def _expanded(expr: Expr) -> Polynomial:
    form = linear(expr)
    total: Polynomial = {(): form.constant} if form.constant else {}
    for atom, coefficient in form.terms.items():
        match atom:
            case Op("*", (a, b)) if dtype_of(a) is dtype_of(b) is index:
                term = _times(_expanded(a), _expanded(b))
            case _:
                term = {(atom,): 1}
        total = _plus(total, term, coefficient)
    return total


def _plus(first: Polynomial, second: Polynomial, scale: int) -> Polynomial:
    total = dict(first)
    for monomial, coefficient in second.items():
        total[monomial] = total.get(monomial, 0) + scale * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def _times(first: Polynomial, second: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for factors, scale in first.items():
        terms = {tuple(sorted(factors + other, key=str)): count for other, count in second.items()}
        total = _plus(total, terms, scale)
    return total


def _order(monomial: Monomial) -> tuple[int, list[str]]:
    """It puts high degrees first, and multiplying two monomials by a third keeps their order."""
    return -len(monomial), list(map(str, monomial))


def _long_division(value: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    leading = min(divisor, key=_order)
    whole: Polynomial = {}
    while True:
        multiples = [
            monomial
            for monomial, coefficient in value.items()
            if Counter(leading) <= Counter(monomial) and coefficient % divisor[leading] == 0
        ]
        if not multiples:
            return whole, value
        monomial = min(multiples, key=_order)
        others = tuple((Counter(monomial) - Counter(leading)).elements())
        term = {others: value[monomial] // divisor[leading]}
        whole, value = _plus(whole, term, 1), _plus(value, _times(term, divisor), -1)


def _spelled(polynomial: Polynomial) -> Expr:
    monomials = sorted(filter(None, polynomial), key=_order)
    terms = {product(monomial): polynomial[monomial] for monomial in monomials}
    return simplify(Linear(terms, polynomial.get((), 0)).expr())
