"""Turns the guards that all stores in a loop obey into its bounds, or into one test before it."""

import functools
from collections.abc import Iterator, Set
from dataclasses import replace
from typing import NamedTuple

from tir.analysis.facts import Facts, is_intricate
from tir.codegen.nodes import Prefetch, Store, bound_inside, descend, settle, transform, under
from tir.ir.arith import is_affine, slack, solve
from tir.ir.expr import Expr, op
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import statements_in, variables
from tir.ir.tree import hull


def hoist_guards(program: Program, avoid: Set[str] = frozenset()) -> Program:
    """Guards on the variables in `avoid` stay where they are."""
    return transform(program, functools.partial(_visit, avoid=avoid))


class _Guarded(NamedTuple):
    """A statement that does something, with the loops around it that are inside the one at hand."""

    guards: tuple[Expr, ...]
    loops: tuple[For, ...]


def _guarded(body: Body, loops: tuple[For, ...] = ()) -> Iterator[_Guarded]:
    for stmt in body:
        if hasattr(stmt, "body"):
            inner = (*loops, stmt) if isinstance(stmt, For) else loops
            yield from _guarded(statements_in(stmt), inner)
        elif not isinstance(stmt, Prefetch):
            yield _Guarded(getattr(stmt, "guards", ()), loops)  # a barrier, for one, has none


def _candidates(loop: For, statements: list[_Guarded]) -> Iterator[Expr]:
    """The guards that use no inner loop, and of the others, what they imply of this loop."""
    inner = bound_inside(loop.body)
    for guards, loops in statements:
        for test in filter(is_affine, guards):
            if is_intricate(test):
                continue
            if not variables(test) & inner:
                yield test
                continue
            room = slack(test)
            most_room = None if room is None else hull(room, loops, greatest=True)
            if most_room is not None:
                used = variables(most_room)
                if loop.var in used and not used & inner:
                    yield op(">=", most_room, 0)


def _is_obeyed(test: Expr, statements: list[_Guarded], facts: Facts) -> bool:
    for guards, loops in statements:
        if test not in guards:
            if not functools.reduce(Facts.inside, loops, facts).knowing(guards).proves(test):
                return False
    return True


def _visit(stmt: Stmt, facts: Facts, avoid: Set[str]) -> Body:
    visit = functools.partial(_visit, avoid=avoid)
    if isinstance(stmt, Store):
        return settle(stmt, facts)
    if not isinstance(stmt, For) or stmt.axis:
        return descend(stmt, facts, visit)
    statements = list(_guarded(stmt.body))
    loop, before = stmt, []
    for test in dict.fromkeys(_candidates(stmt, statements)):
        if variables(test) & avoid:
            continue
        # The extent of an unrolled or a vectorized loop must stay constant.
        solved = solve(test, loop.var) if loop.kind in ("serial", "parallel") else None
        if solved is None and loop.var in variables(test):
            continue
        inside = facts.inside(loop)
        if inside.proves(test) or not _is_obeyed(test, statements, inside):
            continue
        if solved is None:
            before.append(test)
            facts = facts.knowing([test])
            continue
        is_stop, bound = solved
        if is_stop:
            loop = replace(loop, stop=facts.decide(op("minimum", loop.stop, bound)))
        else:
            loop = replace(loop, start=facts.decide(op("maximum", loop.start, bound)))
    return under(before, descend(loop, facts, visit))
