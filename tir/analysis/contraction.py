"""The roles of a contraction's dimensions, read from any block."""

import itertools
from dataclasses import dataclass

from tir.analysis.polynomial import multiplied_out
from tir.errors import ProgramError, unknown
from tir.ir.arith import Linear, is_invariant, row_major, stride
from tir.ir.expr import Expr, Load, Var
from tir.ir.layouts import stored_shape
from tir.ir.program import Program
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import path_to, reads, substitute, touched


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

    def mirrored(self) -> "Contraction":
        return Contraction(
            self.batch,
            self.right,
            self.left,
            self.contracting,
            self.right_operands,
            self.left_operands,
        )


def contraction_of(block: Block, needs_free_axis: bool = True) -> Contraction | None:
    """The block's dimensions, free ones in the order of the result's, or None if it is no
    contraction.
    """
    loads = list(dict.fromkeys(reads(block)))
    spatial = [index.name for index in block.target.indices if isinstance(index, Var)]
    contracting = tuple(
        name
        for name in block.bindings
        if name not in variables(block.target) and name in variables(loads)
    )
    if (
        not block.reducer
        or not contracting
        or block.target.buffer in touched(loads)
        or touched([load.indices for load in loads])
    ):
        return None
    if len(set(spatial)) != len(spatial) or set(spatial) != variables(block.target):
        return None
    operands = [load for load in loads if variables(load) & set(contracting)]
    users = {name: [load for load in operands if name in variables(load)] for name in spatial}
    free = [name for name in spatial if 0 < len(users[name]) < len(operands)]
    if not free and needs_free_axis:
        return None
    right = users[free[-1]] if free else operands[1:]
    left = [load for load in operands if load not in right]
    left_free, right_free = (
        tuple(name for name in free if all(load in side for load in users[name]))
        for side in (left, right)
    )
    batch = tuple(name for name in spatial if name not in (*left_free, *right_free))
    return Contraction(batch, left_free, right_free, contracting, tuple(left), tuple(right))


@dataclass(frozen=True)
class Dimensions:
    """The axes of a contraction by their roles, the shape of its result, and the runs of axes that
    can be taken as one.
    """

    batch: tuple[str, ...]
    left: tuple[str, ...]
    right: tuple[str, ...]
    contracting: tuple[str, ...]
    shape: tuple[Expr, ...]
    collapsible: tuple[tuple[str, ...], ...]


def contraction_dimensions(program: Program, block: str) -> Dimensions:
    """Reads them from a reduction block, however it was written.

    Left and right are in the order in which the term reads them.

    Axes collapse only where the strides prove that they run through each buffer that has them
    without a gap.
    """
    blocks = {one.name: one for one in find(program.body, Block)}
    if block not in blocks:
        raise ProgramError(unknown("block", block, blocks))
    found, loops = (
        blocks[block],
        {Var(loop.var): loop for loop in path_to(program, blocks[block]) if isinstance(loop, For)},
    )
    own = {
        axis: loops[value]
        for axis, value in found.bindings.items()
        if isinstance(value, Var) and value in loops
    }
    if (roles := contraction_of(found, needs_free_axis=False)) is None or len(own) < len(
        found.axes
    ):
        raise ProgramError(f"block {block} is no contraction, or its axes are no longer its loops")
    roles = (
        roles.mirrored()
        if roles.left_operands and reads(found)[0] in roles.right_operands
        else roles
    )
    loads = [found.target, *reads(found)]

    def follows(outer: str, inner: str) -> bool:
        if not all(
            own[axis].start == 0 and is_invariant(own[axis].stop) for axis in (outer, inner)
        ):
            return False
        strides = [[_stride(program, load, axis) for axis in (outer, inner)] for load in loads]
        return all(
            a is not None
            and b is not None
            and multiplied_out(a - b * own[inner].stop) == Linear({})
            for a, b in strides
        )

    runs: list[tuple[str, ...]] = []
    for axes in (roles.batch, roles.left, roles.right, roles.contracting):
        after = {
            outer: inner
            for outer, inner in itertools.permutations(axes, 2)
            if own[inner].stop != 1 and follows(outer, inner)
        }
        for first in (axis for axis in after if axis not in after.values()):
            runs.append((first,))
            while runs[-1][-1] in after and len(runs[-1]) < len(axes):
                runs[-1] += (after[runs[-1][-1]],)
    shape = tuple(
        own[index.name].extent if isinstance(index, Var) else 1 for index in found.target.indices
    )
    return Dimensions(roles.batch, roles.left, roles.right, roles.contracting, shape, tuple(runs))


def _stride(program: Program, load: Load, axis: str) -> Expr | None:
    """How far apart in storage the elements for successive values of an axis are, if that is
    fixed.
    """
    buffer, indices = program.buffers[load.buffer], load.indices
    if buffer.layout:
        indices = substitute(
            buffer.layout.indices, dict(zip(buffer.layout.vars, indices, strict=True))
        )
    steps, shape = [stride(index, axis) for index in indices], stored_shape(buffer)
    if None in steps or (any(steps) and (buffer.align or buffer.swizzle)):
        return None
    return row_major([step or 0 for step in steps], shape)
