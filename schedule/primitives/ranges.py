"""Primitives that cut, join, shift and turn the ranges of loops."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tir.analysis.facts import Facts
from tir.analysis.origins import Origin, origins_in
from tir.analysis.unravel import is_piece, visible_vars
from tir.errors import ScheduleError
from tir.ir.arith import is_affine, simplify
from tir.ir.dtypes import index
from tir.ir.expr import Expr, Var, dtype_of, op
from tir.ir.inits import init_name
from tir.ir.nodes import Stmt
from tir.ir.program import IndexMap, Program
from tir.ir.stmt import Block, Body, For, Unravel, new_id
from tir.ir.traversal import find, rewrite, size_names, variables
from tir.ir.tree import (
    all_names,
    claim,
    fresh,
    global_names,
    inner_names,
    loop_with_id,
    path_to,
    substitute,
    swap,
)
from tir.schedule.arguments import Extents
from tir.schedule.gate import Counterexample, Proposing, primitive
from tir.schedule.primitives.counts import factor_list, whole_number
from tir.schedule.primitives.nests import (
    distribute,
    extreme_of,
    facts_around,
    has_affine_bounds,
    is_among,
    names_around,
    position_of,
    rebound,
    siblings_of,
    with_range,
)
from tir.schedule.primitives.reductions import with_explicit_inits
from tir.schedule.proposals import Reordered


def _require_no_piece(*loops: For) -> None:
    for loop in loops:
        if is_piece(loop):
            raise ScheduleError(
                f"loop {loop.var} is part of a split or fusion of symbolic extents; take this step"
                " before that"
            )


@primitive(Reordered)
def loop_partition(program: Program, loop: For, sizes: Extents) -> Proposing[list[For]]:
    """Cuts a loop into consecutive loops of these sizes, and returns them.

    A size of None, or else one more loop, takes what is left. A size may be an outer loop, or an
    affine expression of outer loops and sizes, such as `31 - ki`; parts are cut to the range.
    Constant sizes may not exceed a constant extent. The blocks of the first part keep their names;
    the others are `<name>_1` and so on.

        for i in range(10):           for i in range(8):
            B[i] = A[i]         =>        B[i] = A[i]
                                      for i in range(8, 10):
                                          B[i] = A[i]
    """
    _require_no_piece(loop)
    checked = _checked_sizes(program, loop, sizes)
    used = {loop.var, *variables(checked)}
    program = yield from with_explicit_inits(program, loop, lambda reducing: bool(used & reducing))
    loop = loop_with_id(program, loop.id)
    cuts = _cuts(loop, checked, facts_around(program, loop))

    taken = all_names(program)
    parts: list[For] = []
    origins: dict[str, Origin] = {}
    for start, stop in itertools.pairwise(cuts):
        body = _duplicated(loop.body, taken) if parts else loop.body
        parts.append(replace(loop, start=start, stop=stop, body=body, id=new_id()))
        for new, old in zip(find(body, Block), find(loop, Block), strict=True):
            origins[new.name] = Origin(old.name)
            origins[init_name(new.name)] = Origin(init_name(old.name))
    yield Reordered(swap(program, loop, tuple(parts)), origins)
    return parts


def _checked_sizes(program: Program, loop: For, sizes: Extents) -> list[Expr | None]:
    if not isinstance(sizes, tuple):
        return factor_list(sizes, inferred=True)
    factor_list([size for size in sizes if not isinstance(size, IndexMap)], inferred=True)
    known = global_names(program), set(visible_vars(path_to(program, loop)))
    return [_varying_size(one, *known) if isinstance(one, IndexMap) else one for one in sizes]


def _varying_size(function: IndexMap, sizes: set[str], outer: set[str]) -> Expr:
    match function.indices:
        case [size] if dtype_of(size) is index and is_affine(size):
            stray = (variables(size) - outer) | (set(size_names(size)) - sizes)
            if not stray:
                return size
            raise ScheduleError(f"{min(stray)} is no loop around this one, and no size")
    shown = ", ".join(map(str, function.indices))
    raise ScheduleError(f"a size is affine in the outer loops and the sizes, and `{shown}` is not")


def _cuts(loop: For, sizes: list[Expr | None], facts: Facts) -> list[Expr]:
    """Where the parts of a loop begin and end.

    The parts before the one that takes the rest are measured from the start, and those after it
    from the end. Where a symbolic range is too short for them, they are cut to it.
    """
    total = sum(size for size in sizes if isinstance(size, int))
    if isinstance(loop.extent, int) and total > max(loop.extent, 0):
        raise ScheduleError(
            f"the sizes add up to {total}, but loop {loop.var} has {max(loop.extent, 0)} iterations"
        )
    if None not in sizes:
        fills_loop = total == loop.extent and all(isinstance(size, int) for size in sizes)
        sizes = [*sizes[:-1], None] if fills_loop else [*sizes, None]
    rest = sizes.index(None)
    leading = [op("maximum", size, 0) for size in sizes[:rest] if size is not None]
    trailing = [op("maximum", size, 0) for size in sizes[rest:] if size is not None]

    cuts = [loop.start]
    end = op("maximum", loop.stop, loop.start)
    for size in leading:
        cuts.append(facts.decide(op("minimum", cuts[-1] + size, end)))
    for at in range(len(trailing)):
        cuts.append(facts.decide(op("maximum", loop.stop - sum(trailing[at:]), cuts[-1])))
    return [*cuts, loop.stop]


def _duplicated(body: Body, taken: set[str]) -> Body:
    """A copy of a body, whose blocks have new names and whose loops new ids."""

    def rule(stmt: For | Unravel | Block) -> Stmt:
        if isinstance(stmt, Block):
            return replace(stmt, name=claim(stmt.name, taken))
        return replace(stmt, id=new_id())

    return rewrite(body, rule, Stmt)


@primitive(Reordered)
def merge(program: Program, *loops: For) -> Proposing[For]:
    """Joins sibling loops of one kind into one, over the union of their ranges, and returns it.

    Guards keep each body to its own range. What stands between the loops goes after the new one,
    or if it must, before. Refused if a dependence changes order.

        for i in range(8):                for i in range(8):
            T[i] = A[i] * 2         =>        T[i] = A[i] * 2
        for j in range(6):                    if i < 6:
            B[j] = T[j] + 1                       B[i] = T[i] + 1
    """
    if len({loop.id for loop in loops}) < max(len(loops), 2):
        raise ScheduleError("it takes two or more different loops")
    _require_no_piece(*loops)
    siblings = siblings_of(program, loops[0])
    if not all(is_among(loop, siblings) for loop in loops):
        raise ScheduleError(
            "the loops must stand directly in the same loop; merge the loops around them first"
        )
    merged = _merged(program, loops, siblings)
    origins: dict[str, Origin] = {}
    for loop in loops:
        origins |= origins_in(loop, {loop.var: Var(merged.var)})

    positions = [position_of(loop, siblings) for loop in loops]
    first, last = min(positions), max(positions)
    between = tuple(siblings[at] for at in range(first, last) if at not in positions)
    path = path_to(program, loops[0])

    def with_span(span: Body) -> Program:
        body = (*siblings[:first], *span, *siblings[last + 1 :])
        if path:
            return swap(program, path[-1], replace(path[-1], body=body))
        return replace(program, body=body)

    try:
        yield Reordered(with_span((merged, *between)), origins)
    except Counterexample:
        if not between:
            raise
        yield Reordered(with_span((*between, merged)), origins)
    return merged


def _merged(program: Program, loops: Sequence[For], siblings: Body) -> For:
    """One loop with the bodies of all, in the order in which they stand among their siblings."""
    if len({loop.kind for loop in loops}) > 1 or any(loop.intrinsic for loop in loops):
        raise ScheduleError("the loops must be of one kind, and not tensorized")
    ranges = {(loop.start, loop.stop) for loop in loops}
    if len(ranges) > 1 and not all(map(has_affine_bounds, loops)):
        raise ScheduleError("the loops' ranges differ, and depend on data or are not affine")

    taken = names_around(program, loops[0]) - {loops[0].var}
    var = fresh(loops[0].var, taken | inner_names([loop.body for loop in loops]))
    facts = facts_around(program, *loops)
    start = facts.decide(extreme_of("minimum", dict.fromkeys(loop.start for loop in loops)))
    stop = facts.decide(extreme_of("maximum", dict.fromkeys(loop.stop for loop in loops)))
    body: Body = ()
    for loop in sorted(loops, key=lambda loop: position_of(loop, siblings)):
        renamed = replace(loop, var=var, body=substitute(loop.body, {loop.var: Var(var)}))
        body += with_range(renamed, start, stop).body
    return For(var, start, stop, body, loops[0].kind)


@primitive(Reordered)
def fission(program: Program, loop: For, after: Block) -> Proposing[list[For]]:
    """Cuts a loop's body in two after a block, and returns the two loops.

    The first keeps the handles. Refused if the first part of an iteration depends on the second
    part of an earlier one.

        for i in range(8):          for i in range(8):
            A[i] = 1          =>        A[i] = 1
            B[i] = 2                for i in range(8):
                                        B[i] = 2
    """
    _require_no_piece(loop)
    names = [block.name for block in find(loop, Block)]
    if after.name not in names[:-1]:
        raise ScheduleError(
            f"block {after.name} must be in loop {loop.var}, and not the last one there"
        )
    count = names.index(after.name) + 1
    program = yield Reordered(distribute(program, loop, [names[:count], names[count:]], keeper=0))
    first = loop_with_id(program, loop.id)
    siblings = siblings_of(program, first)
    second = siblings[position_of(first, siblings) + 1]
    assert isinstance(second, For)
    return [first, second]


@primitive(Reordered)
def skew(program: Program, loop: For, by: For, factor: int = 1) -> Proposing[None]:
    """Shifts a loop's range by `factor` times the variable of a loop around it.

    The order does not change. A `reorder` of the two then gives a wavefront.

        for i in range(4):                for i in range(4):
            for j in range(8):      =>        for j in range(i, i + 8):
                B[i, j] = 0                       B[i, j - i] = 0
    """
    _require_no_piece(loop, by)
    if not is_among(by, path_to(program, loop)):
        raise ScheduleError(f"loop {by.var} is not around loop {loop.var}")
    factor = whole_number(factor, "the factor", -(2**31))
    if factor == 0:
        return
    shift = Var(by.var) * factor
    unshifted = {loop.var: Var(loop.var) - shift}

    # An init is placed by which loops feed the axes that its block reduces over. Skewing can make
    # one of the two loops feed the other's axis, or turn an axis `outer + inner` into `inner`.
    axes = [axis for block in find(loop, Block) for axis in block.axes]
    outer_cancels = any(
        by.var not in variables(simplify(substitute(axis.value, unshifted)))
        for axis in axes
        if by.var in variables(axis)
    )

    def moves_init(reducing: set[str]) -> bool:
        if loop.var in reducing and by.var in reducing:
            return outer_cancels
        return loop.var in reducing or by.var in reducing

    program = yield from with_explicit_inits(program, loop, moves_init)
    loop = loop_with_id(program, loop.id)
    start, stop = simplify(loop.start + shift), simplify(loop.stop + shift)
    skewed = replace(loop, start=start, stop=stop, body=rebound(loop.body, unshifted))
    yield Reordered(swap(program, loop, skewed), origins_in(loop, unshifted))


@primitive(Reordered)
def reverse(program: Program, loop: For) -> Proposing[None]:
    """Runs a loop's iterations from last to first.

    Refused if one depends on another, other than as terms of a reduction.

        for i in range(8):          for i in range(8):
            B[i] = A[i]       =>        B[7 - i] = A[7 - i]
    """
    _require_no_piece(loop)
    # The variable becomes `pivot - variable` in the blocks' axes. Those must stay affine and must
    # not gain an outer loop, so a range that varies is mirrored about 0 instead of onto itself.
    is_fixed = has_affine_bounds(loop) and not variables((loop.start, loop.stop))
    pivot: Expr = simplify(loop.start + loop.stop - 1) if is_fixed else 0
    mirrored = {loop.var: simplify(pivot - Var(loop.var))}
    start, stop = simplify(pivot + 1 - loop.stop), simplify(pivot + 1 - loop.start)
    turned = replace(loop, start=start, stop=stop, body=rebound(loop.body, mirrored))
    yield Reordered(swap(program, loop, turned), origins_in(loop, mirrored))
