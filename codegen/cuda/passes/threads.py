"""Turns bound loops into the code of one thread: each becomes a variable, and a guard on the stores
that need fewer threads.
"""

import math
from dataclasses import replace

from tir.analysis.facts import Facts
from tir.codegen.cuda.nodes import AXES, LANE, leaves, runs_on_threads
from tir.codegen.nodes import If, Let, Store, allocated, bound_inside, under
from tir.errors import TargetLimit
from tir.ir.arith import interval, simplify
from tir.ir.expr import Expr, Var, all_of, conjuncts, op, select
from tir.ir.nodes import Stmt
from tir.ir.stmt import BLOCK_AXES, THREAD_AXES, THREAD_GROUPS, Body, For
from tir.ir.traversal import find, rebuild, variables
from tir.ir.tree import hull, substitute, touched

X = THREAD_AXES[0]


def launch_extents(kernel: Body, facts: Facts) -> dict[str, Expr]:
    """How many blocks or threads each axis needs."""
    extents: dict[str, Expr] = dict.fromkeys(AXES, 1)
    seen, unit = set(), 1
    for loop, path, _ in leaves(kernel):
        if not isinstance(loop, For) or not (axis := X if loop.kind == LANE else loop.axis):
            continue
        most = hull(loop.extent, [one for one in path if isinstance(one, For)], greatest=True)
        if most is not None and axis in THREAD_AXES:
            most = (
                bound * THREAD_GROUPS.get(loop.kind, 1)
                if math.isfinite(bound := interval(most, facts.ranges)[1])
                else None
            )
        if most is None or variables(most) & bound_inside(kernel):
            needed = (
                "a constant bound; split it by a constant, and bind that part"
                if axis in THREAD_AXES
                else "to be known before the launch"
            )
            raise TargetLimit(
                f"loop {loop.var} is bound to {loop.kind}, so its extent {loop.extent} needs"
                f" {needed}"
            )
        extents[axis] = (
            facts.decide(op("maximum", extents[axis], most))
            if axis in seen or axis in THREAD_AXES
            else most
        )
        seen.add(axis)
        unit = max(unit, int(loop.stop) if loop.kind == LANE else 1)
    for axis in seen & set(
        BLOCK_AXES
    ):  # a store outside an axis's loops runs on its first block, even if they are empty
        if any(
            isinstance(stmt, Store) and all(getattr(one, "axis", None) != axis for one in path)
            for stmt, path, _ in leaves(kernel)
        ):
            extents[axis] = facts.decide(op("maximum", extents[axis], 1))
    return {**extents, X: -(-int(extents[X]) // unit) * unit}


def as_one_thread(kernel: Body, axes: tuple[str, ...] = AXES) -> Body:
    """A store that is in no loop of one of `axes` runs where that coordinate is 0."""
    local = set(allocated(kernel))

    def visit(stmt: Stmt, around: tuple[For | Expr, ...], varying: frozenset[str]) -> Stmt | Body:
        """`around` has the bound loops, and the tests that no `if` can make, as a barrier may come
        to stand in it.
        """

        def inside(body: Body, *more: For | Expr, names: frozenset[str] = varying) -> Body:
            return rebuild(body, lambda child: visit(child, (*around, *more), names))

        match stmt:
            case Store():
                ignored = _ignored(around, stmt.same_along)
                return simplify(
                    substitute(
                        replace(
                            stmt, guards=conjuncts(*_guards(around, ignored, axes), *stmt.guards)
                        ),
                        ignored,
                    )
                )
            case If(test, body) if touched(test) or variables(test) & varying:
                return inside(body, test)
            case For(var, start, stop, body) if stmt.axis in BLOCK_AXES:
                return Let(
                    var,
                    simplify(start + Var(stmt.kind)),
                    under([op("<", Var(var), stop)], inside(body, stmt)),
                )
            case For(var, start, stop, body) if runs_on_threads(stmt):
                own = (
                    Var(X) % stop
                    if stmt.kind == LANE
                    else Var(stmt.axis or X) // THREAD_GROUPS.get(stmt.kind, 1)
                )
                return Let(var, simplify(start + own), inside(body, stmt, names=varying | {var}))
            case Let(var, value, body):
                value = _read_safely(stmt, around, axes, local) if touched(value) else value
                return Let(
                    var,
                    value,
                    inside(
                        body,
                        names=varying
                        | ({var} if variables(value) & {*varying, *THREAD_AXES} else set()),
                    ),
                )
        return rebuild(
            stmt, lambda child: visit(child, around, varying) if isinstance(child, Stmt) else child
        )

    return rebuild(kernel, lambda stmt: visit(stmt, (), frozenset()))


def _ignored(around: tuple[For | Expr, ...], once: tuple[str, ...]) -> dict[str, Expr]:
    """The thread loops of which a store runs only the first iteration: those it is the same along,
    and those bound again.
    """
    loops = [loop for loop in around if isinstance(loop, For) and loop.axis in THREAD_AXES]
    ignored: dict[str, Expr] = {}
    for at, loop in enumerate(loops):
        if loop.var in once or any(other.axis == loop.axis for other in loops[at + 1 :]):
            ignored[loop.var] = substitute(loop.start, ignored)
    return ignored


def _guards(
    around: tuple[For | Expr, ...], ignored: dict[str, Expr], axes: tuple[str, ...]
) -> list[Expr]:
    loops = {
        loop.axis or LANE: loop
        for loop in around
        if isinstance(loop, For) and loop.var not in ignored
    }
    tests = [op("==", Var(axis), 0) for axis in axes if axis not in loops and axis != X]
    group, lanes = (
        THREAD_GROUPS.get(loops[X].kind, 1) if X in loops else None,
        int(loops[LANE].stop) if LANE in loops else 1,
    )
    if group is not None and group < lanes:
        raise TargetLimit(
            f"an intrinsic or a fragment needs {lanes} threads, but each iteration of loop"
            f" {loops[X].var} has {group}"
        )
    if X in axes:
        tests.append(op("<", Var(X) if group is None else Var(X) % group, lanes))
    for one in around:
        if not isinstance(one, For):
            tests.append(one)
        elif one.axis in THREAD_AXES and one.var not in ignored:
            tests.append(op("<", Var(one.var), one.stop))
    return tests


def _read_safely(
    let: Let, around: tuple[For | Expr, ...], axes: tuple[str, ...], local: set[str]
) -> Expr:
    """A loop's bound, read by just the threads for which it exists."""
    used = variables((let.value, [one for one in around if not isinstance(one, For)]))
    loops = [loop for loop in around if isinstance(loop, For) and loop.axis in THREAD_AXES]
    if touched(let.value) & local:
        tests = [*_guards(around, ignored := _ignored(around, ()), axes), op(">=", Var(X), 0)]
        return substitute(select(all_of(tests), let.value, 0), ignored)
    own = {loop.var for loop in loops if loop.var in used}
    if any(
        inner.axis == loop.axis for loop in loops if loop.var in own for inner in find(let, For)
    ):
        raise TargetLimit(
            "a loop around a cooperative copy has a bound that each thread reads from data"
        )
    ignored = _ignored(around, tuple(loop.var for loop in loops if loop.var not in own))
    return substitute(select(all_of(_guards(around, ignored, ())), let.value, 0), ignored)
