"""Gives full tiles a version without guards. A tile is a nest of unrolled and vectorized loops."""

from collections.abc import Iterator
from dataclasses import replace

from tir.analysis.facts import Facts
from tir.codegen.nodes import (
    Alloc,
    Check,
    If,
    Prefetch,
    Store,
    bound_inside,
    descend,
    settle,
    transform,
    under,
)
from tir.ir.arith import at_least_zero, is_affine, slack, solve
from tir.ir.expr import Expr, Load, Op, Var, all_of, conjuncts, negate, op, select
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, size_names, variables
from tir.ir.tree import hull, touched


def separate_full_tiles(program: Program) -> Program:
    return transform(program, _visit)


def _visit(stmt: Stmt, facts: Facts) -> Body:
    if not isinstance(stmt, For):
        return descend(stmt, facts, _visit)
    if stmt.kind in ("serial", "parallel"):
        return tuple(part for loop in descend(stmt, facts, _visit) for part in _peeled(loop, facts))
    inner, known = bound_inside(stmt), facts
    full = []  # the tests under which the tile is full
    for test in dict.fromkeys(_fullness_tests(stmt, ())):
        if variables(test) & inner or known.proves(test) or known.proves(negate(test)):
            continue
        full.append(test)
        known = known.given([test])
    fast = tuple(part for loop in settle(stmt, known) for part in _unswitched(loop, known))
    if not full:
        return fast
    is_full = all_of(full)
    return (If(is_full, fast, _edges(stmt, full, facts.given([negate(is_full)]))),)


def _edges(tile: For, full: list[Expr], facts: Facts) -> Body:
    """The tiles that are not full.

    At fixed sizes, the edge that cuts the vectors gets a version of its own, in which it is known
    where each vector ends.
    """
    lanes = {loop.var for loop in find(tile, For) if loop.kind == "vectorized"}
    guards = [test for store in find(tile, Store) for test in store.guards]
    cutting = variables([test for test in guards if variables(test) & lanes])
    whole_vectors = [test for test in full if variables(test) <= cutting]
    if not whole_vectors or whole_vectors == full or size_names(full):
        return settle(tile, facts)
    uncut = settle(tile, facts.given(whole_vectors))
    cut = settle(tile, facts.given([negate(all_of(whole_vectors))]))
    return (If(all_of(whole_vectors), uncut, cut),)


def _fullness_tests(stmt: Stmt, tile: tuple[For, ...]) -> Iterator[Expr]:
    """For each inequality that usually holds, a test that it holds all through the tile."""
    inner = tile
    if isinstance(stmt, For) and stmt.kind in ("unrolled", "vectorized"):
        inner = (*tile, stmt)
    for child in getattr(stmt, "body", ()):
        yield from _fullness_tests(child, inner)
    for test in (*_usual_tests(stmt), *_idle_clamps(stmt, {loop.var for loop in tile})):
        for part in filter(is_affine, conjuncts(test)):
            room = slack(part)
            least_room = None if room is None else hull(room, tile, greatest=False)
            if least_room is not None:
                yield at_least_zero(least_room)


def _usual_tests(stmt: Stmt) -> Iterator[Expr]:
    """The guards of a statement, and the tests under which its selections read memory."""
    if isinstance(stmt, If):
        yield stmt.test
    if isinstance(stmt, Store | Check):
        yield from stmt.guards
        for node in find(stmt, Op):
            if node.name == "select":
                test, then, otherwise = node.args
                yield negate(test) if touched(otherwise) and not touched(then) else test


def _idle_clamps(stmt: Stmt, moving: set[str]) -> Iterator[Expr]:
    """The tests under which no index that moves through the tile is held at a border."""
    for load in find(stmt, Load) if isinstance(stmt, Store) else ():
        for node in find(load.indices, Op):
            if node.name in ("minimum", "maximum"):
                for free, border in (node.args, node.args[::-1]):
                    if variables(free) & moving and not variables(border):
                        yield op("<=" if node.name == "minimum" else ">=", free, border)


def _unswitched(tile: Stmt, facts: Facts) -> Body:
    """Two versions, if a selection is the same all through the tile, as a folded init's is."""
    inner = bound_inside(tile)
    for node in find(tile, Op):
        test = node.args[0]
        if node.name == "select" and touched(node) and is_affine(test):
            if not variables(test) & inner:
                then = settle(tile, facts.given([test]))
                return (If(test, then, settle(tile, facts.given([negate(test)]))),)
    return descend(tile, facts, _visit)


def _with_one_choice(body: Body, var: str) -> Body:
    """Joins statements that all choose their version by one test, which a loop does not change.

    The loop then gets two versions, and each can keep its sums in registers.
    """
    match body:
        case [Alloc(_, inner) as alloc] if len(inner) > 1:
            match _with_one_choice(inner, var):
                case [If(test, fast, slow)]:
                    edge = (replace(alloc, body=slow),) if slow else ()
                    return (If(test, (replace(alloc, body=fast),), edge),)
        case [If(test), _, *_] if is_affine(test) and var not in variables(test):
            choices = [stmt for stmt in body if isinstance(stmt, If) and stmt.test == test]
            if len(choices) == len(body):
                fast = tuple(stmt for choice in choices for stmt in choice.body)
                slow = tuple(stmt for choice in choices for stmt in choice.otherwise)
                return (If(test, fast, slow),)
    return body


def _peeled(loop: Stmt, facts: Facts) -> Body:
    """Moves the choice between two versions out of a loop that has only prefetches besides."""
    if not isinstance(loop, For) or not loop.body:
        return (loop,)
    *before, choice = _with_one_choice(loop.body, loop.var)
    if not all(isinstance(stmt, Prefetch) for stmt in before):
        return (loop,)
    if not isinstance(choice, If) or not is_affine(choice.test):
        return (loop,)
    fast = replace(loop, body=(*before, *choice.body))
    slow = replace(loop, body=(*before, *choice.otherwise) if choice.otherwise else ())
    fixed = [test for test in conjuncts(choice.test) if loop.var not in variables(test)]
    varying = [test for test in conjuncts(choice.test) if test not in fixed]
    if not varying:
        return (If(choice.test, _peeled(fast, facts), _peeled(slow, facts) if slow.body else ()),)
    if loop.kind != "serial":
        return (loop,)

    # If each test gives the loop a start or a stop, the fast version runs between those.
    first, last = loop.start, loop.stop
    for test in varying:
        match solve(test, loop.var):
            case (True, stop):
                last = op("minimum", last, stop)
            case (False, start):
                first = op("maximum", first, start)
            case _:
                return (loop,)
    if first == loop.start:
        last = facts.decide(select(all_of(fixed), op("maximum", last, first), first))
        rest = (replace(slow, start=last),) if slow.body else ()
        return (*_peeled(replace(fast, stop=last), facts), *rest)
    middle = under(fixed, _peeled(replace(fast, start=first, stop=last), facts))
    if not slow.body:
        return middle
    # The edges on both sides share one copy of the slow version. Its bounds are products, which
    # later passes spend no proofs on.
    side = Var(f"tir_{loop.var}_side")
    late_start = select(all_of(fixed), op("maximum", last, first), first)
    start = op("maximum", loop.start, loop.start + side * (late_start - loop.start))
    stop = op("minimum", loop.stop, first + side * (loop.stop - first))
    edge = replace(slow, start=start, stop=stop)
    return (For(side.name, 0, 2, (edge, *under([op("==", side, 0)], middle))),)
