"""Drops the checks of indices that cannot fail, and lifts the others out of their loops.

`open_blocks` puts a check around each access that it guards. One that a store is sure to make
becomes a statement before the store, which leaves the store a plain one. That statement then leaves
each loop that it does not depend on. If its index is linear in the loop, checks of the first and
the last iteration stand for it.
"""

import itertools
from dataclasses import replace
from typing import TypeVar

from tir.analysis.facts import Facts
from tir.codegen.nodes import (
    Alloc,
    Check,
    Let,
    Store,
    allocated,
    bound_inside,
    descend,
    has_check,
    settle,
    stored_to,
    transform,
)
from tir.ir.arith import in_range, is_affine, solve, stride
from tir.ir.expr import TRUE, Expr, Load, Op, all_of, conjuncts, op
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stack import recursive
from tir.ir.stmt import Body, For
from tir.ir.traversal import rebuild, rewrite, variables
from tir.ir.tree import substitute, touched

T = TypeVar("T")


def lift_checks(program: Program) -> Program:
    return transform(program, _visit)


def _visit(stmt: Stmt, facts: Facts) -> Body:
    if not has_check(stmt):
        return (stmt,)
    match stmt:
        case Store():
            return _checks_first(stmt, facts)
        case Let(value=value):
            return descend(replace(stmt, value=_without_proved(value, facts)), facts, _visit)
    visited = descend(stmt, facts, _visit)
    match visited:
        case [For() as loop]:
            return _out_of(loop, facts)
    return visited


def _without_proved(root: T, facts: Facts) -> T:
    def rule(node: Op) -> Expr | None:
        if node.name != "check":
            return None
        place, extent, _ = node.args
        is_inside = all_of(in_range(place, 0, extent))
        return TRUE if is_affine(is_inside) and facts.proves(is_inside) else None

    return rewrite(root, rule, Op)


# Out of a store


def _checks_first(store: Store, facts: Facts) -> Body:
    on_indices = tuple(itertools.takewhile(is_affine, store.guards))
    rest = replace(store, guards=store.guards[len(on_indices) :])
    rest = _without_proved(rest, facts.given(on_indices))
    checks: list[Check] = []
    while True:
        rest = replace(rest, guards=conjuncts(*rest.guards))
        test = _first_check(rest.guards[:1] or (rest.target, rest.value))
        if test is None or store.target.buffer in touched(test):
            return *checks, replace(rest, guards=(*on_indices, *rest.guards))
        protects = store.target.buffer if test in rest.guards else None
        checks.append(Check(test, on_indices, protects))
        rest = rewrite(rest, {test: TRUE}.get, Op)


@recursive
def _first_check(exprs: tuple[Expr, ...]) -> Op | None:
    """An innermost check that is made whenever the expressions are evaluated."""
    for expr in exprs:
        match expr:
            case Op("select" | "and" | "or", (test, *_)):
                found = _first_check((test,))
            case Op("check", args):
                inner = _first_check(args)
                found = expr if inner is None else inner
            case Op(_, parts) | Load(_, parts):
                found = _first_check(parts)
            case _:
                found = None
        if found is not None:
            return found
    return None


# Out of a loop


def _out_of(loop: For, facts: Facts) -> Body:
    lifted: list[Stmt] = []
    own_variables = bound_inside(loop.body)
    own_buffers = stored_to(loop) | set(allocated(loop))

    def take(stmt: Stmt) -> Stmt | Body:
        if isinstance(stmt, Alloc | Let):
            return replace(stmt, body=rebuild(stmt.body, take))
        if not isinstance(stmt, Check):
            return stmt
        if variables(stmt) & own_variables or touched(stmt) & own_buffers:
            return stmt
        ends = _at_both_ends(stmt, loop)
        if ends is None:
            return stmt
        lifted.extend(settled for check in ends for settled in settle(check, facts))
        return ()

    body = rebuild(loop.body, take)
    return *dict.fromkeys(lifted), replace(loop, body=body)


def _at_both_ends(check: Check, loop: For) -> list[Check] | None:
    """Checks before a loop that fail just if one in it would, or None if there are none such."""
    if stride(check.test.args[0], loop.var) is None:
        return None
    start, stop, guards = loop.start, loop.stop, []
    for guard in check.guards:
        match solve(guard, loop.var):
            case (True, bound):
                stop = op("minimum", stop, bound)
            case (False, bound):
                start = op("maximum", start, bound)
            case _ if loop.var in variables(guard):
                return None
            case _:
                guards.append(guard)
    outside = replace(check, guards=(*guards, op("<", start, stop)))
    return [substitute(outside, {loop.var: end}) for end in (start, stop - 1)]
