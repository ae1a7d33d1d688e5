"""Primitives that make a temporary reuse its storage more, or less."""

from collections.abc import Mapping
from dataclasses import replace

from tir.analysis.dataflow import is_private
from tir.analysis.sites import element_vars
from tir.analysis.unravel import is_piece
from tir.errors import ScheduleError
from tir.ir.arith import simplify
from tir.ir.expr import Expr, Var
from tir.ir.layouts import stored_shape
from tir.ir.program import Buffer, IndexMap, Program
from tir.ir.stmt import Axis, Block, For
from tir.ir.traversal import find, size_names
from tir.ir.tree import (
    all_names,
    block_named,
    fresh,
    global_names,
    holding,
    hull,
    path_to,
    rewrite_holding,
    substitute,
    swap,
    touched,
)
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.nests import clamped, read_by_bounds
from tir.schedule.proposals import Rehoused, Reordered
from tir.text.draft import of_sizes


def rehousing(
    program: Program,
    buffer: Buffer,
    shape: tuple[Expr, ...],
    indices: tuple[Expr, ...],
    owners: Mapping[str, Expr] | None = None,
) -> Rehoused:
    """Gives a temporary a new shape, and its elements new places, as `Rehoused` describes."""
    users = {
        one.name
        for one in find(holding(program, buffer.name), Block)
        if buffer.name in touched(one)
    }
    is_shared = owners is not None and users != owners.keys()
    home = fresh(buffer.name, all_names(program)) if is_shared else buffer.name
    proposal = Rehoused(program, buffer.name, indices, home, owners or {})
    by_name = {one.name: one for one in program.temporaries}
    temporaries = tuple(
        {**by_name, home: replace(buffer, name=home, shape=shape, real=())}.values()
    )
    moved = rewrite_holding(program, buffer.name, proposal.moved, Block)
    return replace(proposal, program=replace(moved, temporaries=temporaries))


def _require_plain_temporary(program: Program, buffer: Buffer) -> None:
    if not program.is_temporary(buffer.name) or buffer.layout or buffer.align:
        raise ScheduleError(f"{buffer.name} must be a temporary with no layout or alignment")
    nests = holding(program, buffer.name)
    guards = [block.where for block in find(nests, Block)]
    if buffer.name in read_by_bounds(nests) | touched(guards):
        raise ScheduleError(f"{buffer.name} decides which iterations run")


@primitive(Rehoused)
def fold_storage(program: Program, buffer: Buffer, index_map: IndexMap) -> Proposing[None]:
    """Keeps a temporary's element at `index_map(*indices)`, a place that others may share.

    Refused if an element would be overwritten before its last read.

        sch.fold_storage("D", lambda i, j: (i % 2, j))

        D = tir.alloc(i32[N, M])                D = tir.alloc(i32[2, M])
        D[i, j] = D[i - 1, j] + 1       =>      D[i % 2, j] = D[(i + 1) % 2, j] + 1
    """
    _require_plain_temporary(program, buffer)
    if len(index_map.vars) != len(buffer.shape) or index_map.xla:
        raise ScheduleError(f"the map must be a function of the {len(buffer.shape)} indices")
    if stray := set(size_names(index_map.indices)) - global_names(program):
        raise ScheduleError(f"the map uses {min(stray)}, which is not a size of this program")
    element = dict(zip(index_map.vars, map(Var, element_vars(len(buffer.shape))), strict=True))
    shape = stored_shape(replace(buffer, layout=index_map))
    yield rehousing(program, buffer, shape, substitute(index_map.indices, element))


@primitive(Reordered, Rehoused)
def privatize(program: Program, buffer: Buffer, loop: For) -> Proposing[None]:
    """Gives each iteration of a loop its own copy of a temporary, along a new first dimension.

    The iterations can then be interleaved or cut apart. No value may enter or leave an iteration.
    If blocks outside the loop use the temporary too, the copies get a name of their own.

        for i in range(8):              for i in range(8):
            s[()] = A[i]          =>        s[i] = A[i]
            B[i] = s[()] * 2                B[i] = s[i] * 2
    """
    _require_plain_temporary(program, buffer)
    name = buffer.name
    users = [block.name for block in find(loop, Block) if name in touched(block)]
    if not users:
        raise ScheduleError(f"nothing in loop {loop.var} uses {name}")
    around = path_to(program, loop)
    start, stop = hull(loop.start, around, greatest=False), hull(loop.stop, around, greatest=True)
    if start is None or stop is None or not of_sizes((start, stop)) or is_piece(loop):
        raise ScheduleError(f"the range of loop {loop.var} depends on data or is not affine")
    if not is_private(program, name, loop.id):
        raise ScheduleError(
            f"{name} carries values into, out of or between the iterations of loop {loop.var}"
        )

    owners: dict[str, Expr] = {}
    with_axes = program  # all at once, or a reader's one instance would see several of a writer
    for user in users:
        block = block_named(program, user)
        axes = [axis.name for axis in block.axes if axis.value == Var(loop.var)]
        if not axes:
            axes = [fresh(loop.var, global_names(program) | set(block.bindings))]
            with_axis = replace(block, axes=(*block.axes, Axis(axes[0], Var(loop.var))))
            with_axes = swap(with_axes, block, with_axis)
        owners[user] = simplify(Var(axes[0]) - start)
    if with_axes is not program:
        program = yield Reordered(with_axes)
    shape = (clamped(simplify(stop - start)), *buffer.shape)
    indices = tuple(map(Var, element_vars(len(buffer.shape))))
    yield rehousing(program, buffer, shape, indices, owners)
