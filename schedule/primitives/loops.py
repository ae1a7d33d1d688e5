"""Primitives that split, fuse and reorder loops."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from tir.analysis.facts import Facts
from tir.analysis.origins import origins_in
from tir.analysis.unravel import is_piece
from tir.errors import ScheduleError
from tir.ir.arith import (
    ceil_div,
    in_range,
    is_affine,
    is_invariant,
    product,
    row_major,
    simplify,
    unravelled,
)
from tir.ir.expr import Expr, Op, Var, op
from tir.ir.inits import reduction_vars
from tir.ir.program import Program
from tir.ir.stmt import Block, Body, For, Unravel
from tir.ir.traversal import find, rewrite, variables
from tir.ir.tree import (
    Path,
    bound_by,
    claim,
    copies,
    hull,
    loop_with_id,
    nest,
    path_to,
    paths,
    swap,
)
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.counts import factor_list
from tir.schedule.primitives.nests import (
    blocks_in,
    clamped,
    facts_around,
    guarded,
    has_affine_bounds,
    is_among,
    names_around,
    position_of,
    rebound,
    require_reshapable,
    with_range,
)
from tir.schedule.primitives.reductions import with_explicit_inits
from tir.schedule.proposals import Reordered

LONGEST_NAME = 40


@primitive(Reordered)
def split(
    program: Program, loop: For, factors: Sequence[int | None], *, absolute: bool = False
) -> Proposing[list[For]]:
    """Splits a loop into one loop per factor, and returns them, outermost first.

    One factor may be None, and is then inferred; otherwise their product must cover the extent.
    They need not divide it: a guard skips the iterations past it. The loop may not be bound or
    tensorized. The order of execution does not change.

    With `absolute`, tiles start at multiples of their size and not at the loop's start, so they
    keep a skew. The first factor must then be None.

        for i in range(10):           for io, ii in tir.grid(3, 4):
            B[i] = A[i]         =>        if io * 4 + ii < 10:
                                              B[io * 4 + ii] = A[io * 4 + ii]
    """
    factors = factor_list(factors, inferred=True)
    require_reshapable(loop)
    if absolute and factors[:1] != [None]:
        raise ScheduleError("absolute tiles have a constant size, so the first factor must be None")
    facts = facts_around(program, loop)
    extents = _split_extents(loop, factors, facts)
    parts = _parts(program, loop, extents)
    part_vars = tuple(part.var for part in parts)

    value: Expr  # of the old loop's variable
    if is_piece(loop):
        # An Unravel's position runs through its pieces in order, however they are cut.
        value = Var(loop.var)
        body = _with_pieces(loop.body, loop.var, part_vars)
    elif not all(isinstance(extent, int) for extent in extents[1:]):
        # `outer * extent + inner` would not be affine, so proofs go on seeing the old loop.
        if not is_invariant(loop.extent) or not is_affine(loop.start):
            raise ScheduleError(
                f"the extent of loop {loop.var} varies, so only its first factor can be None"
            )
        value = loop.start + Var(loop.var)
        shifted = rebound(loop.body, {loop.var: value})
        body = (Unravel(part_vars, (loop.var,), (loop.extent,), shifted),)
    else:
        origin = loop.start
        if absolute or _needs_absolute_tiles(program, loop):
            if factors[0] is not None:
                raise ScheduleError(
                    f"the start of loop {loop.var} varies, so its first factor must be None"
                )
            origin, tile = 0, math.prod(map(int, extents[1:]))
            first, stop = _divided(loop.start, 0, tile), _divided(loop.stop, tile - 1, tile)
            parts[0] = replace(parts[0], start=first, stop=stop)
        value = simplify(origin + row_major(map(Var, part_vars), [1, *extents[1:]]))
        for part in parts:
            facts = facts.inside(part)
        tests = [test for test in in_range(value, loop.start, loop.stop) if not facts.proves(test)]
        body = guarded(rebound(loop.body, {loop.var: value}), *tests)
    yield Reordered(swap(program, loop, nest(parts, body)), origins_in(loop, {loop.var: value}))
    return parts


def _divided(bound: Expr, offset: int, divisor: int) -> Expr:
    """`(bound + offset) // divisor`, arm by arm: isl makes cases of a minimum inside a quotient."""
    if isinstance(bound, Op) and bound.name in ("minimum", "maximum") and is_affine(bound):
        return op(bound.name, *(_divided(arm, offset, divisor) for arm in bound.args))
    return simplify((bound + offset) // divisor)


def _split_extents(loop: For, factors: Sequence[int | None], facts: Facts) -> list[Expr]:
    """The factors, with the one that is None inferred."""
    if not factors:
        raise ScheduleError("there are no factors; give some, as in [None, 8]")
    known = math.prod(factor for factor in factors if factor is not None)
    if known >= 2**40:
        raise ScheduleError(f"the factors multiply to {known}, and the limit is 2**40")
    if None not in factors and not facts.proves(op("<=", loop.extent, known)):
        raise ScheduleError(
            f"the factors multiply to {known}, which may be less than the extent {loop.extent};"
            " make one of them None"
        )
    inferred = ceil_div(clamped(loop.extent), known)
    return [inferred if factor is None else factor for factor in factors]


def _parts(program: Program, loop: For, extents: Sequence[Expr]) -> list[For]:
    """The empty loops that a loop is split into, with its annotations shared out among them."""
    taken = names_around(program, loop)
    suffixes = ["o", "i"] if len(extents) == 2 else list(map(str, range(len(extents))))
    parts = [
        For(claim(loop.var + suffix, taken), 0, extent, ())
        for suffix, extent in zip(suffixes, extents, strict=True)
    ]
    match loop.kind:
        case "parallel":
            parts[0] = replace(parts[0], kind=loop.kind)
        case "vectorized":
            parts[-1] = replace(parts[-1], kind=loop.kind)
        case "unrolled":
            parts = [replace(part, kind=loop.kind) for part in parts]
    parts[-1] = replace(parts[-1], prefetches=loop.prefetches, stages=loop.stages)
    return parts


def _needs_absolute_tiles(program: Program, loop: For) -> bool:
    """Whether tiles must start at multiples of their size, and not at the loop's start.

    The start would become part of the blocks' axes. Those must stay affine, and the ones that are
    reduced over must stay free of other loops.
    """
    if not is_affine(loop.start):
        return True
    if not variables(loop.start):
        return False
    return any(loop.var in reduction_vars(block, path) for block, path in blocks_in(program, loop))


def _with_pieces(body: Body, old: str, new: Sequence[str]) -> Body:
    """A body whose Unravel has the `new` pieces in the place of the `old` one."""

    def rule(unravel: Unravel) -> Unravel:
        pieces: list[str] = []
        for piece in unravel.pieces:
            pieces += new if piece == old else [piece]
        return replace(unravel, pieces=tuple(pieces))

    return rewrite(body, rule, Unravel)


@primitive(Reordered)
def fuse(program: Program, *loops: For) -> Proposing[For]:
    """Joins loops that stand directly in one another into one, and returns that.

    Their bounds may not use each other, and symbolic extents must be fused in one step. If it joins
    a reduction's loop with one of its others, the init becomes a block of its own, before the new
    loop. The order of execution does not change.

        for i, j in tir.grid(3, 4):          for i_j in range(12):
            B[i, j] = A[i, j]          =>        B[i_j // 4, i_j % 4] = A[i_j // 4, i_j % 4]
    """
    if not loops:
        raise ScheduleError("there are no loops to fuse")
    if len(loops) == 1:
        return loops[0]
    _require_fusable(loops)
    kind = _fused_kind(loops)
    fused_vars = {loop.var for loop in loops}

    def is_mixed(reducing: set[str]) -> bool:
        return bool(fused_vars & reducing) and bool(fused_vars - reducing)

    program = yield from with_explicit_inits(program, loops[0], is_mixed)
    loops = tuple(loop_with_id(program, loop.id) for loop in loops)

    name = claim(_fused_name(loops), names_around(program, loops[0]))
    facts = Facts.of(program)
    extents = [
        loop.extent if facts.proves(op(">=", loop.extent, 0)) else op("maximum", loop.extent, 0)
        for loop in loops
    ]
    has_affine_indices = all(isinstance(extent, int) for extent in extents[1:])
    # Proofs about a deep nest under several remainders can take minutes, and under its original
    # loops, milliseconds.
    is_deep = len(loops) > 2 and len(list(find(loops[-1].body, For))) > 2
    is_heavy = is_deep and kind in ("serial", "parallel") and is_invariant(extents[0])
    if has_affine_indices and not is_heavy:
        offsets = unravelled(Var(name), extents)
        values = {loop.var: loop.start + one for loop, one in zip(loops, offsets, strict=True)}
        body = rebound(loops[-1].body, values)
    elif all(map(is_invariant, extents)):
        values = {loop.var: loop.start + Var(loop.var) for loop in loops}
        shifted = rebound(loops[-1].body, values)
        body = (Unravel((name,), tuple(loop.var for loop in loops), tuple(extents), shifted),)
    else:
        raise ScheduleError(
            "the product of these extents is not affine, and varies with outer loops or with data"
        )
    total = product(extents)
    if isinstance(total, int) and total >= 2**62:
        raise ScheduleError(f"the fused loop would have {total} iterations, and the limit is 2**62")
    fused = For(name, 0, total, body, kind, loops[-1].prefetches)
    yield Reordered(swap(program, loops[0], fused), origins_in(loops[0], values))
    return fused


def _require_fusable(loops: Sequence[For]) -> None:
    for outer, inner in itertools.pairwise(loops):
        if len(outer.body) != 1 or outer.body[0] is not inner or is_piece(inner):
            reason = (
                f"loop {inner.var} must be a loop of its own, and all that loop {outer.var} holds"
            )
            if is_piece(outer) or is_piece(inner):
                reason += "; loops with symbolic extents must be fused in one step"
            raise ScheduleError(reason)
    fused_vars = {loop.var for loop in loops}
    for loop in loops:
        require_reshapable(loop)
        if variables((loop.start, loop.stop)) & fused_vars or not is_affine(loop.start):
            raise ScheduleError(
                f"the bounds of loop {loop.var} depend on data or on a loop that it is to be fused"
                " with"
            )


def _fused_kind(loops: Sequence[For]) -> str:
    kinds = sorted({loop.kind for loop in loops} - {"serial"})
    if len(kinds) > 1:
        raise ScheduleError(f"one loop cannot be both {' and '.join(kinds)}")
    return kinds[0] if kinds else "serial"


def _fused_name(loops: Sequence[For]) -> str:
    """The loops' names, joined.

    That would double with each round of splitting and fusing, so a long one is cut short.
    """
    name = "_".join(loop.var for loop in loops)
    if len(name) <= LONGEST_NAME:
        return name
    stem, _, _ = name[: LONGEST_NAME // 2].partition("_")
    return f"{stem}_fused"


def with_remainders(program: Program) -> Proposing[Program]:
    """Writes `//` and `%` for each Unravel that `fuse` made only to keep the proofs cheap."""
    for unravel, path in paths(program.body):
        if not isinstance(unravel, Unravel):
            continue
        stops = {loop.var: loop.stop for loop in path if isinstance(loop, For)}
        piece_extents = [stops[piece] for piece in unravel.pieces]
        divisors = (*piece_extents[1:], *unravel.extents[1:])
        if not all(isinstance(divisor, int) for divisor in divisors):
            continue
        position = row_major(map(Var, unravel.pieces), piece_extents)
        values = dict(zip(unravel.vars, unravelled(position, unravel.extents), strict=True))
        body = rebound(unravel.body, values)
        is_inside = op("<", position, product(unravel.extents))
        if not Facts.of(program, path).proves(is_inside):
            body = guarded(body, is_inside)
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
    depths = [depth for depth, one in enumerate(chain) if is_among(one, loops)]
    if len(depths) < len(loops):
        raise ScheduleError("the loops are not all in one nest")
    order = list(chain)
    for depth, loop in zip(depths, loops, strict=True):
        order[depth] = loop
    order = _with_unravels_placed(order)

    # The band is the loops from the outermost that is named to the innermost.
    band = chain[depths[0] :]
    new_depths = {loop.id: depth for depth, loop in enumerate(order)}
    permuted = _permuted(_rectangular(band, new_depths), new_depths)
    yield Reordered(swap(program, band[0], permuted))


def _with_unravels_placed(order: list[For | Unravel]) -> list[For | Unravel]:
    """An order of loops, with each Unravel moved to just inside the last of its pieces."""
    for unravel in [one for one in order if isinstance(one, Unravel)]:
        order = [one for one in order if one is not unravel]
        piece_depths = [
            depth
            for depth, one in enumerate(order)
            if isinstance(one, For) and one.var in unravel.pieces
        ]
        order.insert(max(piece_depths) + 1, unravel)
    return order


def _rectangular(band: Path, new_depths: dict[int, int]) -> Path:
    """The loops, widened so that none has bounds that use a loop that is to be inside it."""
    for depth, loop in enumerate(band):
        overtaken = tuple(one for one in band[:depth] if new_depths[one.id] > new_depths[loop.id])
        if isinstance(loop, For) and variables((loop.start, loop.stop)) & set(bound_by(overtaken)):
            changed = swap(band[:1], loop, _widened(loop, overtaken))
            by_id = {one.id: one for one, _ in paths(changed) if isinstance(one, For | Unravel)}
            return _rectangular(tuple(by_id[one.id] for one in band), new_depths)
    return band


def _widened(loop: For, outer: Path) -> For:
    """A loop over the hull of its ranges in all iterations of `outer`, with guards for the rest."""
    start, stop = hull(loop.start, outer, greatest=False), hull(loop.stop, outer, greatest=True)
    if start is None or stop is None or not has_affine_bounds(loop):
        raise ScheduleError(
            f"the bounds of loop {loop.var} depend on a loop that would be inside it, in a way that"
            " is not affine"
        )
    return with_range(loop, start, stop)


def _permuted(band: Path, new_depths: dict[int, int]) -> Body:
    """A band of loops in a new order.

    A statement that stood between two of them goes as deep into the new nest as only its own loops
    surround it, and gets copies of its other loops there.
    """
    order = sorted(band, key=lambda loop: new_depths[loop.id])
    before: list[Body] = [() for _ in order]  # what comes before each loop of the new nest
    after: list[Body] = [() for _ in order]
    for depth, (loop, inner) in enumerate(itertools.pairwise(band)):
        around = {one.id for one in band[: depth + 1]}
        shared = next(level for level, one in enumerate(order) if one.id not in around)
        unshared = tuple(one for one in order[shared:] if one.id in around)
        at = position_of(inner, loop.body)
        earlier, later = loop.body[:at], loop.body[at + 1 :]
        if earlier:
            before[shared] += nest(copies(unshared), earlier)
        if later:
            after[shared] = nest(copies(unshared), later) + after[shared]
    body = band[-1].body
    for level in reversed(range(len(order))):
        body = (*before[level], replace(order[level], body=body), *after[level])
    return body


@primitive(Reordered)
def add_unit_loop(program: Program, block_or_loop: Block | For) -> Proposing[For]:
    """Puts a loop of one iteration directly around a block or a loop, and returns it.

    That gives a statement outside all loops something to bind.

        B[()] = A[()]    =>    for u in range(1):
                                   B[()] = A[()]
    """
    loop = For(claim("u", names_around(program, block_or_loop)), 0, 1, (block_or_loop,))
    yield Reordered(swap(program, block_or_loop, loop))
    return loop
