"""The roles of a contraction's dimensions, read from any block."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tir.analysis.polynomial import multiplied_out
from tir.errors import ProgramError, unknown
from tir.ir.arith import Linear, is_invariant, row_major, stride
from tir.ir.expr import Expr, Load, Op, Var, dtype_of
from tir.ir.layouts import stored_shape
from tir.ir.program import Program
from tir.ir.stack import recursive
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import axis_loops, path_to, reads, substitute, touched


@dataclass(frozen=True)
class Contraction:
    """A reduction whose term reads two sets of operands, each shared along the other's free axes.

    The right side is the one that has the last free axis of the result.
    """

    batch: tuple[str, ...]
    left: tuple[str, ...]
    right: tuple[str, ...]
    contracting: tuple[str, ...]
    left_operands: tuple[Load, ...]
    right_operands: tuple[Load, ...]

    def mirrored(self) -> Contraction:
        return replace(
            self,
            left=self.right,
            right=self.left,
            left_operands=self.right_operands,
            right_operands=self.left_operands,
        )


def contraction_of(block: Block, needs_free_axis: bool = True) -> Contraction | None:
    """The roles of a block's axes, or None if it is no contraction.

    Free axes are in the order of the result's indices.
    """
    loads = list(dict.fromkeys(reads(block)))
    target_axes = variables(block.target)
    summed_axes = variables(loads) - target_axes
    contracting = tuple(name for name in block.bindings if name in summed_axes)
    if not block.reducer or not contracting:
        return None
    reads_own_target = block.target.buffer in touched(loads)
    if reads_own_target or touched([load.indices for load in loads]):
        return None
    # Each axis of the result must be one of its indices, and just one.
    spatial = [index.name for index in block.target.indices if isinstance(index, Var)]
    if len(set(spatial)) != len(spatial) or set(spatial) != target_axes:
        return None

    operands = [load for load in loads if variables(load) & set(contracting)]
    users = {name: [load for load in operands if name in variables(load)] for name in spatial}
    free = [name for name in spatial if 0 < len(users[name]) < len(operands)]
    if not free and needs_free_axis:
        return None
    right = users[free[-1]] if free else operands[1:]
    left = [load for load in operands if load not in right]
    left_free = tuple(name for name in free if set(users[name]) <= set(left))
    right_free = tuple(name for name in free if set(users[name]) <= set(right))
    batch = tuple(name for name in spatial if name not in (*left_free, *right_free))
    return Contraction(batch, left_free, right_free, contracting, tuple(left), tuple(right))


def operands_following(block: Block, loops: set[str], others: set[str]) -> list[Expr]:
    """The largest parts of a block's value that read memory along some loops, and not the `others`.

    The arms of a condition are not searched, as they may not be safe to compute.
    """

    @recursive
    def search(expr: Expr) -> list[Expr]:
        used = variables(substitute(expr, block.bindings))
        if (loops and not used & loops) or not touched(expr):
            return []
        if not used & others and not dtype_of(expr).weak:
            return [expr]
        if not isinstance(expr, Op) or expr.name in ("select", "and", "or"):
            return []
        return [part for arg in expr.args for part in search(arg)]

    return list(dict.fromkeys(search(block.value)))


@dataclass(frozen=True)
class Dimensions:
    """The axes of a contraction by their roles, and the shape of its result.

    `collapsible` has the runs of axes, outermost first, that can be taken as one.
    """

    batch: tuple[str, ...]
    left: tuple[str, ...]
    right: tuple[str, ...]
    contracting: tuple[str, ...]
    shape: tuple[Expr, ...]
    collapsible: tuple[tuple[str, ...], ...]


def contraction_dimensions(program: Program, block: str) -> Dimensions:
    """Reads the dimensions of a contraction from a reduction block, however it was written.

    Left and right are in the order in which the term reads them. Axes collapse only where the
    strides prove that they run without a gap through each buffer that has them.
    """
    blocks = {one.name: one for one in find(program.body, Block)}
    if block not in blocks:
        raise ProgramError(unknown("block", block, blocks))
    reduction = blocks[block]
    loops = axis_loops(reduction, path_to(program, reduction))
    roles = contraction_of(reduction, needs_free_axis=False)
    if roles is None or len(loops) < len(reduction.axes):
        raise ProgramError(f"block {block} is no contraction, or its axes are no longer its loops")
    if roles.left_operands and reads(reduction)[0] in roles.right_operands:
        roles = roles.mirrored()

    runs = []
    for axes in (roles.batch, roles.left, roles.right, roles.contracting):
        runs += _collapsible_runs(program, reduction, loops, axes)
    indices = reduction.target.indices
    shape = tuple(loops[index.name].extent if isinstance(index, Var) else 1 for index in indices)
    return Dimensions(roles.batch, roles.left, roles.right, roles.contracting, shape, tuple(runs))


def _collapsible_runs(
    program: Program, block: Block, loops: Mapping[str, For], axes: Sequence[str]
) -> list[tuple[str, ...]]:
    next_inner = {
        outer: inner
        for outer, inner in itertools.permutations(axes, 2)
        if loops[inner].stop != 1 and _collapse(program, block, loops, outer, inner)
    }
    runs = []
    for first in next_inner:
        if first in next_inner.values():
            continue
        run = [first]
        while run[-1] in next_inner and len(run) < len(axes):
            run.append(next_inner[run[-1]])
        runs.append(tuple(run))
    return runs


def _collapse(
    program: Program, block: Block, loops: Mapping[str, For], outer: str, inner: str
) -> bool:
    """Whether in each buffer, one step of `outer` goes as far as all the steps of `inner`."""
    for loop in (loops[outer], loops[inner]):
        if loop.start != 0 or not is_invariant(loop.stop):
            return False
    for load in (block.target, *reads(block)):
        outer_stride, inner_stride = _stride(program, load, outer), _stride(program, load, inner)
        if outer_stride is None or inner_stride is None:
            return False
        if multiplied_out(outer_stride - inner_stride * loops[inner].stop) != Linear({}):
            return False
    return True


def _stride(program: Program, load: Load, axis: str) -> Expr | None:
    """How far apart the elements for successive values of an axis are stored, if that is fixed."""
    buffer, indices = program.buffers[load.buffer], load.indices
    if layout := buffer.layout:
        indices = substitute(layout.indices, dict(zip(layout.vars, indices, strict=True)))
    steps = [stride(index, axis) for index in indices]
    if None in steps or (any(steps) and (buffer.align or buffer.swizzle)):
        return None
    return row_major([step or 0 for step in steps], stored_shape(buffer))
