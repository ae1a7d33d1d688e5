"""Quick algebra on indices: linear forms and intervals. What it cannot decide is left for isl."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

from tir.ir import intervals
from tir.ir.dtypes import index
from tir.ir.expr import FALSE, TRUE, Const, Expr, Load, Op, Size, Var, dtype_of, op
from tir.ir.intervals import ANYTHING, Interval
from tir.ir.nodes import memoized
from tir.ir.operators import COMPARISONS, LOGIC
from tir.ir.stack import recursive
from tir.ir.traversal import LEAVES, find, rebuild, variables, variables_of

T = TypeVar("T")
Ranges: TypeAlias = Mapping[str, Interval]  # by the name of a variable
NO_RANGES: Ranges = MappingProxyType({})


@dataclass(frozen=True, slots=True)
class Linear:
    """A sum of atoms, each times a whole number, and a constant."""

    terms: Mapping[Expr, int]
    constant: int = 0

    def plus(self, other: Linear, scale: int = 1) -> Linear:
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor * scale
        left = {atom: factor for atom, factor in terms.items() if factor}
        return Linear(left, self.constant + other.constant * scale)

    def times(self, scale: int) -> Linear:
        return Linear({}).plus(self, scale)

    def expr(self) -> Expr:
        """The sum as people write it, which starts with a positive term if there is one."""
        if not self.terms:
            return self.constant
        (first, factor), *others = sorted(self.terms.items(), key=lambda term: term[1] < 0)
        constant = self.constant
        if factor > 0:
            total = _multiple(first, factor)
        elif constant > 0:
            total, constant = constant - _multiple(first, -factor), 0
        else:
            total = -_multiple(first, -factor)
        for atom, factor in others:
            term = _multiple(atom, abs(factor))
            total = total + term if factor > 0 else total - term
        if constant == 0:
            return total
        return total + constant if constant > 0 else total - abs(constant)


def _multiple(atom: Expr, factor: int) -> Expr:
    return atom if factor == 1 else atom * factor


def _are_indices(*exprs: Expr) -> bool:
    return all(dtype_of(expr) is index for expr in exprs)


@memoized
@recursive
def linear(expr: Expr) -> Linear:
    match expr:
        case int():
            return Linear({}, expr)
        case Op("+" | "-" as name, (a, b)) if _are_indices(expr, a, b):
            return linear(a).plus(linear(b), 1 if name == "+" else -1)
        case Op("neg", (a,)) if dtype_of(a) is index:
            return linear(a).times(-1)
        case Op("*", (a, int() as factor) | (int() as factor, a)) if dtype_of(a) is index:
            return linear(a).times(factor)
    return Linear({expr: 1})


@recursive
def interval(expr: Expr, ranges: Ranges = NO_RANGES) -> Interval:
    """Bounds on an integer expression."""
    match expr:
        case int():
            return expr, expr
        case Size():
            return 0, math.inf
        case Var(name):
            return ranges.get(name, ANYTHING)
        case Op("select", (_, a, b), dtype) if dtype is index:
            return intervals.union(interval(a, ranges), interval(b, ranges))
        case Op("neg", (a,), dtype) if dtype is index:
            return intervals.negative(interval(a, ranges))
        case Op(name, (a, b), dtype) if dtype is index:
            return _combine(name, interval(a, ranges), interval(b, ranges))
    return ANYTHING


def _combine(name: str, a: Interval, b: Interval) -> Interval:
    match name:
        case "+":
            return intervals.add(a, b)
        case "-":
            return intervals.subtract(a, b)
        case "*":
            return intervals.multiply(a, b)
        case "//" if b[0] == b[1] > 0:
            low, high = (x if math.isinf(x) else x // b[0] for x in a)
            return low, high
        case "//" if min(a[0], b[0]) >= 0:
            return 0, a[1]
        case "%" if b[0] >= 0:
            return intervals.remainder(a, b)
        case "minimum":
            return intervals.minimum(a, b)
        case "maximum":
            return intervals.maximum(a, b)
    return ANYTHING


def within(ranges: Ranges, var: str, start: Expr, stop: Expr) -> Ranges:
    """The ranges inside one more loop."""
    low = interval(start, ranges)[0]
    high = interval(stop, ranges)[1] - 1
    return {**ranges, var: (low, max(low, high))}


def simplify(root: T, ranges: Ranges = NO_RANGES) -> T:
    """Tidies every index and comparison of indices. Arithmetic on data is never touched."""
    if isinstance(root, LEAVES):
        return root
    if not isinstance(root, Op):
        return rebuild(root, lambda child: simplify(child, ranges))
    # Only the ranges of its own variables go into the key under which a result is kept.
    names = sorted(ranges.keys() & variables_of(root)) if ranges else []
    simplified: Any = _simplified(root, tuple([(name, ranges[name]) for name in names]))
    return simplified  # type: ignore[no-any-return]


@memoized
def _simplified(node: Op, known: tuple[tuple[str, Interval], ...]) -> Expr:
    ranges = dict(known)
    inner: Expr = rebuild(node, lambda child: simplify(child, ranges))
    tidy = simplify_op(inner, ranges) if isinstance(inner, Op) else None
    return inner if tidy is None else tidy


def simplify_op(node: Op, ranges: Ranges) -> Expr | None:
    """One step of `simplify`, for a node whose operands are tidy."""
    if not _are_indices(*node.args):
        has_equal_arms = node.name == "select" and node.args[1] == node.args[2]
        return node.args[1] if has_equal_arms else None
    match node:
        case Op("//" | "%" as name, (a, int() as divisor)) if divisor > 0:
            quotient, remainder = _divide(linear(a), divisor, ranges)
            return quotient if name == "//" else remainder
        case Op("minimum" | "maximum" as name, (a, b)):
            low, high = interval(_difference(a, b), ranges)
            if high <= 0:
                return a if name == "minimum" else b
            if low >= 0:
                return b if name == "minimum" else a
        case Op(name, (a, b)) if name in COMPARISONS:
            low, high = interval(_difference(a, b), ranges)
            signs = range(_sign(low), _sign(high) + 1)
            outcomes = {bool(COMPARISONS[name].compute(sign, 0)) for sign in signs}
            if len(outcomes) == 1:
                return TRUE if outcomes.pop() else FALSE
        case Op("+" | "-" | "*" | "neg"):
            return _tidy_sum(node)
    return None


@memoized
def _tidy_sum(node: Op) -> Expr:
    return _shortest(_rejoin(linear(node))).expr()


@memoized
def _difference(a: Expr, b: Expr) -> Expr:
    return linear(a - b).expr()


def _sign(number: float) -> int:
    return (number > 0) - (number < 0)


@recursive
def _divide(value: Linear, divisor: int, ranges: Ranges) -> tuple[Expr, Expr]:
    """The quotient and the remainder."""
    # The value is whole * divisor + rest.
    multiples = {atom: factor for atom, factor in value.terms.items() if factor % divisor == 0}
    whole = Linear({atom: factor // divisor for atom, factor in multiples.items()})
    rest = value.plus(whole, -divisor)

    low, high = interval(rest.expr(), ranges)
    if math.isfinite(high - low) and low // divisor == high // divisor:
        carry = Linear({}, low // divisor)
        return whole.plus(carry).expr(), rest.plus(carry, -divisor).expr()

    # Two steps may leave less than one: (8 * a + b) // 16 is a // 2, if b stays under 8.
    shared_factors = {math.gcd(factor, divisor) for factor in rest.terms.values()} - {1}
    for common in sorted(shared_factors, reverse=True):
        upper, lower = _divide(rest, common, ranges)
        if not any(isinstance(atom, Op) and atom.name == "%" for atom in linear(lower).terms):
            quotient, remainder = _divide(linear(upper), divisor // common, ranges)
            return whole.plus(linear(quotient)).expr(), linear(remainder * common + lower).expr()

    quotient = rest.expr() // divisor
    remainder = Linear(rest.terms, rest.constant % divisor).expr() % divisor
    match list(rest.terms.items()):
        case [(Op("%", (inner, int() as first)), 1)] if first > 0 and first % divisor == 0:
            remainder = linear(inner + rest.constant % divisor).expr() % divisor
        case [(Op("//", (inner, int() as first)), 1)] if first > 0:
            quotient = linear(inner + rest.constant * first).expr() // (first * divisor)
    return whole.plus(linear(quotient)).expr(), remainder


def _division_identity(dividend: Expr, divisor: int) -> Linear:
    """`x % d + x // d * d - x`. It is 0, so any multiple of it may be added to a sum."""
    parts = Linear({dividend % divisor: 1, dividend // divisor: divisor})
    return parts.plus(linear(dividend), -1)


@recursive
def _rejoin(value: Linear) -> Linear:
    """`x // d * d + x % d` is `x`."""
    for atom, factor in value.terms.items():
        match atom:
            case Op("%", (dividend, int() as divisor)):
                quotient = dividend // divisor
                match dividend:
                    case Op("//", (inner, int() as first)) if first > 0 < divisor:
                        quotient = inner // (first * divisor)
                if value.terms.get(quotient) == factor * divisor:
                    others = value.plus(Linear({atom: 1, quotient: divisor}), -factor)
                    return _rejoin(others.plus(linear(dividend), factor))
    return value


def _shortest(value: Linear) -> Linear:
    """isl spells `x % 2` as `x - x // 2 * 2` or as `(x + 1) // 2 * 2 - x`.

    Such terms must cancel, as they index registers.
    """
    respelled = _with_remainders(_without_remainders(value))
    return respelled if len(respelled.terms) < len(value.terms) else value


def _without_remainders(value: Linear) -> Linear:
    """The same sum, with `x % d` and `(x + 1) // 2` in terms of `x` and its quotient."""
    result = value
    for atom, factor in value.terms.items():
        match atom:
            case Op("%", (dividend, int() as divisor)) if divisor > 0:
                result = result.plus(_division_identity(dividend, divisor), -factor)
            case Op("//", (dividend, 2)) if linear(dividend).constant == 1:
                x = Linear(linear(dividend).terms)
                halves = Linear({atom: 1, x.expr() // 2: 1})  # they add up to x
                result = result.plus(halves.plus(x, -1), -factor)
    return result


def _with_remainders(value: Linear) -> Linear:
    """The same sum, with `x % d` for `x - x // d * d` wherever that leaves fewer terms."""
    for atom in list(value.terms):
        match atom:
            case Op("//", (dividend, int() as divisor)) if divisor > 0 and linear(dividend).terms:
                first, scale = next(iter(linear(dividend).terms.items()))
                count = value.terms.get(first, 0)
                if count and count % scale == 0:
                    closed = value.plus(_division_identity(dividend, divisor), count // scale)
                    if len(closed.terms) < len(value.terms):
                        value = closed
    return value


@memoized
def in_range(value: Expr, start: Expr, stop: Expr) -> tuple[Expr, Expr]:
    return op(">=", value, start), op("<", value, stop)


def ceil_div(value: Expr, divisor: int) -> Expr:
    return simplify((value + (divisor - 1)) // divisor)


def product(factors: Iterable[Expr]) -> Expr:
    total: Expr = 1
    for factor in factors:
        total = total * factor
    return simplify(total)


def row_major(indices: Iterable[Expr], extents: Iterable[Expr]) -> Expr:
    position: Expr = 0
    for one, extent in zip(indices, extents, strict=True):
        position = position * extent + one
    return simplify(position)


def unravelled(position: Expr, extents: Sequence[Expr]) -> list[Expr]:
    """The inverse of `row_major`.

    Where an extent is empty there is no position, and any divisor will do.
    """
    parts = []
    for extent in reversed(extents[1:]):
        divisor = max(extent, 1) if isinstance(extent, int) else extent
        parts.append(position % divisor)
        position = position // divisor
    return [position, *reversed(parts)]


@memoized
def stride(expr: Expr, var: str) -> int | None:
    """By how much an index grows when `var` grows by one, if that is a constant."""
    terms = dict(linear(expr).terms)
    factor = terms.pop(Var(var), 0)
    return None if var in variables(list(terms)) else factor


def slack(test: Expr) -> Expr | None:
    """An index that is 0 or more just when this inequality holds."""
    match test:
        case Op("<" | "<=" | ">" | ">=" as name, (a, b)) if _are_indices(a, b):
            difference = b - a if name in ("<", "<=") else a - b
            least = 1 if name in ("<", ">") else 0
            return linear(difference - least).expr()
    return None


def sides(value: Expr) -> tuple[Expr, Expr]:
    """The equation `value == 0`, with what varies on the left."""
    form = linear(value)
    varying = {atom: factor for atom, factor in form.terms.items() if not is_invariant(atom)}
    left = Linear(varying or form.terms)
    right = left.plus(form, -1)
    sign = 1 if any(factor > 0 for factor in left.terms.values()) else -1
    return left.times(sign).expr(), right.times(sign).expr()


def at_least_zero(value: Expr) -> Expr:
    """`value >= 0` as people write it: what varies on the left, and `<` rather than `<=`."""
    left, right = sides(value)
    if linear(left - right) == linear(value):
        return op(">=", left, right)
    return op("<", left, linear(right + 1).expr())


def solve(test: Expr, var: str) -> tuple[bool, Expr] | None:
    """An inequality as a bound on a variable.

    `(True, stop)` means `var < stop`, and `(False, start)` means `var >= start`.
    """
    room = slack(test)
    if room is None:
        return None
    factor = stride(room, var)
    if not factor:
        return None
    rest = simplify(room - Var(var) * factor)
    if factor > 0:
        return False, simplify(-(rest // factor))
    return True, simplify((rest - factor) // -factor)


@recursive
def extreme(expr: Expr, var: str, start: Expr, stop: Expr, greatest: bool) -> Expr | None:
    """A bound on an index while `var` runs through its range, or None if there is no plain one."""
    form = linear(expr)
    total: Expr = form.constant
    for atom, factor in form.terms.items():
        bound = _extreme_of_atom(atom, var, start, stop, greatest == (factor > 0))
        if bound is None:
            return None
        total = total + bound * factor
    return simplify(total)


def _extreme_of_atom(atom: Expr, var: str, start: Expr, stop: Expr, greatest: bool) -> Expr | None:
    if var not in variables(atom):
        return atom
    match atom:
        case Var():
            return stop - 1 if greatest else start
        case Op("%", (_, int() as divisor)) if divisor > 0:
            return divisor - 1 if greatest else 0
        case Op("minimum" | "maximum" | "//" as name, (a, b)):
            # A quotient grows with its dividend, but not with its divisor.
            if name == "//" and (interval(b)[0] <= 0 or var in variables(b)):
                return None
            first = extreme(a, var, start, stop, greatest)
            second = extreme(b, var, start, stop, greatest)
            if first is not None and second is not None:
                return op(name, first, second)
    return None


def is_invariant(expr: Expr) -> bool:
    """Whether an expression keeps one value through a call."""
    return not any(True for kind in (Var, Load) for _ in find(expr, kind))


@memoized
@recursive
def is_affine(expr: Expr) -> bool:
    """Whether isl can express this index or condition exactly."""
    match expr:
        case int() | Var() | Size():
            return True
        case Const(dtype=dtype):
            return dtype.kind == "b"
        case Op(name, args) if name in COMPARISONS:
            return _are_affine_indices(*args)
        case Op(name, args) if name in LOGIC or (name in ("&", "|") and expr.dtype.kind == "b"):
            return all(map(is_affine, args))
        case Op(dtype=dtype) if dtype is not index:
            return False
        case Op("select", (test, *arms)) if is_affine(test):
            return _are_affine_indices(*arms)
        case Op("+" | "-" | "neg" | "abs" | "minimum" | "maximum", args):
            return _are_affine_indices(*args)
        case Op("*", (a, int()) | (int(), a)):
            return _are_affine_indices(a)
        case Op("//" | "%", (a, int() as divisor)) if divisor > 0:
            return _are_affine_indices(a)
        case Op("<<" | ">>", (a, int() as shift)) if 0 <= shift < 63:
            return _are_affine_indices(a)
    # isl takes any other index that keeps one value through the call for a parameter.
    return dtype_of(expr) is index and is_invariant(expr)


def _are_affine_indices(*exprs: Expr) -> bool:
    return all(dtype_of(expr) is index and is_affine(expr) for expr in exprs)
