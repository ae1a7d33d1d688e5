"""Any contraction, seen as a batch of matmuls: `result[i, j] = reduce(left[i, k], right[k, j])`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from tir.analysis.contraction import Contraction, contraction_of
from tir.errors import ScheduleError
from tir.ir.dtypes import DType
from tir.ir.expr import Load, Op, Var
from tir.ir.stmt import Block
from tir.ir.traversal import find, variables
from tir.ir.tree import reads, touched
from tir.schedule.estimates import vector_lanes
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.nests import (
    is_fixed,
    isolate,
    likely_extent,
    loops_by_axis,
    require_plain_loops,
)
from tir.schedule.rules.tile_sizes import rounded_up
from tir.schedule.schedule import Schedule
from tir.schedule.strides import runs_along
from tir.targets.target import Target

FEW_ROWS = 16  # up to here, a copy of the other operand costs more than it saves
# The least extents at which an axis that runs along memory is preferred to a longer one.
LEAST_ROWS = 6
LEAST_COLUMNS = 4
LEAST_DEPTH = 8
LEAST_FILL = 0.7  # the share of its vectors' lanes that a row of the result should use
# With at most these rows, and at least so many terms for each, scattering the result costs less
# than transposing the right operand.
SCATTERED_ROWS, TERMS_PER_ROW = 128, 8
SCATTERED_DEPTH = 128  # from these terms on, it costs less than vectors that are not well filled

Value = TypeVar("Value")


class Dimension(NamedTuple):
    """A matmul's i, j or k, as it was before any padding."""

    axis: str | None  # a product of a vector and a matrix has no axis for i
    loop: LoopHandle
    others: list[LoopHandle]  # of the further axes that play the same part
    extent: int  # the likely one
    total: int  # with the other loops counted
    is_fixed: bool


@dataclass(frozen=True)
class Matmul:
    sch: Schedule
    target: Target
    block: str
    dtype: DType  # of the result
    roles: Contraction
    batch: list[LoopHandle]
    i: Dimension
    j: Dimension
    k: Dimension

    @property
    def dimensions(self) -> tuple[Dimension, Dimension, Dimension]:
        return self.i, self.j, self.k

    @property
    def outer(self) -> list[LoopHandle]:
        """The result's loops besides i and j."""
        return [*self.batch, *self.i.others, *self.j.others]

    @property
    def operands(self) -> tuple[Load, ...]:
        return *self.roles.left_operands, *self.roles.right_operands

    def choose(self, what: str, candidates: Iterable[Value], default: Value) -> Value:
        name = f"{self.block}.{what}"
        chosen: Value = self.sch.sample_categorical(candidates, default=default, name=name)
        return chosen

    def pad(self, rows: int, columns: int, depth: int) -> tuple[set[str], str | None]:
        """Rounds i, j and k up. Gives the blocks that pad operands, and the one that crops."""
        multiples = {self.i.axis: rows, self.j.axis: columns, self.k.axis: depth}
        factors = [multiples.get(axis, 1) for axis in self.sch.get(self.block).bindings]
        stages = self.sch.pad_einsum(self.block, factors)
        return {stage.name for stage in stages.reads}, stages.write and stages.write.name

    def current_roles(self) -> Contraction:
        """The roles, with the operands as steps have left them."""
        roles = contraction_of(self.sch.get(self.block))
        if roles is None:
            raise ScheduleError(f"block {self.block} is no longer a contraction")
        return roles if self.j.axis in roles.right else roles.mirrored()


def as_matmul(sch: Schedule, target: Target, name: str) -> Matmul | None:
    """Gives a contraction a nest of its own. A block that is nothing like one gives None."""
    block = sch.get(name)
    roles = contraction_of(block)
    if roles is None:
        if reason := _near_miss(block):
            raise ScheduleError(reason)
        return None
    if not roles.left_operands or not roles.right:
        return None
    require_plain_loops(sch, name)
    extents = {axis: likely_extent(sch, loop) for axis, loop in loops_by_axis(sch, name).items()}
    operands = (*roles.left_operands, *roles.right_operands)
    if not target.is_gpu:  # the largest is the dearest to copy against its grain
        operands = tuple(sorted(operands, key=lambda load: -_size(variables(load), extents)))
    i = _best_axis(roles.left, extents, roles.left_operands, LEAST_ROWS)
    j = _best_axis(roles.right, extents, (block.target,), LEAST_COLUMNS)
    k = _best_axis(roles.contracting, extents, operands, LEAST_DEPTH)
    assert j and k
    if not target.is_gpu:
        j = _scattered_axis(target, block, roles, extents, j) or j
    if not i and extents[k] < LEAST_DEPTH:  # few terms, and no rows to share them: a stencil
        return None
    if i:
        # Too few columns to fill a vector are better taken as the few rows of the transpose.
        few = FEW_ROWS if runs_along(roles.left_operands[0], i) else 3
        if _size(roles.right, extents) <= few < extents[i]:
            i, j, roles = j, i, roles.mirrored()

    isolate(sch, name)
    return matmul_along(sch, target, name, roles, i, j, k)


def matmul_along(
    sch: Schedule, target: Target, name: str, roles: Contraction, i: str | None, j: str, k: str
) -> Matmul:
    """A contraction in a nest of its own, with these of its axes as the matmul's."""
    block, loops = sch.get(name), loops_by_axis(sch, name)
    summed = [axis for axis in loops if axis not in variables(block.target)]
    batch = [loops[axis] for axis in loops if axis not in (*roles.left, *roles.right, *summed)]

    def dimension(axis: str | None, group: Iterable[str]) -> Dimension:
        loop = loops[axis] if axis else sch.add_unit_loop(name)
        others = [loops[other] for other in group if other != axis]
        extent, total = likely_extent(sch, loop), likely_extent(sch, loop, *others)
        return Dimension(axis, loop, others, extent, total, is_fixed(sch, loop))

    dimensions = dimension(i, roles.left), dimension(j, roles.right), dimension(k, summed)
    return Matmul(sch, target, name, block.target.dtype, roles, batch, *dimensions)


def _size(axes: Iterable[str], extents: dict[str, int]) -> int:
    return math.prod(extents[axis] for axis in axes)


def _scattered_axis(
    cpu: Target, block: Block, roles: Contraction, extents: dict[str, int], usual: str
) -> str | None:
    """An axis for the vectors that repays storing the result lane by lane."""
    depth = _size(roles.contracting, extents)
    full = [axis for axis in roles.right if fills_vectors(cpu, block, extents[axis])]
    grain = [axis for axis in full if runs_along(roles.right_operands[0], axis)]
    if usual not in full and depth >= SCATTERED_DEPTH:
        return next(iter(grain + full), None)
    if _size(roles.left, extents) <= min(SCATTERED_ROWS, depth // TERMS_PER_ROW):
        return next(iter(grain), None)
    return None


def fills_vectors(cpu: Target, block: Block, columns: int) -> bool:
    return columns >= LEAST_FILL * rounded_up(columns, vector_lanes(cpu, block.target.dtype))


def _best_axis(
    axes: tuple[str, ...], extents: dict[str, int], loads: tuple[Load, ...], least: int
) -> str | None:
    """One that a load runs along, if it is not too short, or else the last of the longest."""
    for load in loads:
        for axis in axes:
            if runs_along(load, axis) and extents[axis] >= least:
                return axis
    return max(reversed(axes), key=extents.__getitem__, default=None)


def _near_miss(block: Block) -> str | None:
    """Why a block is no contraction, if it accumulates products as a contraction does."""
    result, loads = block.target, reads(block)
    is_update = bool(block.reducer) or result in loads
    if not is_update or not any(_shares_operands(node, result) for node in find(block.value, Op)):
        return None
    if any(load.buffer == result.buffer and load != result for load in loads):
        return f"the terms of block {block.name} read {result.buffer}, which it writes"
    if not block.reducer:
        return f"block {block.name} is no reduction; write its update as `{result} += ...`"
    if touched([load.indices for load in (result, *loads)]):
        return f"block {block.name} takes an index from data"
    moving = [index for index in result.indices if variables(index)]
    if len(set(moving)) < len(moving) or not all(isinstance(index, Var) for index in moving):
        return f"each index of {result} would have to be an axis of its own"
    return None


def _shares_operands(node: Op, result: Load) -> bool:
    """Whether a node multiplies along a summed axis, with a factor that several results use."""
    if node.name != "*":
        return False
    left, right = (variables(list(find(factor, Load))) for factor in node.args)
    kept = variables(result)
    return bool((left & right) - kept) and bool((left ^ right) & kept)


def elementwise_consumer(sch: Schedule, producer: str) -> tuple[Block, Load] | None:
    """A block's only consumer and its read, if it reads one element for each point of its axes."""
    consumers = [sch.get(consumer) for consumer in sch.get_consumers(producer)]
    if len(consumers) != 1 or consumers[0].reducer:
        return None
    consumer, result = consumers[0], sch.get(producer).target.buffer
    loads = [load for load in dict.fromkeys(reads(consumer)) if load.buffer == result]
    if len(loads) != 1 or set(loads[0].indices) != set(map(Var, consumer.bindings)):
        return None
    return consumer, loads[0]
