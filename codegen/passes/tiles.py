"""Gives full tiles a version without guards. A tile is a nest of unrolled and vectorized loops."""

from collections.abc import Iterator
from dataclasses import replace

from tir.analysis.facts import Facts
from tir.codegen.nodes import If, Store, bound_inside, descend, settle, transform
from tir.ir.arith import at_least_zero, extreme, is_affine, slack, solve
from tir.ir.expr import Expr, Op, all_of, conjuncts, negate, op, select
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, size_names, variables
from tir.ir.tree import touched


def separate_full_tiles(program: Program) -> Program:
    return transform(program, _visit)


def _visit(stmt: Stmt, facts: Facts) -> Body:
    if not isinstance(stmt, For):
        return descend(stmt, facts, _visit)
    if stmt.kind in ("serial", "parallel"):
        return tuple(part for loop in descend(stmt, facts, _visit) for part in _peeled(loop, facts))
    inner, full, known = bound_inside(stmt), [], facts
    for test in dict.fromkeys(_wishes(stmt, ())):
        if (
            not variables(test) & inner
            and not known.proves(test)
            and not known.proves(negate(test))
        ):
            full.append(test)
            known = known.given([test])
    fast = tuple(part for loop in settle(stmt, known) for part in _unswitched(loop, known))
    return (
        (If(all_of(full), fast, _edges(stmt, full, facts.given([negate(all_of(full))]))),)
        if full
        else fast
    )


def _edges(tile: For, full: list[Expr], facts: Facts) -> Body:
    """At fixed sizes, the edge that cuts the vectors gets its own version, in which it is known
    where each ends.
    """
    lanes = {loop.var for loop in find(tile, For) if loop.kind == "vectorized"}
    cutting = {
        name
        for store in find(tile, Store)
        for test in store.guards
        if variables(test) & lanes
        for name in variables(test)
    }
    own = [test for test in full if variables(test) <= cutting]
    if not own or own == full or size_names(full):
        return settle(tile, facts)
    return (
        If(
            all_of(own),
            settle(tile, facts.given(own)),
            settle(tile, facts.given([negate(all_of(own))])),
        ),
    )


def _wishes(stmt: Stmt, tile: tuple[For, ...]) -> Iterator[Expr]:
    """For each inequality that a store is guarded by or selects on, a test that it holds all
    through the tile.
    """
    for child in getattr(stmt, "body", ()):
        yield from _wishes(
            child,
            (*tile, stmt)
            if isinstance(stmt, For) and stmt.kind in ("unrolled", "vectorized")
            else tile,
        )
    if isinstance(stmt, Store | If):
        guards = stmt.guards if isinstance(stmt, Store) else (stmt.test,)
        # The arm that reads memory is taken to be the usual one.
        selects = (
            [node.args for node in find(stmt, Op) if node.name == "select"]
            if isinstance(stmt, Store)
            else []
        )
        tests = [
            negate(test) if touched(otherwise) and not touched(then) else test
            for test, then, otherwise in selects
        ]
        for test in filter(
            is_affine, (part for one in (*guards, *tests) for part in conjuncts(one))
        ):
            room = slack(test)
            for loop in reversed(tile):
                room = (
                    None
                    if room is None
                    else extreme(room, loop.var, loop.start, loop.stop, greatest=False)
                )
            if room is not None:
                yield at_least_zero(room)


def _unswitched(tile: Stmt, facts: Facts) -> Body:
    """One version for each outcome of a selection that is the same all through the tile, such as
    that of a folded init.
    """
    inner = bound_inside(tile)
    tests = (node.args[0] for node in find(tile, Op) if node.name == "select" and touched(node))
    if (
        test := next(
            (test for test in tests if is_affine(test) and not variables(test) & inner), None
        )
    ) is None:
        return descend(tile, facts, _visit)
    return (If(test, settle(tile, facts.given([test])), settle(tile, facts.given([negate(test)]))),)


def _peeled(loop: Stmt, facts: Facts) -> Body:
    """Moves the choice between versions out of a loop that holds nothing else."""
    match loop:
        case For(var, start, stop, [If(test, fast, slow)], kind) if is_affine(test):
            fixed = [one for one in conjuncts(test) if var not in variables(one)]
            bounds = [solve(one, var) for one in conjuncts(test) if one not in fixed]
            if not bounds:
                return (
                    If(
                        test,
                        _peeled(replace(loop, body=fast), facts),
                        _peeled(replace(loop, body=slow), facts) if slow else (),
                    ),
                )
            if kind == "serial" and all(bound and bound[0] for bound in bounds):
                middle = stop
                for bound in filter(None, bounds):
                    middle = op("minimum", middle, bound[1])
                middle = facts.decide(select(all_of(fixed), op("maximum", middle, start), start))
                return (
                    *_peeled(replace(loop, stop=middle, body=fast), facts),
                    *([replace(loop, start=middle, body=slow)] if slow else []),
                )
    return (loop,)
