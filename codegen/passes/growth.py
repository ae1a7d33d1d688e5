"""Bounds on an integer as polynomials in the sizes, which a kernel can test when it is called."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tir.ir.arith import Ranges
from tir.ir.dtypes import index, real
from tir.ir.expr import Expr, Op, Size, Var, cast, const, op
from tir.ir.intervals import Interval, magnitude
from tir.ir.magnitudes import bounds, loop_range
from tir.ir.stack import recursive

Monomial = tuple[str, ...]  # sizes, sorted, each as often as it is a factor
SMALL = 2**16  # a bound under this is better than any polynomial
MOST_POWER = 8  # that is multiplied out


@dataclass(frozen=True)
class Polynomial:
    """No coefficient is negative, so it grows with each size. A coefficient may be infinite."""

    terms: Mapping[Monomial, float]

    @staticmethod
    def constant(value: float) -> Polynomial:
        return Polynomial({(): float(value)} if value > 0 else {})

    def __add__(self, other: Polynomial) -> Polynomial:
        return self._termwise(operator.add, other)

    def _termwise(self, combine: Callable[[float, float], float], other: Polynomial) -> Polynomial:
        mine, theirs = self.terms, other.terms
        monomials = {**mine, **theirs}
        return Polynomial({one: combine(mine.get(one, 0), theirs.get(one, 0)) for one in monomials})

    def __mul__(self, other: Polynomial) -> Polynomial:
        terms: dict[Monomial, float] = {}
        for first, a in self.terms.items():
            for second, b in other.terms.items():
                both = tuple(sorted(first + second))
                terms[both] = terms.get(both, 0) + a * b
        return Polynomial(terms)

    def over(self, size: str) -> Polynomial:
        """A bound on its quotient by a size that is not 0."""
        parts = []
        for monomial, factor in self.terms.items():
            rest = Counter(monomial) - Counter([size])
            parts.append(Polynomial({tuple(sorted(rest.elements())): factor}))
        return sum(parts, ZERO)

    def union(self, other: Polynomial) -> Polynomial:
        """One that is never less than either."""
        return self._termwise(max, other)

    def at(self, size: float) -> float:
        """Its value if all sizes are the same."""
        return sum(
            factor * math.prod(float(size) for _ in monomial)
            for monomial, factor in self.terms.items()
        )

    def expr(self) -> Expr:
        """In doubles, which cannot wrap."""
        terms = []
        for monomial, factor in sorted(self.terms.items()):
            factors = [cast(Size(name), real) for name in monomial]
            if factor != 1 or not factors:
                factors.append(const(factor, real))
            terms.append(functools.reduce(functools.partial(op, "*"), factors))
        return functools.reduce(functools.partial(op, "+"), terms)


ZERO, ONE = Polynomial.constant(0), Polynomial.constant(1)


def divides(monomial: Monomial, multiples: Iterable[Monomial]) -> bool:
    """Whether it divides one of them."""
    return any(Counter(monomial) <= Counter(one) for one in multiples)


class Growth(NamedTuple):
    """How far an integer can get from zero, on each side."""

    below: Polynomial
    above: Polynomial

    @property
    def magnitude(self) -> Polynomial:
        return self.below.union(self.above)

    def union(self, other: Growth) -> Growth:
        return Growth(self.below.union(other.below), self.above.union(other.above))


def _lesser(one: Polynomial, other: Polynomial) -> Polynomial:
    """Of two bounds that both hold, the one that is better at sizes that are common."""
    return min(one, other, key=lambda bound: bound.at(SMALL))


@dataclass(frozen=True)
class Scope:
    """The variables at one place: their bounds at any sizes, and how they grow with the sizes."""

    ranges: Ranges = field(default_factory=dict)
    growths: Mapping[str, Growth] = field(default_factory=dict)
    _found: dict[Expr, Growth] = field(default_factory=dict, init=False)

    def bounds(self, expr: Expr) -> Interval:
        return bounds(expr, self.ranges)

    def over(self, var: str, start: Expr, stop: Expr) -> Scope:
        growth = Growth(self.growth(start).below, self.growth(stop).above)
        return self._with(var, loop_range(start, stop, self.ranges), growth)

    def naming(self, var: str, value: Expr) -> Scope:
        return self._with(var, self.bounds(value), self.growth(value))

    def _with(self, var: str, interval: Interval, growth: Growth) -> Scope:
        return Scope({**self.ranges, var: interval}, {**self.growths, var: growth})

    def limited(self, names: Iterable[str], most: int) -> Scope:
        """The scope in which these variables or scalars are no further from zero than this."""
        ranges = {**self.ranges, **dict.fromkeys(names, (-most, most))}
        return Scope(ranges, self.growths)

    @recursive
    def growth(self, expr: Expr) -> Growth:
        if expr not in self._found:
            self._found[expr] = self._growth(expr)
        return self._found[expr]

    def _growth(self, expr: Expr) -> Growth:
        low, high = self.bounds(expr)
        fixed = Growth(Polynomial.constant(-low), Polynomial.constant(high))
        if magnitude((low, high)) < SMALL or (growing := self._by_form(expr)) is None:
            return fixed
        return Growth(_lesser(fixed.below, growing.below), _lesser(fixed.above, growing.above))

    @recursive
    def _by_form(self, expr: Expr) -> Growth | None:
        match expr:
            case Size(name):
                return Growth(ZERO, Polynomial({(name,): 1}))
            case Var(name):
                return self.growths.get(name)
            case Op("select", (_, then, otherwise), dtype) if dtype is index:
                return self.growth(then).union(self.growth(otherwise))
            case Op(name, args, dtype) if dtype is index and name != "cast":
                return _of_operator(name, args[-1], *map(self.growth, args))
        return None


def _of_operator(name: str, last: Expr, a: Growth, b: Growth | None = None) -> Growth | None:
    """From the growths of the operands. Some rules need the `last` operand's own expression."""
    if b is None:
        return Growth(ZERO, a.magnitude) if name == "abs" else Growth(a.above + ONE, a.below)
    match name, last:
        case "+", _:
            return Growth(a.below + b.below, a.above + b.above)
        case "-", _:
            return Growth(a.below + b.above, a.above + b.below)
        case "*", _:
            return Growth(
                (a.below * b.above).union(a.above * b.below),
                (a.above * b.above).union(a.below * b.below),
            )
        case "minimum", _:
            return Growth(a.below.union(b.below), _lesser(a.above, b.above))
        case "maximum", _:
            return Growth(_lesser(a.below, b.below), a.above.union(b.above))
        case "%", _:
            return b
        case "//", int() as divisor if divisor > 0:
            share = Polynomial.constant(1 / divisor)
            return Growth(a.below * share + ONE, a.above * share)
        case "//", Size(divisor):
            return Growth(a.below.over(divisor) + ONE, a.above.over(divisor))
        case "//" | ">>", _:
            most = a.magnitude
        case "&" | "|" | "^", _:
            most = a.magnitude.union(b.magnitude) * Polynomial.constant(2)
        case "<<", int() as shift if 0 <= shift < 128:
            most = a.magnitude * Polynomial.constant(2**shift)
        case "**", int() as power if 0 <= power <= MOST_POWER:
            most = math.prod([a.magnitude] * power, start=ONE)
        case _:
            return None
    return Growth(most, most)
