"""Primitives that cut, join, shift and turn the ranges of loops."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from tir.analysis.origins import Origin, origins_in
from tir.analysis.unravel import is_piece
from tir.errors import ScheduleError
from tir.ir.arith import is_affine, simplify
from tir.ir.expr import Expr, Var, op
from tir.ir.inits import init_name
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import Block, Body, For, new_id
from tir.ir.traversal import find, rewrite, variables
from tir.ir.tree import all_names, claim, fresh, inner_names, path_to, substitute, swap
from tir.schedule.gate import Counterexample, Proposing, primitive
from tir.schedule.primitives.counts import factor_list, whole_number
from tir.schedule.primitives.nests import (
    distribute,
    facts_around,
    guarded,
    loop_with_id,
    names_around,
    rebound,
)
from tir.schedule.primitives.reductions import with_explicit_inits
from tir.schedule.proposals import Reordered


def _require_whole(*loops: For) -> None:
    for loop in loops:
        if is_piece(loop):
            raise ScheduleError(
                f"loop {loop.var} is part of a split or fusion of symbolic extents; take this step"
                " before that"
            )


@primitive(Reordered)
def loop_partition(
    program: Program, loop: For, sizes: Sequence[int | None]
) -> Proposing[list[For]]:
    """Cuts a loop into consecutive loops of these sizes.

    A size of None, or else one more loop, takes what is left.

    The blocks of the first keep their names; those of the others are `<name>_1` and so on.
    """
    _require_whole(loop)
    given, facts = factor_list(sizes, inferred=True), facts_around(program, loop)
    total = sum(size or 0 for size in given)
    if isinstance(loop.extent, int) and total > max(loop.extent, 0):
        raise ScheduleError(
            f"the sizes add up to {total}, but loop {loop.var} has {max(loop.extent, 0)} iterations"
        )
    if None not in given:
        given = [*given[:-1], None] if total == loop.extent else [*given, None]
    rest, cuts = given.index(None), [loop.start]
    for at, size in enumerate(given[:-1]):
        if at < rest:
            cuts.append(
                facts.decide(op("minimum", cuts[-1] + size, op("maximum", loop.stop, loop.start)))
            )
        else:
            cuts.append(facts.decide(op("maximum", loop.stop - sum(given[at + 1 :]), cuts[-1])))
    program = yield from with_explicit_inits(program, loop, lambda reducing: loop.var in reducing)
    loop, taken = loop_with_id(program, loop), all_names(program)

    def renewed(stmt: Stmt) -> Stmt:
        return (
            replace(stmt, name=claim(stmt.name, taken))
            if isinstance(stmt, Block)
            else replace(stmt, id=new_id())
        )  # type: ignore[type-var]

    parts = [
        replace(
            loop,
            start=start,
            stop=stop,
            body=rewrite(loop.body, renewed, Stmt) if at else loop.body,
            id=new_id(),
        )
        for at, (start, stop) in enumerate(itertools.pairwise([*cuts, loop.stop]))
    ]
    origins: dict[str, Origin] = {}
    for part in parts:
        for block, old in zip(find(part, Block), find(loop, Block), strict=True):
            origins |= {
                block.name: Origin(old.name),
                init_name(block.name): Origin(init_name(old.name)),
            }
    yield Reordered(swap(program, loop, tuple(parts)), origins)
    return parts


@primitive(Reordered)
def merge(program: Program, *loops: For) -> Proposing[For]:
    """Joins loops that stand side by side into one, over the union of their ranges.

    Guards keep each body to its own.

    What stands between them goes after the new loop, or if it must, before. Refused if a dependence
    changes order.
    """
    if len({loop.id for loop in loops}) < max(len(loops), 2):
        raise ScheduleError("it takes two or more different loops")
    _require_whole(*loops)
    path = path_to(program, loops[0])
    siblings = path[-1].body if path else program.body
    places = [at for at, stmt in enumerate(siblings) if any(stmt is loop for loop in loops)]
    if len(places) < len(loops):
        raise ScheduleError(
            "the loops must stand directly in the same loop; merge the loops around them first"
        )
    if len({loop.kind for loop in loops}) > 1 or any(loop.intrinsic for loop in loops):
        raise ScheduleError("the loops must be of one kind, and not tensorized")
    bounds = {(loop.start, loop.stop) for loop in loops}
    if len(bounds) > 1 and not all(is_affine(bound) for pair in bounds for bound in pair):
        raise ScheduleError("the loops' ranges differ, and depend on data or are not affine")

    taken = names_around(program, loops[0]) - {loops[0].var} | inner_names(
        [loop.body for loop in loops]
    )
    var, facts = fresh(loops[0].var, taken), facts_around(program, *loops)
    renamed = {
        at: _renamed(stmt, var)
        for at, stmt in enumerate(siblings)
        if at in places and isinstance(stmt, For)
    }
    start = facts.decide(
        functools.reduce(
            functools.partial(op, "minimum"), dict.fromkeys(loop.start for loop in loops)
        )
    )
    stop = facts.decide(
        functools.reduce(
            functools.partial(op, "maximum"), dict.fromkeys(loop.stop for loop in loops)
        )
    )
    body: Body = ()
    for loop in renamed.values():
        tests = [op(">=", Var(var), loop.start)] * (loop.start != start) + [
            op("<", Var(var), loop.stop)
        ] * (loop.stop != stop)
        body += guarded(loop.body, *tests)
    merged = For(var, start, stop, body, loops[0].kind)

    def with_span(span: Body) -> Program:
        new = (*siblings[: places[0]], *span, *siblings[places[-1] + 1 :])
        return (
            swap(program, path[-1], replace(path[-1], body=new))
            if path
            else replace(program, body=new)
        )

    origins = {
        name: origin
        for loop in loops
        for name, origin in origins_in(loop, {loop.var: Var(var)}).items()
    }
    between = tuple(siblings[at] for at in range(places[0], places[-1]) if at not in places)
    try:
        yield Reordered(with_span((merged, *between)), origins)
    except Counterexample:
        if not between:
            raise
        yield Reordered(with_span((*between, merged)), origins)
    return merged


def _renamed(loop: For, var: str) -> For:
    return replace(loop, var=var, body=substitute(loop.body, {loop.var: Var(var)}))


@primitive(Reordered)
def fission(program: Program, loop: For, after: Block) -> Proposing[list[For]]:
    """Cuts a loop's body in two after a block, and gives each part its own loop.

    The first keeps the handles.

    Refused if the first part of an iteration depends on the second part of an earlier one.
    """
    _require_whole(loop)
    names = [block.name for block in find(loop, Block)]
    if after.name not in names[:-1]:
        raise ScheduleError(
            f"block {after.name} must be in loop {loop.var}, and not the last one there"
        )
    count = names.index(after.name) + 1
    program = yield Reordered(distribute(program, loop, [names[:count], names[count:]], keeper=0))
    path = path_to(program, first := loop_with_id(program, loop))
    siblings = path[-1].body if path else program.body
    return [first, next(find(siblings[[id(stmt) for stmt in siblings].index(id(first)) + 1], For))]


@primitive(Reordered)
def skew(program: Program, loop: For, by: For, factor: int = 1) -> Proposing[None]:
    """Shifts a loop's range by `factor` times an outer loop's variable.

    The order does not change until `reorder`.
    """
    _require_whole(loop, by)
    if not any(outer is by for outer in path_to(program, loop)):
        raise ScheduleError(f"loop {by.var} is not around loop {loop.var}")
    if (factor := whole_number(factor, "the factor", -(2**31))) == 0:
        return
    shift = Var(by.var) * factor
    # An axis such as `outer + inner` becomes just `inner`, and an init would no longer know that
    # `outer` is a reduction loop.
    values = [
        axis.value
        for block in find(loop, Block)
        for axis in block.axes
        if by.var in variables(axis)
    ]
    cancels = any(
        by.var not in variables(simplify(substitute(value, {loop.var: Var(loop.var) - shift})))
        for value in values
    )
    program = yield from with_explicit_inits(
        program, loop, lambda reducing: len(reducing & {loop.var, by.var}) in (1, 1 + cancels)
    )
    loop = loop_with_id(program, loop)
    unshifted = {loop.var: Var(loop.var) - shift}
    skewed = replace(
        loop,
        start=simplify(loop.start + shift),
        stop=simplify(loop.stop + shift),
        body=rebound(loop.body, unshifted),
    )
    yield Reordered(swap(program, loop, skewed), origins_in(loop, unshifted))


@primitive(Reordered)
def reverse(program: Program, loop: For) -> Proposing[None]:
    """Runs a loop's iterations from last to first. Refused if one depends on another."""
    _require_whole(loop)
    bounds = (loop.start, loop.stop)
    # A block's axes must stay affine, and an outer loop must not come to feed the axes that it
    # reduces over.
    last: Expr = (
        simplify(loop.start + loop.stop - 1)
        if all(map(is_affine, bounds)) and not variables(bounds)
        else 0
    )
    mirrored = simplify(last - Var(loop.var))
    start, stop = (simplify(last + 1 - bound) for bound in reversed(bounds))
    turned = replace(loop, start=start, stop=stop, body=rebound(loop.body, {loop.var: mirrored}))
    yield Reordered(swap(program, loop, turned), origins_in(loop, {loop.var: mirrored}))
