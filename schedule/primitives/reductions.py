"""Primitives that take a reduction apart."""

from collections.abc import Callable
from dataclasses import replace

from tir.analysis.folding import identity_term
from tir.analysis.origins import Origin
from tir.analysis.reassociation import scanned_in_blocks
from tir.analysis.regions import accesses_of, footprint
from tir.analysis.sites import element_vars
from tir.analysis.statements import as_sum
from tir.analysis.unravel import is_piece, visible_vars
from tir.errors import ScheduleError
from tir.ir.arith import simplify
from tir.ir.expr import Expr, Load, Var, all_of, cast, select
from tir.ir.inits import expand, init_name, init_of, reduction_vars
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Axis, Block, Body, For
from tir.ir.traversal import find, variables
from tir.ir.tree import (
    all_names,
    block_named,
    bound_by,
    claim,
    copies,
    fresh,
    hull,
    loop_with_id,
    nest,
    path_to,
    substitute,
    swap,
    touched,
)
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.counts import whole_number
from tir.schedule.primitives.nests import (
    blocks_in,
    clamped,
    hoisted,
    position_of,
    require_around,
    siblings_of,
)
from tir.schedule.primitives.stages import (
    Staging,
    as_whole_reduction,
    reads_own_target,
    reduced_axes,
)
from tir.schedule.proposals import Copied, Reordered, ScannedInBlocks
from tir.text.draft import of_sizes


def with_masked_term(block: Block, keep: Expr) -> Block:
    """A reduction whose term is the reducer's identity wherever `keep` fails."""
    assert block.reducer is not None
    dtype = block.target.dtype
    term = select(keep, cast(block.value, dtype), identity_term(block.reducer, dtype))
    return replace(block, value=term)


def subtraction_as_sum(program: Program, block: Block) -> Proposing[Program]:
    if (summed := as_sum(block)) is None:
        raise ScheduleError(
            f"block {block.name} is not `{block.target} -= term` in the type of its target"
        )
    return (yield Reordered(swap(program, block, summed)))


@primitive(Reordered)
def as_reduction(program: Program, block: Block) -> Proposing[None]:
    """Writes a subtraction from a block's own target as a sum, whose terms can change their order.

    A step that is refused without it does this by itself.

        C[i] -= A[i, k] * x[k]    =>    C[i] += -(A[i, k] * x[k])
    """
    yield from subtraction_as_sum(program, block)


@primitive(ScannedInBlocks)
def blocked_scan(program: Program, loop: For, size: int) -> Proposing[list[For]]:
    """Cuts a running sum, product, maximum or minimum into parts of `size` that are independent.

    It returns three loops over the parts. The first combines each part's terms, in block
    `<buffer>_totals`. The second, which stays serial, carries those to each part's last element.
    The third fills in the rest. The loop must hold just the one store.

        for i in range(1, 9):               for io in range(2): S_totals[io] = tir.sum(...)
            S[i] = S[i - 1] + A[i]    =>    for io in range(2): S[io*4 + 4] = S[io*4] + S_totals[io]
                                            for io, ii in tir.grid(2, 3): S[io*4 + ii + 1] = ...
    """
    size = whole_number(size, "the size", 2)
    scanned = scanned_in_blocks(program, loop, size)
    yield ScannedInBlocks(scanned, loop.id, size)
    (block,) = find(loop, Block)
    last = path_to(scanned, block_named(scanned, block.name))[-2]
    siblings = siblings_of(scanned, last)
    at = position_of(last, siblings)
    return [one for one in siblings[at - 2 : at + 1] if isinstance(one, For)]


@primitive(Reordered)
def decompose_reduction(program: Program, block: Block, loop: For) -> Proposing[Block]:
    """Makes a reduction's init a block of its own, `<block>_init`, and returns that.

    The init runs just before `loop`, which is one of the block's. No reduction loop may be outside
    it. The block becomes an update.

        for i in range(4):                                   for i in range(4):
            S[i] = tir.sum(A[i, k] for k in range(8))   =>       S[i] = 0
                                                             for i, k in tir.grid(4, 8):
                                                                 S[i] += A[i, k]
    """
    program, name = yield from _decomposed(program, block, loop)
    return block_named(program, name)


def _decomposed(program: Program, block: Block, loop: For) -> Proposing[tuple[Program, str]]:
    """The program after `decompose_reduction`, and the init's name."""
    if not block.over:
        raise ScheduleError(
            f"block {block.name} has no init: it is not a reduction, or it is already decomposed"
        )
    require_around(program, loop, block)
    path = path_to(program, block)
    depth = position_of(loop, path)
    init_depth, _, _ = init_of(block, path)
    if depth > init_depth:
        raise ScheduleError(
            f"the init must run before reduction loop {bound_by(path[init_depth:])[0]}, and loop"
            f" {loop.var} is inside that"
        )
    name = fresh(f"{block.name}_init", all_names(program))
    expanded = swap(program, path[0], expand(path[:1], {block.name: name}))
    program = yield Reordered(expanded, {name: Origin(init_name(block.name))})
    if depth < init_depth:
        program = yield Reordered(hoisted(program, name, loop.id))
    return program, name


def with_explicit_inits(
    program: Program, loop: For, is_affected: Callable[[set[str]], bool]
) -> Proposing[Program]:
    """Decomposes the reductions in a loop whose inits a step would misplace.

    An implicit init runs before its block's outermost reduction loop, so a step that blurs which
    loops those are calls this first. `is_affected` is given the variables of a block's.
    """
    for block, path in list(blocks_in(program, loop)):
        if block.over and is_affected(reduction_vars(block, path)):
            init_depth, _, _ = init_of(block, path)
            outermost = path[min(position_of(loop, path), init_depth)]
            current = block_named(program, block.name)
            program, _ = yield from _decomposed(
                program, current, loop_with_id(program, outermost.id)
            )
    return program


@primitive(Copied)
def rfactor(program: Program, loop: For, factor_axis: int = 0) -> Proposing[Block]:
    """Gives each iteration of a reduction loop its own partial result.

    The loop can then run on threads or in vectors. Just one block may reduce over it, and its range
    may not depend on data or on another reduction loop. The partial results are `<buffer>_rf`, with
    the loop as dimension `factor_axis`; that block keeps the loops, and is returned. The original
    block's name goes to the one that combines them. An update at an index from data, as in a
    histogram, gets a whole table for each iteration, which block `<buffer>_rf_init` clears.

        S[()] = tir.sum(A[a, b] for a in range(4) for b in range(8))
            =>  for a in range(4): S_rf[a] = tir.sum(A[a, b] for b in range(8))
                S[()] = tir.sum(S_rf[a] for a in range(4))
    """
    if scatter := _scatter_in(program, loop):
        return (yield from _with_tables(program, scatter, loop, factor_axis))
    block = _reduction_over(program, loop)
    target = program.buffers[block.target.buffer]
    staging = Staging(program, block, [], stores=True, own=True)
    staging.depth, whole = _combining_depth(staging)
    position = _checked_position(factor_axis, target)
    reducing = reduction_vars(whole, staging.path)
    first, extent = _hull_of_range(program, loop, reducing)

    # Each reduction loop becomes an axis of the partial block.
    spatial = tuple(axis for axis in block.axes if axis.name not in whole.over)
    taken = {axis.name for axis in spatial}
    axis_names = {var: claim(var, taken) for var in visible_vars(staging.path) if var in reducing}
    part_axis = axis_names[loop.var]
    shape = _inserted(target.shape, position, extent)
    partials = staging.buffer(f"{target.name}_rf", target, shape=shape)
    element = partials[_inserted(block.target.indices, position, simplify(Var(part_axis) - first))]
    partial = _partial_block(whole, element, spatial, axis_names, part_axis)

    other_reducing = reducing - {loop.var}
    combine = Block(
        block.name,
        axes=(*spatial, Axis(part_axis, Var(loop.var))),
        target=block.target,
        value=element,
        reducer=block.reducer,
        over=(part_axis,) if block.over else (),
        where=tuple(test for test in block.where if not variables(test) & other_reducing),
    )
    inner = staging.path[staging.depth :]
    spatial_loops = [one for one in inner if reducing.isdisjoint(bound_by((one,)))]
    staging.after = nest(copies((*spatial_loops, replace(loop, kind="serial"))), (combine,))

    meanings = {partials.name: _without_dimension(target, position)}
    origins = {partials.name: Origin(block.name), block.name: Origin(None)}
    program = yield Copied(staging.finish(partial), meanings, origins)
    return block_named(program, partials.name)


def _scatter_in(program: Program, loop: For) -> Block | None:
    """The only update in a loop, if data decides where it goes."""
    updates = [block for block in find(loop, Block) if block.reducer]
    match updates:
        case [block] if touched(block.target.indices) and not block.over:
            return None if reads_own_target(block) else block
    return None


def _with_tables(program: Program, block: Block, loop: For, factor_axis: int) -> Proposing[Block]:
    assert block.reducer is not None
    target = program.buffers[block.target.buffer]
    position = _checked_position(factor_axis, target)
    first, extent = _hull_of_range(program, loop, set())
    depth = len(path_to(program, loop))
    staging = Staging(program, block, [], stores=True, own=True, limit=depth)
    shape = _inserted(target.shape, position, extent)
    tables = staging.buffer(f"{target.name}_rf", target, shape=shape)
    part = claim("part", staging.taken)
    region = footprint(accesses_of(program, block.name, target.name, ["update"]), staging.outer)

    def element(indices: tuple[Expr, ...]) -> Load:
        return tables[_inserted(indices, position, Var(part))]

    def for_each_part(copy: Body) -> Body:
        (inner,) = find(copy, Block)
        with_part = replace(inner, axes=(Axis(part, Var(part)), *inner.axes))
        return (For(part, 0, extent, swap(copy, inner, with_part)),)

    nothing = identity_term(block.reducer, target.dtype)
    init = claim(f"{tables.name}_init", staging.taken)
    clearing = staging.copy(init, target, region, lambda at: (element(at), nothing))
    combining = staging.copy(
        block.name, target, region, lambda at: (target[at], element(at)), block.reducer
    )
    staging.before, staging.after = for_each_part(clearing), for_each_part(combining)
    axes = (Axis(part, simplify(Var(loop.var) - first)), *block.axes)
    partial = replace(block, name=tables.name, axes=axes, target=element(block.target.indices))
    origins = {tables.name: Origin(block.name), block.name: Origin(None)}
    meanings = {tables.name: _without_dimension(target, position)}
    program = yield Copied(staging.finish(partial), meanings, origins)
    return block_named(program, tables.name)


def _without_dimension(target: Buffer, position: int) -> Load:
    """What an element of the partial results stands for."""
    names = element_vars(len(target.shape) + 1)
    return target[tuple(Var(name) for at, name in enumerate(names) if at != position)]


def _reduction_over(program: Program, loop: For) -> Block:
    found = [
        block
        for block, path in blocks_in(program, loop)
        if block.reducer
        and loop.var in reduction_vars(replace(block, over=reduced_axes(block)), path)
    ]
    if not found:
        raise ScheduleError(f"no block reduces over loop {loop.var}")
    if len(found) > 1:
        names = " and ".join(block.name for block in found)
        raise ScheduleError(f"blocks {names} all reduce over loop {loop.var}; separate them first")
    return found[0]


def _combining_depth(staging: Staging) -> tuple[int, Block]:
    """How many loops stay around the combining block, and the block as a whole reduction there.

    Partial results are indexed as the target is, so they must be combined before one is used a
    second time.
    """
    program, block, path = staging.program, staging.block, staging.path
    for depth in range(staging.depth, len(path) + 1):
        if depth and is_piece(path[depth - 1]):
            continue  # nothing may stand between the pieces of an Unravel
        if whole := as_whole_reduction(program, block, depth):
            return depth, whole
    raise ScheduleError(
        f"the terms of block {block.name} read its target, or data or its reduction loops decide"
        " where they go"
    )


def _checked_position(factor_axis: int, target: Buffer) -> int:
    """Where the new dimension goes. A negative `factor_axis` counts from the end."""
    rank = len(target.shape)
    position = whole_number(factor_axis, "factor_axis", -rank - 1)
    if position > rank:
        raise ScheduleError(
            f"factor_axis must be from {-rank - 1} to {rank}, as {target.name} has {rank}"
            " dimensions"
        )
    return position % (rank + 1)


def _hull_of_range(program: Program, loop: For, reducing: set[str]) -> tuple[Expr, Expr]:
    """A start and an extent, in terms of the sizes, that cover a loop's range wherever it runs."""
    around = path_to(program, loop)
    start, stop = hull(loop.start, around, greatest=False), hull(loop.stop, around, greatest=True)
    is_plain = not is_piece(loop) and not variables((loop.start, loop.stop)) & reducing
    if start is None or stop is None or not of_sizes((start, stop)) or not is_plain:
        raise ScheduleError(
            f"the range of loop {loop.var} depends on data or on a reduction loop; split it and"
            " take the inner part"
        )
    return start, clamped(simplify(stop - start))


def _partial_block(
    whole: Block,
    element: Load,
    spatial: tuple[Axis, ...],
    axis_names: dict[str, str],
    part_axis: str,
) -> Block:
    """The block that reduces into `element` over all its reduction loops but that of `part_axis`.

    `axis_names` has its axis for each reduction loop.
    """
    in_axes = {var: Var(axis) for var, axis in axis_names.items()}
    old_axes = {axis: substitute(whole.bindings[axis], in_axes) for axis in whole.over}
    partial = Block(
        element.buffer,
        axes=(*spatial, *(Axis(axis, Var(var)) for var, axis in axis_names.items())),
        target=element,
        value=simplify(substitute(whole.value, old_axes)),
        reducer=whole.reducer,
        over=tuple(axis for axis in axis_names.values() if axis != part_axis),
        where=whole.where,
        when=simplify(substitute(whole.when, old_axes)),
    )
    if partial.over:
        return partial
    # Each partial result is a single term, so a plain store writes it.
    return replace(with_masked_term(partial, all_of(partial.when)), reducer=None, when=())


def _inserted(items: tuple[Expr, ...], position: int, item: Expr) -> tuple[Expr, ...]:
    return (*items[:position], item, *items[position:])
