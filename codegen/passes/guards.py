"""Turns the guards that all stores in a loop obey into the loop's bounds, or into one test before
it.
"""

import functools
from collections.abc import Iterator, Set
from dataclasses import replace

from tir.analysis.facts import Facts
from tir.codegen.nodes import Prefetch, Store, bound_inside, descend, settle, transform, under
from tir.ir.arith import extreme, is_affine, slack, solve
from tir.ir.expr import Expr, op
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import variables


def hoist_guards(program: Program, avoid: Set[str] = frozenset()) -> Program:
    """Guards on the variables in `avoid` stay where they are."""
    return transform(program, functools.partial(_visit, avoid=avoid))


def _stores(
    body: Body, loops: tuple[For, ...] = ()
) -> Iterator[tuple[tuple[Expr, ...], tuple[For, ...]]]:
    """The guards of each statement that does something, and its loops."""
    for stmt in body:
        if not hasattr(stmt, "body") and not isinstance(
            stmt, Prefetch
        ):  # a barrier, for one, obeys no guard
            yield getattr(stmt, "guards", ()), loops
        yield from _stores(
            getattr(stmt, "body", ()) + getattr(stmt, "otherwise", ()),
            (*loops, stmt) if isinstance(stmt, For) else loops,
        )


def _relaxed(test: Expr, loops: tuple[For, ...]) -> Expr | None:
    """A test that holds if this one does in any iteration of the loops."""
    room = slack(test)
    for loop in reversed(loops):
        room = (
            None if room is None else extreme(room, loop.var, loop.start, loop.stop, greatest=True)
        )
    return None if room is None else op(">=", room, 0)


def _visit(stmt: Stmt, facts: Facts, avoid: Set[str]) -> Body:
    visit = functools.partial(_visit, avoid=avoid)
    if isinstance(stmt, Store):
        return settle(stmt, facts)
    if not isinstance(stmt, For) or stmt.axis:
        return descend(stmt, facts, visit)
    stores, inner = list(_stores(stmt.body)), bound_inside(stmt.body)
    candidates: dict[Expr, None] = {}
    for guards, loops in stores:
        for test in filter(is_affine, guards):
            if not variables(test) & inner:
                candidates[test] = None
            elif (
                (weaker := _relaxed(test, loops)) is not None
                and stmt.var in variables(weaker) - inner
                and not variables(weaker) & inner
            ):
                candidates[weaker] = None

    def is_obeyed(test: Expr) -> bool:
        inside = facts.inside(loop)
        return all(
            test in guards
            or functools.reduce(Facts.inside, loops, inside).given(guards).proves(test)
            for guards, loops in stores
        )

    loop, before = stmt, []
    for test in (test for test in candidates if not variables(test) & avoid):
        bound = solve(test, loop.var) if loop.kind in ("serial", "parallel") else None
        if (
            (bound is None and loop.var in variables(test))
            or facts.inside(loop).proves(test)
            or not is_obeyed(test)
        ):
            continue
        if bound is None:
            before.append(test)
            facts = facts.given([test])
        elif bound[0]:
            loop = replace(loop, stop=facts.decide(op("minimum", loop.stop, bound[1])))
        else:
            loop = replace(loop, start=facts.decide(op("maximum", loop.start, bound[1])))
    return under(before, descend(loop, facts, visit))
