"""Primitives that take a reduction apart."""

from collections.abc import Callable
from dataclasses import replace

from tir.analysis.origins import Origin
from tir.analysis.sites import element_vars
from tir.analysis.unravel import is_piece, visible_vars
from tir.errors import ScheduleError
from tir.ir.arith import simplify
from tir.ir.expr import Expr, Var, all_of, cast, const, select
from tir.ir.inits import expand, init_name, init_of, reduction_vars
from tir.ir.operators import identity
from tir.ir.program import Program
from tir.ir.stmt import Axis, Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import (
    all_names,
    block_named,
    bound_by,
    claim,
    copies,
    fresh,
    hull,
    nest,
    path_to,
    paths,
    substitute,
    swap,
)
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.counts import whole_number
from tir.schedule.primitives.nests import distribute, loop_with_id
from tir.schedule.primitives.stages import Staging, as_whole_reduction
from tir.schedule.proposals import Copied, Reordered
from tir.text.draft import of_sizes


@primitive(Reordered)
def decompose_reduction(program: Program, block: Block, loop: For) -> Proposing[Block]:
    """Makes a reduction's init a block of its own, `<block>_init`, just before `loop`.

    The block becomes a `+=`.

    `loop` is one of the block's, and no reduction loop may be outside it.
    """
    program, name = yield from _decomposed(program, block, loop)
    return block_named(program, name)


def _decomposed(program: Program, block: Block, loop: For) -> Proposing[tuple[Program, str]]:
    path = path_to(program, block)
    depth = next((at for at, one in enumerate(path) if one is loop), None)
    if not block.over:
        raise ScheduleError(
            f"block {block.name} has no init: it is not a reduction, or it is already decomposed"
        )
    if depth is None:
        raise ScheduleError(f"loop {loop.var} is not around block {block.name}")
    if depth > (shared := init_of(block, path)[0]):
        raise ScheduleError(
            f"the init must run before reduction loop {bound_by(path[shared:])[0]}, and loop"
            f" {loop.var} is inside that"
        )
    name = fresh(f"{block.name}_init", all_names(program))
    program = yield Reordered(
        swap(program, path[0], expand(path[:1], {block.name: name})),
        {name: Origin(init_name(block.name))},
    )
    if depth < shared:
        loop = loop_with_id(program, loop)
        others = [one.name for one in find(loop, Block) if one.name != name]
        program = yield Reordered(distribute(program, loop, [[name], others], keeper=1))
    return program, name


def with_explicit_inits(
    program: Program, loop: For, is_affected: Callable[[set[str]], bool]
) -> Proposing[Program]:
    """Decomposes the reductions in a loop whose reduction loops, given by their variables, a step
    is about to blur.
    """
    for block, path in list(paths((loop,), path_to(program, loop))):
        if isinstance(block, Block) and block.over and is_affected(reduction_vars(block, path)):
            outermost = next(
                one for at, one in enumerate(path) if one is loop or at == init_of(block, path)[0]
            )
            assert isinstance(outermost, For)
            program, _ = yield from _decomposed(
                program, block_named(program, block.name), loop_with_id(program, outermost)
            )
    return program


@primitive(Copied)
def rfactor(program: Program, loop: For, factor_axis: int = 0) -> Proposing[Block]:
    """Gives each iteration of a reduction loop its own partial result, so that the loop can run on
    threads or in vectors.

    The partial results are `<buffer>_rf`, with the loop as dimension `factor_axis`; that block is
    returned, and keeps the loops. The original block's name goes to the one that combines them.

        S[()] = tir.sum(A[a, b] for a in range(4) for b in range(8))
            =>  for a in range(4): S_rf[a] = tir.sum(A[a, b] for b in range(8))
                S[()] = tir.sum(S_rf[a] for a in range(4))
    """
    block = _reduction_over(program, loop)
    staging = Staging(program, block, [], stores=True, own=True)
    path = staging.path
    # Partial results are indexed as the target is, so the combining block must run before one is
    # used a second time.
    levels = [
        depth
        for depth in range(staging.depth, len(path) + 1)
        if not (depth and is_piece(path[depth - 1]))
    ]
    depth, whole = next(
        (
            (depth, found)
            for depth in levels
            if (found := as_whole_reduction(program, block, depth))
        ),
        (0, None),
    )
    if whole is None or whole.reducer is None:
        raise ScheduleError(
            f"the terms of block {block.name} read its target, or data or its reduction loops"
            " decide where they go"
        )
    staging.depth, target, rank = (
        depth,
        program.buffers[block.target.buffer],
        len(block.target.indices),
    )
    position = whole_number(factor_axis, "factor_axis", -rank - 1)
    if position > rank:
        raise ScheduleError(
            f"factor_axis must be from {-rank - 1} to {rank}, as {target.name} has {rank}"
            " dimensions"
        )
    position %= rank + 1
    reducing, around = reduction_vars(whole, path), path_to(program, loop)
    first, last = hull(loop.start, around, greatest=False), hull(loop.stop, around, greatest=True)
    if (
        first is None
        or last is None
        or not of_sizes((first, last))
        or is_piece(loop)
        or variables((loop.start, loop.stop)) & reducing
    ):
        raise ScheduleError(
            f"the range of loop {loop.var} depends on data or on a reduction loop; split it and"
            " take the inner part"
        )

    spatial = tuple(axis for axis in block.axes if axis.name not in whole.over)
    taken = {axis.name for axis in spatial}
    names = {var: claim(var, taken) for var in visible_vars(path) if var in reducing}
    extent = simplify(last - first)
    partials = staging.buffer(
        f"{target.name}_rf",
        target,
        shape=_inserted(
            target.shape, position, max(extent, 0) if isinstance(extent, int) else extent
        ),
    )
    element = partials[
        _inserted(block.target.indices, position, simplify(Var(names[loop.var]) - first))
    ]
    values = {
        name: substitute(block.bindings[name], {var: Var(axis) for var, axis in names.items()})
        for name in whole.over
    }
    term, when = simplify(substitute(block.value, values)), simplify(substitute(block.when, values))
    axes = (*spatial, *(Axis(axis, Var(var)) for var, axis in names.items()))
    if over := tuple(axis for var, axis in names.items() if var != loop.var):
        partial = Block(partials.name, axes, element, term, whole.reducer, over, block.where, when)
    else:
        neutral = const(identity(whole.reducer, target.dtype), target.dtype)
        partial = Block(
            partials.name,
            axes,
            element,
            select(all_of(when), cast(term, target.dtype), neutral),
            where=block.where,
        )

    where = tuple(test for test in block.where if not variables(test) & (reducing - {loop.var}))
    own = (*spatial, Axis(names[loop.var], Var(loop.var)))
    combine = Block(
        block.name,
        own,
        block.target,
        element,
        whole.reducer,
        (names[loop.var],) if block.over else (),
        where,
    )
    loops = (
        *(one for one in path[depth:] if not set(bound_by((one,))) & reducing),
        replace(loop, kind="serial"),
    )
    staging.after = nest(copies(loops), (combine,))
    indices = [Var(name) for at, name in enumerate(element_vars(rank + 1)) if at != position]
    origins = {partials.name: Origin(block.name), block.name: Origin(None)}
    program = yield Copied(
        staging.finish(partial), {partials.name: target[tuple(indices)]}, origins
    )
    return block_named(program, partials.name)


def _inserted(items: tuple[Expr, ...], position: int, item: Expr) -> tuple[Expr, ...]:
    return (*items[:position], item, *items[position:])


def _reduction_over(program: Program, loop: For) -> Block:
    found = []
    for block, path in paths((loop,), path_to(program, loop)):
        if isinstance(block, Block) and block.reducer:
            over = block.over or tuple(
                axis.name for axis in block.axes if axis.name not in variables(block.target)
            )
            found += [block] * (loop.var in reduction_vars(replace(block, over=over), path))
    if len(found) != 1:
        names = " and ".join(block.name for block in found)
        raise ScheduleError(
            f"blocks {names} all reduce over loop {loop.var}; separate them first"
            if found
            else f"no block reduces over loop {loop.var}"
        )
    return found[0]
