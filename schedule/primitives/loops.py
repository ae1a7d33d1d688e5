"""Primitives that reshape loops."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from tir.analysis.facts import Facts
from tir.analysis.origins import origins_in
from tir.analysis.unravel import is_piece
from tir.errors import ScheduleError
from tir.ir.arith import ceil_div, is_affine, is_invariant, product, row_major, simplify, unravelled
from tir.ir.expr import Expr, Var, op
from tir.ir.inits import reduction_vars
from tir.ir.program import Program
from tir.ir.stmt import Block, Body, For, Unravel
from tir.ir.traversal import find, rewrite, variables
from tir.ir.tree import Path, bound_by, claim, copies, hull, nest, path_to, paths, swap
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.counts import factor_list
from tir.schedule.primitives.nests import (
    facts_around,
    guarded,
    loop_with_id,
    names_around,
    rebound,
    require_reshapable,
)
from tir.schedule.primitives.reductions import with_explicit_inits
from tir.schedule.proposals import Reordered

LONGEST_NAME = 40


@primitive(Reordered)
def split(program: Program, loop: For, factors: Sequence[int | None]) -> Proposing[list[For]]:
    """Splits a loop into one loop per factor, outermost first.

    One factor may be None, and is then inferred.

    Factors need not divide the extent: a guard skips the iterations past it. The order of execution
    does not change.

        for i in range(10):           for io, ii in tir.grid(3, 4):
            B[i] = A[i]         =>        if io * 4 + ii < 10:
                                              B[io * 4 + ii] = A[io * 4 + ii]
    """
    given = factor_list(factors, inferred=True)
    require_reshapable(loop)
    if not given:
        raise ScheduleError("there are no factors; give some, as in [None, 8]")
    known, facts = math.prod(one for one in given if one is not None), facts_around(program, loop)
    if known >= 2**40:
        raise ScheduleError(f"the factors multiply to {known}, and the limit is 2**40")
    if None not in given and not facts.proves(op("<=", loop.extent, known)):
        raise ScheduleError(
            f"the factors multiply to {known}, which may be less than the extent {loop.extent};"
            " make one of them None"
        )
    start, stop, tests = loop.start, loop.stop, []
    taken = names_around(program, loop)
    names = [
        claim(loop.var + suffix, taken)
        for suffix in ("oi" if len(given) == 2 else map(str, range(len(given))))
    ]
    extents = [
        (
            ceil_div(
                op("maximum", loop.extent, 0) if isinstance(loop.extent, int) else loop.extent,
                known,
            )
            if one is None
            else one
        )
        for one in given
    ]
    new = [For(name, 0, extent, ()) for name, extent in zip(names, extents, strict=True)]
    for at in {"parallel": [0], "vectorized": [-1], "unrolled": range(len(new)), "serial": []}[
        loop.kind
    ]:
        new[at] = replace(new[at], kind=loop.kind)
    new[-1] = replace(new[-1], prefetches=loop.prefetches, stages=loop.stages)

    if is_piece(
        loop
        # the position runs through the pieces in order however they are cut, and is checked where it is
        # used
    ):
        value: Expr = Var(loop.var)
        body = rewrite(
            loop.body,
            lambda one: replace(one, pieces=_spliced(one.pieces, loop.var, names)),
            Unravel,
        )
    elif not all(isinstance(extent, int) for extent in extents[1:]):
        if not is_invariant(loop.extent) or not is_affine(start):
            raise ScheduleError(
                f"the extent of loop {loop.var} varies, so only its first factor can be None"
            )
        value = start + Var(loop.var)
        body = (
            Unravel(
                tuple(names), (loop.var,), (loop.extent,), rebound(loop.body, {loop.var: value})
            ),
        )
    else:
        # A block's axes must stay affine, and those it reduces over free of other loops: the tiles
        # are those of a loop from 0.
        if not is_affine(start) or (variables(start) and _is_reduced_over(program, loop)):
            if given[0] is not None:
                raise ScheduleError(
                    f"the start of loop {loop.var} varies, so its first factor must be None"
                )
            new[0], start = (
                replace(new[0], start=simplify(start // known), stop=ceil_div(stop, known)),
                0,
            )
        value = simplify(start + row_major(map(Var, names), [1, *extents[1:]]))
        for one in new:
            facts = facts.inside(one)
        tests = [
            test
            for test in (op(">=", value, loop.start), op("<", value, stop))
            if not facts.proves(test)
        ]
        body = guarded(rebound(loop.body, {loop.var: value}), *tests)
    yield Reordered(swap(program, loop, nest(new, body)), origins_in(loop, {loop.var: value}))
    return new


def _is_reduced_over(program: Program, loop: For) -> bool:
    inside = paths((loop,), path_to(program, loop))
    return any(
        isinstance(block, Block) and loop.var in reduction_vars(block, path)
        for block, path in inside
    )


def _spliced(names: tuple[str, ...], old: str, new: list[str]) -> tuple[str, ...]:
    return tuple(part for name in names for part in (new if name == old else [name]))


@primitive(Reordered)
def fuse(program: Program, *loops: For) -> Proposing[For]:
    """Joins loops that stand directly in one another into one.

    The order of execution does not change.

    If it joins a reduction's loop with one of its others, the init becomes a block of its own,
    before the new loop.

        for i, j in tir.grid(3, 4):          for i_j in range(12):
            B[i, j] = A[i, j]          =>        B[i_j // 4, i_j % 4] = A[i_j // 4, i_j % 4]
    """
    if not loops:
        raise ScheduleError("there are no loops to fuse")
    if len(loops) == 1:
        return loops[0]
    for outer, inner in itertools.pairwise(loops):
        if len(outer.body) != 1 or outer.body[0] is not inner or is_piece(inner):
            advice = (
                "; loops with symbolic extents must be fused in one step"
                if is_piece(outer) or is_piece(inner)
                else ""
            )
            raise ScheduleError(
                f"loop {inner.var} must be a loop of its own, and all that loop {outer.var}"
                f" holds{advice}"
            )
    own = {loop.var for loop in loops}
    for loop in loops:
        require_reshapable(loop)
        if variables((loop.start, loop.stop)) & own or not is_affine(loop.start):
            raise ScheduleError(
                f"the bounds of loop {loop.var} depend on data or on a loop that it is to be fused"
                " with"
            )
    if len(kinds := {loop.kind for loop in loops} - {"serial"}) > 1:
        raise ScheduleError(f"one loop cannot be both {' and '.join(sorted(kinds))}")

    def is_mixed(reducing: set[str]) -> bool:
        return bool(own & reducing) and bool(own - reducing)

    program = yield from with_explicit_inits(program, loops[0], is_mixed)
    loops = tuple(loop_with_id(program, loop) for loop in loops)

    facts, name = Facts.of(program), claim(_fused_name(loops), names_around(program, loops[0]))
    extents = [
        loop.extent if facts.proves(op(">=", loop.extent, 0)) else op("maximum", loop.extent, 0)
        for loop in loops
    ]
    # Proofs about a deep nest under several remainders can take minutes, and under its original
    # loops, milliseconds.
    is_heavy = (
        len(loops) > 2
        and len(list(find(loops[-1].body, For))) > 2
        and kinds <= {"parallel"}
        and is_invariant(extents[0])
    )
    if all(isinstance(extent, int) for extent in extents[1:]) and not is_heavy:
        parts = unravelled(Var(name), extents)
        values = {loop.var: loop.start + part for loop, part in zip(loops, parts, strict=True)}
        body = rebound(loops[-1].body, values)
    elif all(map(is_invariant, extents)):
        values = {loop.var: loop.start + Var(loop.var) for loop in loops}
        shifted = rebound(loops[-1].body, values)
        body = (Unravel((name,), tuple(loop.var for loop in loops), tuple(extents), shifted),)
    else:
        raise ScheduleError(
            "the product of these extents is not affine, and varies with outer loops or with data"
        )
    if isinstance(total := product(extents), int) and total >= 2**62:
        raise ScheduleError(f"the fused loop would have {total} iterations, and the limit is 2**62")
    fused = For(name, 0, total, body, kinds.pop() if kinds else "serial", loops[-1].prefetches)
    yield Reordered(swap(program, loops[0], fused), origins_in(loops[0], values))
    return fused


def _fused_name(loops: Sequence[For]) -> str:
    """The loops' names, joined.

    That would double with each round of splitting and fusing, so a long one is cut short.
    """
    name = "_".join(loop.var for loop in loops)
    return (
        name
        if len(name) <= LONGEST_NAME
        else f"{name[: LONGEST_NAME // 2].partition('_')[0]}_fused"
    )


def with_remainders(program: Program) -> Proposing[Program]:
    """Writes out the indices of each fusion that is kept as its original loops although they are
    affine.
    """
    for unravel, path in paths(program.body):
        if isinstance(unravel, Unravel):
            stops = {loop.var: loop.stop for loop in path if isinstance(loop, For)}
            extents = [stops[piece] for piece in unravel.pieces]
            if all(isinstance(extent, int) for extent in (*extents[1:], *unravel.extents[1:])):
                position = row_major(map(Var, unravel.pieces), extents)
                values = dict(zip(unravel.vars, unravelled(position, unravel.extents), strict=True))
                body, inside = (
                    rebound(unravel.body, values),
                    op("<", position, product(unravel.extents)),
                )
                if not Facts.of(program, path).proves(inside):
                    body = guarded(body, inside)
                program = yield Reordered(swap(program, unravel, body), origins_in(unravel, values))
                return (yield from with_remainders(program))
    return program


@primitive(Reordered)
def reorder(program: Program, *loops: For) -> Proposing[None]:
    """Puts loops of one nest in the given order. Loops that are not named keep their places.

    A block that stands between them gets its own copies of the loops that it no longer shares. A
    loop whose bounds use one that moves inside it is widened and guarded. Refused if two iterations
    that depend on each other change order.

        for i, j in tir.grid(M, N):          for j, i in tir.grid(N, M):
            B[i, j] = A[i, j]          =>        B[i, j] = A[i, j]
    """
    if len({loop.id for loop in loops}) < len(loops):
        raise ScheduleError("a loop is named twice")
    if len(loops) < 2:
        return
    chain = max(((*path_to(program, loop), loop) for loop in loops), key=len)
    places = [at for at, one in enumerate(chain) if any(one is loop for loop in loops)]
    if len(places) < len(loops):
        raise ScheduleError("the loops are not all in one nest")
    top, order = chain[places[0]], list(chain)
    for at, loop in zip(places, loops, strict=True):
        order[at] = loop
    for unravel in [one for one in order if isinstance(one, Unravel)]:  # it follows its pieces
        order = [one for one in order if one is not unravel]
        order.insert(
            max(
                at
                for at, one in enumerate(order)
                if isinstance(one, For) and one.var in unravel.pieces
            )
            + 1,
            unravel,
        )
    ids = [one.id for one in order[places[0] :]]
    yield Reordered(swap(program, top, _permuted(_rectangular(chain[places[0] :], ids), ids)))


def _rectangular(band: Path, ids: list[int]) -> Path:
    """The loops, widened so that none has bounds that use a loop that is to be inside it."""
    top = band[0]
    for depth, loop in enumerate(band):
        later = [one for one in band[:depth] if ids.index(one.id) > ids.index(loop.id)]
        if not isinstance(loop, For) or not variables((loop.start, loop.stop)) & set(
            bound_by(tuple(later))
        ):
            continue
        start, stop = hull(loop.start, later, greatest=False), hull(loop.stop, later, greatest=True)
        if start is None or stop is None or not (is_affine(loop.start) and is_affine(loop.stop)):
            raise ScheduleError(
                f"the bounds of loop {loop.var} depend on a loop that would be inside it, in a way"
                " that is not affine"
            )
        tests = [
            op(sign, Var(loop.var), old)
            for sign, old, new in ((">=", loop.start, start), ("<", loop.stop, stop))
            if old != new
        ]
        (top,) = swap(
            (top,), loop, replace(loop, start=start, stop=stop, body=guarded(loop.body, *tests))
        )
        found = {stmt.id: stmt for stmt, _ in paths((top,)) if isinstance(stmt, For | Unravel)}
        return _rectangular(tuple(found[one.id] for one in band), ids)
    return band


def _permuted(band: Path, ids: list[int]) -> Body:
    order = sorted(band, key=lambda loop: ids.index(loop.id))
    before: list[Body] = [() for _ in order]  # by depth in the new nest
    after = list(before)
    for depth, (loop, inner) in enumerate(itertools.pairwise(band)):
        at = next(at for at, stmt in enumerate(loop.body) if stmt is inner)
        around = {one.id for one in band[: depth + 1]}
        shared = next(level for level, one in enumerate(order) if one.id not in around)
        own = tuple(one for one in order[shared:] if one.id in around)
        if loop.body[:at]:
            before[shared] += nest(copies(own), loop.body[:at])
        if loop.body[at + 1 :]:
            after[shared] = nest(copies(own), loop.body[at + 1 :]) + after[shared]
    body = band[-1].body
    for level in reversed(range(len(order))):
        body = (*before[level], replace(order[level], body=body), *after[level])
    return body


@primitive(Reordered)
def add_unit_loop(program: Program, block_or_loop: Block | For) -> Proposing[For]:
    """Puts a loop of one iteration directly around a block or a loop."""
    loop = For(claim("u", names_around(program, block_or_loop)), 0, 1, (block_or_loop,))
    yield Reordered(swap(program, block_or_loop, loop))
    return loop
