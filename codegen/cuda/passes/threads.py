"""Turns bound loops into the code of one thread.

Each loop becomes a variable, and a guard on the stores that need fewer threads than the block has.
"""

import math
from dataclasses import replace

from tir.analysis.facts import Facts
from tir.codegen.cuda.nodes import AXES, LANE, located, runs_on_threads
from tir.codegen.nodes import If, Let, Store, allocated, bound_inside, under, with_children
from tir.errors import TargetLimit
from tir.ir.arith import ceil_div, interval, simplify
from tir.ir.expr import Expr, Var, all_of, conjuncts, op, select
from tir.ir.nodes import Stmt
from tir.ir.stmt import BLOCK_AXES, THREAD_AXES, THREAD_GROUPS, Body, For
from tir.ir.traversal import find, rebuild, variables
from tir.ir.tree import hull, substitute, touched

X = THREAD_AXES[0]
# What stands around a statement: the bound loops, and the tests that differ among threads. Such a
# test moves from its `if` onto the stores, as a barrier may come to stand beside them.
Around = tuple[For | Expr, ...]


def launch_extents(kernel: Body, facts: Facts) -> dict[str, Expr]:
    """How many blocks or threads each axis needs."""
    extents: dict[str, Expr] = dict.fromkeys(AXES, 1)
    seen: set[str] = set()
    unit = 1  # the threads along x come in multiples of the widest fragment's
    for loop, path, _ in located(kernel):
        if not isinstance(loop, For):
            continue
        axis = X if loop.kind == LANE else loop.axis
        if not axis:
            continue
        needed = _needed(loop, axis, path, kernel, facts)
        if axis in seen or axis in THREAD_AXES:
            needed = facts.decide(op("maximum", extents[axis], needed))
        extents[axis] = needed
        seen.add(axis)
        if loop.kind == LANE:
            unit = max(unit, int(loop.stop))

    # A store outside an axis's loops runs on its first block, even if those loops are empty.
    paths = [path for stmt, path, _ in located(kernel) if isinstance(stmt, Store)]
    for axis in seen & set(BLOCK_AXES):
        if not all(axis in _axes_of(path) for path in paths):
            extents[axis] = facts.decide(op("maximum", extents[axis], 1))
    return {**extents, X: ceil_div(int(extents[X]), unit) * unit}


def _axes_of(path: Body) -> set[str | None]:
    return {loop.axis for loop in path if isinstance(loop, For)}


def _needed(loop: For, axis: str, path: Body, kernel: Body, facts: Facts) -> Expr:
    """The most blocks or threads that one loop needs along its axis."""
    most = hull(loop.extent, [one for one in path if isinstance(one, For)], greatest=True)
    if most is not None and axis in THREAD_AXES:
        _, bound = interval(most, facts.ranges)
        most = bound * THREAD_GROUPS.get(loop.kind, 1) if math.isfinite(bound) else None
    if most is not None and not variables(most) & bound_inside(kernel):
        return most
    lack = "to be known before the launch"
    if axis in THREAD_AXES:
        lack = "a constant bound; split it by a constant, and bind that part"
    raise TargetLimit(
        f"loop {loop.var} is bound to {loop.kind}, so its extent {loop.extent} needs {lack}"
    )


def as_one_thread(kernel: Body, axes: tuple[str, ...] = AXES) -> Body:
    """A store that is in no loop of one of `axes` runs where that coordinate is 0."""
    local = set(allocated(kernel))

    def each(body: Body, around: Around, varying: frozenset[str]) -> Body:
        return rebuild(body, lambda stmt: visit(stmt, around, varying))

    def visit(stmt: Stmt, around: Around, varying: frozenset[str]) -> Stmt | Body:
        """`varying` has the variables that differ among a block's threads."""
        match stmt:
            case Store():
                ignored = _ignored(around, stmt.same_along)
                guards = conjuncts(*_guards(around, ignored, axes), *stmt.guards)
                return simplify(substitute(replace(stmt, guards=guards), ignored))
            case If(test, body) if touched(test) or variables(test) & varying:
                return each(body, (*around, test), varying)
            case For(var, start, stop, body) if stmt.axis in BLOCK_AXES:
                body = under([op("<", Var(var), stop)], each(body, (*around, stmt), varying))
                return Let(var, simplify(start + Var(stmt.kind)), body)
            case For(var, start, _, body) if runs_on_threads(stmt):
                body = each(body, (*around, stmt), varying | {var})
                return Let(var, simplify(start + _own_iteration(stmt)), body)
            case Let(var, value, body):
                if touched(value):
                    value = _read_safely(stmt, around, axes, local)
                if variables(value) & {*varying, *THREAD_AXES}:
                    varying |= {var}
                return Let(var, value, each(body, around, varying))
        return with_children(stmt, lambda child: visit(child, around, varying))

    return each(kernel, (), frozenset())


def _own_iteration(loop: For) -> Expr:
    """Which iteration of a loop over threads the running thread takes, counted from 0."""
    if loop.kind == LANE:
        return Var(X) % loop.stop
    return Var(loop.axis or X) // THREAD_GROUPS.get(loop.kind, 1)


def _thread_loops(around: Around) -> list[For]:
    return [loop for loop in around if isinstance(loop, For) and loop.axis in THREAD_AXES]


def _ignored(around: Around, once: tuple[str, ...]) -> dict[str, Expr]:
    """The thread loops of which a store runs only the first iteration, each with that iteration.

    They are those named in `once`, and those whose axis a loop inside them is bound to again.
    """
    loops = _thread_loops(around)
    ignored: dict[str, Expr] = {}
    for at, loop in enumerate(loops):
        if loop.var in once or any(other.axis == loop.axis for other in loops[at + 1 :]):
            ignored[loop.var] = substitute(loop.start, ignored)
    return ignored


def _guards(around: Around, ignored: dict[str, Expr], axes: tuple[str, ...]) -> list[Expr]:
    """The tests that pick the threads which run a store."""
    kept = [loop for loop in around if isinstance(loop, For) and loop.var not in ignored]
    loops = {loop.axis or LANE: loop for loop in kept}
    tests = [op("==", Var(axis), 0) for axis in axes if axis not in loops and axis != X]
    # An iteration along x has a group of threads, of which the store needs the first `lanes`.
    group = THREAD_GROUPS.get(loops[X].kind, 1) if X in loops else None
    lanes = int(loops[LANE].stop) if LANE in loops else 1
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


def _read_safely(let: Let, around: Around, axes: tuple[str, ...], local: set[str]) -> Expr:
    """A loop's bound, read by just the threads for which it exists."""
    used = variables((let.value, [one for one in around if not isinstance(one, For)]))
    loops = _thread_loops(around)
    if touched(let.value) & local:
        ignored = _ignored(around, ())
        tests = [*_guards(around, ignored, axes), op(">=", Var(X), 0)]
        return substitute(select(all_of(tests), let.value, 0), ignored)
    own = {loop.var for loop in loops if loop.var in used}
    bound_again = {inner.axis for inner in find(let, For)}
    if any(loop.axis in bound_again for loop in loops if loop.var in own):
        raise TargetLimit(
            "a loop around a cooperative copy has a bound that each thread reads from data"
        )
    ignored = _ignored(around, tuple(loop.var for loop in loops if loop.var not in own))
    return substitute(select(all_of(_guards(around, ignored, ())), let.value, 0), ignored)
