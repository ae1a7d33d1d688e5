"""Makes arithmetic on Python's integers exact, as the proofs take it to be.

The emitters compute in 64 bits. A sum or a product that wraps still has the right low bits, and
those are all that an index or a store needs. A comparison, a division, a loop's bound or a
conversion to a float needs its operands whole. Where their bounds do not show that 64 bits hold
them, they are computed in 128, or modulo the divisor. What might outgrow that too is checked.

Bounds that grow with the sizes are tested when the kernel is called. A nest that would wrap at
sizes that can really occur gets two versions, and the one for small sizes stays as it is.

This file rewrites the statements, integer_values.py the expressions, and integer_widths.py says
what fits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tir.codegen.nodes import (
    BAD_SIZES,
    TOO_LARGE,
    Alloc,
    If,
    Inline,
    Let,
    Raw,
    Store,
    allocated,
    lowered_names,
    under,
)
from tir.codegen.passes.growth import ONE, Monomial, Polynomial, Scope
from tir.codegen.passes.integer_values import Values, wide_call
from tir.codegen.passes.integer_widths import (
    MOST_NARROW,
    MOST_WIDE,
    NARROW,
    WIDE,
    SizeTests,
    Version,
)
from tir.ir.arith import is_affine, solve
from tir.ir.dtypes import i64, real
from tir.ir.expr import Expr, Op, Scalar, Var, all_of, any_of, const, negate, op
from tir.ir.nodes import Stmt
from tir.ir.operators import COMPARISONS
from tir.ir.program import Program
from tir.ir.stack import recursive
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, rebuild, variables
from tir.ir.tree import claim, substitute

COMMON_DATA = 2**40  # a loop's bound from data is seldom past this
FAR = 2**62  # no loop gets from within this of 0 to the edge of 64 bits in any time that matters


def make_integers_exact(program: Program) -> Program:
    """It comes last: any algebra after it could make numbers that it has not seen."""
    kernel = SizeTests(set(_iteration_counts(program.body, Scope(), ONE)))
    body = _nests(program.body, kernel, lowered_names(program))
    tests = _beyond(kernel.narrow, MOST_NARROW) + _beyond(kernel.wide, MOST_WIDE) + kernel.refusals
    return replace(program, body=(*_refusing(tests, BAD_SIZES), *body))


def split_off_size_test(program: Program) -> tuple[Body, Program]:
    """The test of the sizes that the pass put first, if it did, and the program without that."""
    match program.body:
        case [If(body=[refusal]) as test, *rest] if refusal == _returning(BAD_SIZES):
            return (test,), replace(program, body=tuple(rest))
    return (), program


def _iteration_counts(body: Body, scope: Scope, count: Polynomial) -> Iterator[Monomial]:
    yield from count.terms
    for stmt in body:
        if isinstance(stmt, For):
            inner = scope.over(stmt.var, stmt.start, stmt.stop)
            yield from _iteration_counts(stmt.body, inner, count * scope.growth(stmt.extent).above)
        elif hasattr(stmt, "body"):
            inner = scope.naming(stmt.var, stmt.value) if isinstance(stmt, Let) else scope
            yield from _iteration_counts(stmt.body + getattr(stmt, "otherwise", ()), inner, count)


def _nests(body: Body, kernel: SizeTests, taken: set[str]) -> Body:
    @recursive
    def visit(stmt: Stmt) -> Body:
        general = _Statements(Version(kernel, taken), Scope())
        if isinstance(stmt, Alloc):
            return (Alloc(general.visit(stmt.buffers), _nests(stmt.body, kernel, taken)),)
        small = Version(kernel, taken, for_small_sizes=True)
        scalars = [one for one in dict.fromkeys(find(stmt, Scalar)) if one.dtype is i64]
        fast = _Statements(small, Scope()).by_magnitude(scalars, (stmt,))
        if not small.assumed.terms:
            return fast
        (are_large,) = _beyond(small.assumed, MOST_NARROW)
        return (If(negate(are_large), fast, general.statement(stmt)),)

    return rebuild(body, visit)


def _beyond(bound: Polynomial, most: float) -> list[Expr]:
    """The test that a bound is more than `most`, unless it is 0."""
    return [op(">", bound.expr(), const(most, real))] if bound.terms else []


def _refusing(tests: list[Expr], status: int) -> Body:
    return under([any_of(dict.fromkeys(tests))], (_returning(status),))


def _returning(status: int) -> Raw:
    return Raw((f"return {status};",))


def _launches(stmt: Stmt) -> bool:
    """Whether a statement is a CUDA kernel, or the host's code around one."""
    return any(loop.axis for loop in find(stmt, For))


def _cost(body: Body) -> int:
    """How many operations need more than plain 64-bit code."""
    return len(list(find(body, Inline)))


@dataclass(frozen=True)
class _Statements(Values):
    """Rewrites the statements at one place."""

    def statement(self, stmt: Stmt) -> Body:
        is_bound = isinstance(stmt, For) and stmt.axis
        if is_bound and self.host_refusals is not None:
            # Nothing may come between a kernel's loops, so the refusals go before them all.
            return self._statement(stmt)
        refusals: list[Expr] = []
        here = replace(self, host_refusals=refusals if _launches(stmt) else None)
        found = here._statement(stmt)
        return (*_refusing(refusals, TOO_LARGE), *found)

    def _statement(self, stmt: Stmt) -> Body:
        match stmt:
            case For():
                return self._loop(stmt)
            case Let():
                return self._let(stmt)
            case Store(target, value):
                without_value = rebuild(replace(stmt, value=0), self.visit)
                return (replace(without_value, value=self.converted(value, target.dtype)),)
        inner = replace(self, host_refusals=None)

        def rewritten(child: Any) -> Any:
            return inner.statement(child) if isinstance(child, Stmt) else self.visit(child)

        return (rebuild(stmt, rewritten),)

    def _inside(self, scope: Scope, body: Body, in_kernel: bool = False) -> Body:
        inner = _Statements(self.version, scope, self.host_refusals if in_kernel else None)
        return rebuild(body, inner.statement)

    def _loop(self, loop: For) -> Body:
        if loop.kind == "vectorized" and (solved := self._with_lanes_solved(loop)):
            return self._statement(solved)
        start, stop = self.clamped(loop.start), self.clamped(loop.stop)
        if self._may_be_cut_short(loop):
            runs = op("<", loop.start, loop.stop)
            overflows = op("or", op("<", loop.start, NARROW[0]), op(">", loop.stop, NARROW[1]))
            stop = self.unless(self.visit(op("and", runs, overflows)), stop, self.low(NARROW[0]))
        scope = self.scope.over(loop.var, loop.start, loop.stop)
        body = self._inside(scope, loop.body, in_kernel=bool(loop.axis))
        return (replace(loop, start=start, stop=stop, body=body),)

    def _may_be_cut_short(self, loop: For) -> bool:
        """Whether clamping a loop's bounds may drop iterations, and leave few enough to finish."""
        least_start, greatest_start = self.scope.bounds(loop.start)
        least_stop, greatest_stop = self.scope.bounds(loop.stop)
        at_top = greatest_start > FAR and greatest_stop > NARROW[1]
        at_bottom = least_stop < -FAR and least_start < NARROW[0]
        if not at_top and not at_bottom:
            return False
        return not (self.is_narrow(loop.start) and self.is_narrow(loop.stop))

    def _with_lanes_solved(self, loop: For) -> Let | None:
        """The emitter solves an inequality for the lane.

        If that may wrap, it is done here, and the solution gets a name.
        """
        in_scope = {loop.var, *self.scope.ranges}
        for test in find(loop.body, Op):
            if test.name not in COMPARISONS or not is_affine(test) or variables(test) - in_scope:
                continue
            solved = solve(test, loop.var)
            if solved is None or self.is_narrow(solved[1]):
                continue
            is_stop, bound = solved
            var = claim(f"{loop.var}_bound", self.version.taken)
            named = op("<" if is_stop else ">=", Var(loop.var), Var(var))
            clamped = op("minimum", op("maximum", bound, loop.start), loop.stop)
            return Let(var, clamped, (_swapped(loop, test, named),))
        return None

    def _let(self, let: Let) -> Body:
        if self.is_narrow(let.value):
            return self._narrow_lets(let, [])
        # A variable has 64 bits, so this takes two.
        whole = self.whole(let.value)
        low, high = let.var, claim(f"{let.var}_high", self.version.taken)
        least, greatest = self.scope.bounds(let.value)
        high_range = max(least, WIDE[0]) >> 64, min(greatest, WIDE[1]) >> 64
        scope = Scope({**self.scope.ranges, low: NARROW, high: high_range}, self.scope.growths)
        joined = Var(high) * 2**64 + Var(low) % 2**64
        body = self._inside(scope, substitute(let.body, {let.var: joined}))
        inner = Let(high, wide_call("low", wide_call("right", whole, 64)), body)
        return (Let(low, wide_call("low", whole), (inner,)),)

    def _narrow_lets(self, let: Let, from_data: list[Var]) -> Body:
        """Lets directly in one another, such as a loop's two bounds, share a test of magnitude."""
        inner = _Statements(self.version, self.scope.naming(let.var, let.value))
        if inner.scope.growth(Var(let.var)).magnitude.at(1) > COMMON_DATA:
            from_data = [*from_data, Var(let.var)]
        match let.body:
            case [Let() as second] if not _launches(second) and inner.is_narrow(second.value):
                body = inner._narrow_lets(second, from_data)
            case _:
                body = inner.by_magnitude(from_data, let.body)
        return (Let(let.var, self.low(let.value), body),)

    def by_magnitude(self, numbers: Sequence[Var | Scalar], body: Body) -> Body:
        """Numbers from data may need all their 64 bits, but seldom do.

        If they cost a body speed, it gets two versions.
        """
        general = self._inside(self.scope, body)
        if not numbers or not _cost(general):
            return general
        has_shared = any(buffer.scope == "shared" for buffer in allocated(body).values())
        if has_shared and not any(map(_launches, body)):
            return general  # two versions in one kernel would need the shared memory twice
        fast = self._inside(self.scope.limited([one.name for one in numbers], COMMON_DATA), body)
        if _cost(fast) == _cost(general):
            return general
        tests = []
        for number in numbers:
            tests += [op(">", number, -COMMON_DATA), op("<", number, COMMON_DATA)]
        return (If(all_of(tests), fast, general),)


@recursive
def _swapped(root: Any, old: Expr, new: Expr) -> Any:
    if isinstance(root, Op) and root == old:
        return new
    return rebuild(root, lambda child: _swapped(child, old, new))
