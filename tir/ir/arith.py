"""Quick algebra on indices: linear forms and intervals. What it cannot decide is left for isl."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

from tir.ir.dtypes import index
from tir.ir.expr import FALSE, TRUE, Const, Expr, Load, Op, Size, Var, dtype_of, op
from tir.ir.nodes import memoized
from tir.ir.operators import COMPARISONS, LOGIC
from tir.ir.stack import recursive
from tir.ir.traversal import find, rebuild, variables

T = TypeVar("T")
Interval: TypeAlias = tuple[Any, Any]  # the least and the greatest value; either may be infinite
Ranges: TypeAlias = Mapping[str, Interval]
NO_RANGES: Ranges = MappingProxyType({})
ANYTHING = (-math.inf, math.inf)


@dataclass(frozen=True, slots=True)
class Linear:
    """A sum of atoms, each times a whole number, and a constant."""

    terms: Mapping[Expr, int]
    constant: int = 0

    def plus(self, other: Linear, scale: int = 1) -> Linear:
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor * scale
        return Linear(
            {atom: factor for atom, factor in terms.items() if factor},
            self.constant + other.constant * scale,
        )

    def expr(self) -> Expr:
        total: Expr | None = None
        constant = self.constant
        for atom, factor in sorted(self.terms.items(), key=lambda term: term[1] < 0):
            term = atom if abs(factor) == 1 else atom * abs(factor)
            if total is None and factor < 0 and constant > 0:
                total, constant = constant, 0
            total = (
                (term if factor > 0 else -term)
                if total is None
                else total + term
                if factor > 0
                else total - term
            )
        return (
            constant
            if total is None
            else total + constant
            if constant > 0
            else total - -constant
            if constant
            else total
        )


@memoized
@recursive
def linear(expr: Expr) -> Linear:
    match expr:
        case int():
            return Linear({}, expr)
        case Op("+" | "-" as name, (a, b), dtype) if (
            dtype is index and dtype_of(a) is dtype_of(b) is index
        ):
            return linear(a).plus(linear(b), 1 if name == "+" else -1)
        case Op("neg", (a,)) if dtype_of(a) is index:
            return Linear({}).plus(linear(a), -1)
        case Op("*", (a, int() as factor) | (int() as factor, a)) if dtype_of(a) is index:
            return Linear({}).plus(linear(a), factor)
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
            (a0, a1), (b0, b1) = interval(a, ranges), interval(b, ranges)
            return min(a0, b0), max(a1, b1)
        case Op("neg", (a,), dtype) if dtype is index:
            a0, a1 = interval(a, ranges)
            return -a1, -a0
        case Op(name, (a, b), dtype) if dtype is index:
            return _combine(name, interval(a, ranges), interval(b, ranges))
    return ANYTHING


def _combine(name: str, a: Interval, b: Interval) -> Interval:
    match name:
        case "+":
            return a[0] + b[0], a[1] + b[1]
        case "-":
            return a[0] - b[1], a[1] - b[0]
        case "*":
            products = [x * y if x and y else 0 for x in a for y in b]
            return min(products), max(products)
        case "//" if b[0] == b[1] > 0:
            low, high = (x if math.isinf(x) else x // b[0] for x in a)
            return low, high
        case "//" if min(a[0], b[0]) >= 0:
            return 0, a[1]
        case "%" if b[0] >= 0:
            return 0, max(b[1] - 1, 0)
        case "minimum":
            return min(a[0], b[0]), min(a[1], b[1])
        case "maximum":
            return max(a[0], b[0]), max(a[1], b[1])
    return ANYTHING


def within(ranges: Ranges, var: str, start: Expr, stop: Expr) -> Ranges:
    """The ranges inside one more loop."""
    low = interval(start, ranges)[0]
    return {**ranges, var: (low, max(low, interval(stop, ranges)[1] - 1))}


def simplify(root: T, ranges: Ranges = NO_RANGES) -> T:
    """Tidies every index and comparison of indices. Arithmetic on data is never touched."""

    def visit(node: Any) -> Any:
        if not isinstance(node, Op):
            return rebuild(node, visit)
        return _simplified(
            node,
            tuple((name, ranges[name]) for name in sorted(variables(node)) if name in ranges)
            if ranges
            else (),
        )

    return visit(root)  # type: ignore[no-any-return]


@memoized
def _simplified(node: Op, known: tuple[tuple[str, Interval], ...]) -> Expr:
    ranges = dict(known)
    inner: Expr = rebuild(node, lambda child: simplify(child, ranges))
    return (
        tidy
        if isinstance(inner, Op) and (tidy := simplify_op(inner, ranges)) is not None
        else inner
    )


def simplify_op(node: Op, ranges: Ranges) -> Expr | None:
    """One step of `simplify`, for a node whose operands are tidy."""
    if any(dtype_of(arg) is not index for arg in node.args):
        return node.args[1] if node.name == "select" and node.args[1] == node.args[2] else None
    match node:
        case Op("//" | "%" as name, (a, int() as divisor)) if divisor > 0:
            quotient, remainder = _divide(linear(a), divisor, ranges)
            return quotient if name == "//" else remainder
        case Op("minimum" | "maximum" as name, (a, b)):
            low, high = interval(linear(a - b).expr(), ranges)
            return (
                (a if (high <= 0) == (name == "minimum") else b) if high <= 0 or low >= 0 else None
            )
        case Op(name, (a, b)) if name in COMPARISONS:
            low, high = interval(linear(a - b).expr(), ranges)
            outcomes = {
                bool(COMPARISONS[name](sign, 0))
                for sign in range(min(max(low, -1), 1), max(min(high, 1), -1) + 1)
            }
            return (TRUE if outcomes.pop() else FALSE) if len(outcomes) == 1 else None
        case Op("+" | "-" | "*" | "neg"):
            return _shortest(_rejoin(linear(node))).expr()
    return None


@recursive
def _divide(value: Linear, divisor: int, ranges: Ranges) -> tuple[Expr, Expr]:
    """The quotient and the remainder."""
    whole = Linear(
        {atom: factor // divisor for atom, factor in value.terms.items() if factor % divisor == 0}
    )
    rest = value.plus(whole, -divisor)
    low, high = interval(rest.expr(), ranges)
    if math.isfinite(high - low) and low // divisor == high // divisor:
        carry = Linear({}, low // divisor)
        return whole.plus(carry).expr(), rest.plus(carry, -divisor).expr()
    for common in sorted(
        {math.gcd(factor, divisor) for factor in rest.terms.values()} - {1}, reverse=True
    ):
        upper, lower = _divide(
            rest, common, ranges
        )  # (8 * a + b) // 16 is a // 2, if b stays under 8
        if not any(isinstance(atom, Op) and atom.name == "%" for atom in linear(lower).terms):
            quotient, remainder = _divide(linear(upper), divisor // common, ranges)
            return whole.plus(linear(quotient)).expr(), linear(remainder * common + lower).expr()
    remainder = Linear(rest.terms, rest.constant % divisor).expr() % divisor
    match list(rest.terms.items()):
        case [(Op("%", (inner, int() as first)), 1)] if first > 0 and first % divisor == 0:
            remainder = linear(inner + rest.constant % divisor).expr() % divisor
        case [(Op("//", (inner, int() as first)), 1)] if first > 0:
            return whole.plus(
                linear(linear(inner + rest.constant * first).expr() // (first * divisor))
            ).expr(), remainder
    return whole.plus(linear(rest.expr() // divisor)).expr(), remainder


@recursive
def _rejoin(value: Linear) -> Linear:
    """`x // d * d + x % d` is `x`."""
    for atom, factor in value.terms.items():
        match atom:
            case Op("%", (whole, int() as divisor)) if (
                value.terms.get(whole // divisor) == factor * divisor
            ):
                parts = Linear({atom: 1, whole // divisor: divisor})
                return _rejoin(value.plus(parts, -factor).plus(linear(whole), factor))
    return value


def _shortest(value: Linear) -> Linear:
    """isl spells `x % 2` as `x - x // 2 * 2` or as `(x + 1) // 2 * 2 - x`.

    Such terms must cancel, as they index registers.
    """
    opened = value
    for atom, factor in value.terms.items():
        match atom:
            case Op("%", (whole, int() as divisor)) if divisor > 0:
                opened = opened.plus(
                    Linear({atom: 1, whole // divisor: divisor}).plus(linear(whole), -1), -factor
                )
            case Op("//", (whole, 2)) if linear(whole).constant == 1:
                less = Linear(linear(whole).terms)
                opened = opened.plus(Linear({atom: 1, less.expr() // 2: 1}).plus(less, -1), -factor)
    for atom in list(opened.terms):
        match atom:
            case Op("//", (whole, int() as divisor)) if divisor > 0 and linear(whole).terms:
                first, scale = next(iter(linear(whole).terms.items()))
                if (count := opened.terms.get(first, 0)) % scale == 0 and count:
                    closed = opened.plus(
                        Linear({whole % divisor: 1, atom: divisor}).plus(linear(whole), -1),
                        count // scale,
                    )
                    opened = closed if len(closed.terms) < len(opened.terms) else opened
    return opened if len(opened.terms) < len(value.terms) else value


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


def stride(expr: Expr, var: str) -> int | None:
    """By how much an index grows when `var` grows by one, if that is a constant."""
    terms = dict(linear(expr).terms)
    factor = terms.pop(Var(var), 0)
    return None if var in variables(list(terms)) else factor


def slack(test: Expr) -> Expr | None:
    """An index that is 0 or more just when this inequality holds."""
    match test:
        case Op("<" | "<=" | ">" | ">=" as name, (a, b)) if dtype_of(a) is dtype_of(b) is index:
            return linear((b - a if name[0] == "<" else a - b) - int(name in ("<", ">"))).expr()
    return None


def sides(value: Expr) -> tuple[Expr, Expr]:
    """The equation `value == 0`, with what varies on the left."""
    form = linear(value)
    moving = Linear(
        {atom: factor for atom, factor in form.terms.items() if not is_invariant(atom)}
        or form.terms
    )
    sign = 1 if any(factor > 0 for factor in moving.terms.values()) else -1
    return Linear({}).plus(moving, sign).expr(), Linear({}).plus(moving.plus(form, -1), sign).expr()


def at_least_zero(value: Expr) -> Expr:
    """`value >= 0` as people write it: what varies on the left, and `<` rather than `<=`."""
    left, right = sides(value)
    return (
        op(">=", left, right)
        if linear(left - right) == linear(value)
        else op("<", left, linear(right + 1).expr())
    )


def solve(test: Expr, var: str) -> tuple[bool, Expr] | None:
    """An inequality as `(True, stop)`, meaning `var < stop`, or as `(False, start)`, meaning `var
    >= start`.
    """
    if (room := slack(test)) is None or not (factor := stride(room, var)):
        return None
    rest = simplify(room - Var(var) * factor)
    return (
        (False, simplify(-(rest // factor)))
        if factor > 0
        else (True, simplify((rest - factor) // -factor))
    )


@recursive
def extreme(expr: Expr, var: str, start: Expr, stop: Expr, greatest: bool) -> Expr | None:
    """A bound on an index while `var` runs through its range, or None if there is no plain one."""
    total: Expr = (form := linear(expr)).constant
    for atom, factor in form.terms.items():
        upwards = greatest == (factor > 0)
        match atom:
            case _ if var not in variables(atom):
                parts: list[Expr | None] = [atom]
            case Var():
                parts = [stop - 1 if upwards else start]
            case Op("%", (_, int() as divisor)) if divisor > 0:
                parts = [divisor - 1 if upwards else 0]
            case Op(name, args) if name in ("minimum", "maximum") or (
                name == "//" and interval(args[1])[0] > 0
            ):
                found = [
                    bound
                    for arg in args
                    if (bound := extreme(arg, var, start, stop, upwards)) is not None
                ]
                parts = [op(name, *found) if len(found) == 2 else None]
            case _:
                return None
        if parts[0] is None:
            return None
        total = total + parts[0] * factor
    return simplify(total)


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
            return all(dtype_of(arg) is index and is_affine(arg) for arg in args)
        case Op(name, args) if name in LOGIC or (name in ("&", "|") and expr.dtype.kind == "b"):
            return all(map(is_affine, args))
        case Op(dtype=dtype) if dtype is not index:
            return False
        case Op("select", (test, *args)) if is_affine(test):
            pass
        case Op("+" | "-" | "neg" | "abs" | "minimum" | "maximum", args):
            pass
        case Op("*", (a, int()) | (int(), a)):
            args = [a]
        case Op("//" | "%", (a, int() as divisor)) if divisor > 0:
            args = [a]
        case Op("<<" | ">>", (a, int() as shift)) if 0 <= shift < 63:
            args = [a]
        case _:
            return dtype_of(expr) is index and is_invariant(expr)
    return all(dtype_of(arg) is index and is_affine(arg) for arg in args)
