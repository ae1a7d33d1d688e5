"""The normal form of a contraction on a GPU: each operand is a batch of whole matrices.

`reindex` gives any contraction that form. Its copies are then inlined into the loads of the tiles,
or are kept in global memory if an asynchronous copy could not read the original.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tir.analysis.contraction import contraction_of
from tir.analysis.facts import Facts
from tir.analysis.fills import writers
from tir.errors import ScheduleError
from tir.ir.arith import linear, stride
from tir.ir.expr import Expr, Load, Var, op
from tir.ir.stmt import Block
from tir.ir.traversal import variables
from tir.ir.tree import reads, touched
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.gpu.copies import panel_of
from tir.schedule.rules.gpu.hardware import ASYNC_BYTES
from tir.schedule.rules.matmul import Dimension, Matmul, matmul_along
from tir.schedule.rules.nests import is_fixed, loops_by_axis
from tir.schedule.rules.tile_sizes import rounded_up
from tir.schedule.schedule import Schedule
from tir.schedule.strides import runs_along

LEAST_FILL = 0.7  # the share of a tile that an axis should use, or it is joined with the others
LEAST_TILE = 64
MOST_DIMENSIONS = 5  # of a buffer that TMA reads


@dataclass(frozen=True)
class Matrices:
    """A matmul whose operands and result have two of i, j and k as their last indices."""

    matmul: Matmul
    copies: list[str]  # the blocks that `reindex` has put before it, one for each operand
    copy_out: str | None  # and the one after it

    def copy_of(self, operand: Load) -> str | None:
        return operand.buffer if operand.buffer in self.copies else None


class Sources(NamedTuple):
    """Where the tiles of a matmul's operands come from."""

    are_loadable: list[bool]  # by asynchronous copies, for each operand
    inlined: list[str]  # the copies that are to become part of the tiles' loads


def with_plain_result(sch: Schedule, block: Block) -> None:
    """Has a product that stores to such as `C[i, h * 64 + j]` store to a copy with plain indices."""
    axes = tuple(Var(axis) for axis in block.bindings if axis in variables(block.target))
    if contraction_of(block) or touched(block.target.indices) or block.target.buffer in touched(reads(block)):
        return
    roles = contraction_of(replace(block, target=replace(block.target, indices=axes)))
    if not roles or not roles.left or not roles.right:
        return
    in_order = [axis for index in block.target.indices for axis in _by_stride(index, axes)]
    stages = sch.reindex(block.name, [[axis] for axis in dict.fromkeys(in_order)])
    for copy in stages.reads:
        sch.compute_inline(copy)


def _by_stride(index: Expr, axes: tuple[Var, ...]) -> list[str]:
    """The axes in an index, with that of the shortest steps last."""
    used = [axis.name for axis in axes if axis.name in variables(index)]
    return sorted(used, key=lambda axis: -abs(stride(index, axis) or 0))


def as_matrices(matmul: Matmul, along_k: bool = False, is_masked: bool = False) -> Matrices:
    """With `along_k`, the rows of all operands must run along k.

    `is_masked` says that a factor is more than a load, and that all of it is to be the operand.
    """
    sch, name = matmul.sch, matmul.block
    i, j, k = groups = [_joined_axes(matmul, dimension) for dimension in matmul.dimensions]
    is_joined = any(len(group) > 1 for group in groups)
    is_transposed = along_k and not all(runs_along(load, k[-1]) for load in matmul.operands)
    are_distinct = len(touched(matmul.operands)) == len(matmul.operands)
    are_matrices = all(_is_matrix(matmul, load) for load in matmul.operands)
    if are_matrices and are_distinct and not (is_joined or is_transposed or is_masked):
        return Matrices(matmul, [], None)

    order = [i, j, k] if along_k else _order_in_memory(matmul, i, j, k)
    stages = sch.reindex(name, order)
    block = sch.get(name)
    renamed = dict(zip(map(tuple, order), list(block.bindings)[-3:], strict=True))
    rows, columns, terms = (renamed[tuple(group)] for group in groups)
    roles = contraction_of(block)
    if roles is None:
        raise ScheduleError(f"block {name} is no longer a contraction")
    if columns not in roles.right:
        roles = roles.mirrored()
    reindexed = matmul_along(sch, matmul.target, name, roles, rows, columns, terms)
    return Matrices(reindexed, [copy.name for copy in stages.reads], stages.write.name)


def _joined_axes(matmul: Matmul, dimension: Dimension) -> list[str]:
    """The axes that become one: all of a dimension's, if its own would fill the tiles badly.

    So it is with a convolution's window too, whose tiles are copied in any case.
    """
    sch, axis = matmul.sch, str(dimension.axis)
    loops = loops_by_axis(sch, matmul.block)
    others = [name for name, loop in loops.items() if loop in dimension.others]
    if dimension is matmul.k:
        axes = [*others, axis]
    else:
        in_result = [index.name for index in sch.get(matmul.block).target.indices if variables(index)]
        axes = [name for name in in_result if name in (*others, axis)]
    if not is_fixed(sch, *(loops[name] for name in axes[1:])):
        return [axis]
    fill = dimension.extent / rounded_up(max(dimension.extent, 1), LEAST_TILE)
    has_window = any(
        _has_window(matmul, load) for load in matmul.operands if axis in variables(load)
    )
    return axes if has_window or (dimension.is_fixed and fill < LEAST_FILL) else [axis]


def _has_window(matmul: Matmul, load: Load) -> bool:
    """Whether an index moves with both a free axis and a summed one."""
    roles = matmul.roles
    return any(
        variables(index) & set(roles.contracting) and variables(index) & {*roles.left, *roles.right}
        for index in load.indices
    )


def _order_in_memory(matmul: Matmul, i: list[str], j: list[str], k: list[str]) -> list[list[str]]:
    """The order of the new axes that transposes the fewest operands, and not the result."""

    def transposes(order: list[list[str]]) -> int:
        count = 0
        for load in matmul.operands:
            *_, last = (group for group in order if variables(load) & set(group))
            count += not variables(load.indices[-1]) & {last[-1]}
        return count

    return min([[i, k, j], [i, j, k], [k, i, j]], key=transposes)


def _is_matrix(matmul: Matmul, load: Load) -> bool:
    """Whether an operand is all of a buffer, and has the tile's two axes last."""
    tiled = {Var(str(dimension.axis)) for dimension in matmul.dimensions}
    loops = loops_by_axis(matmul.sch, matmul.block)
    is_plain = all(isinstance(index, Var) for index in load.indices)
    if not is_plain or len(set(load.indices)) < len(load.indices):
        return False
    if len(set(load.indices[-2:]) & tiled) < len(set(load.indices) & tiled):
        return False
    return all(
        _spans(matmul.sch, loops[str(index)], load, at) for at, index in enumerate(load.indices)
    )


def _spans(sch: Schedule, handle: LoopHandle, load: Load, at: int) -> bool:
    """Whether one index of a load is a loop that runs through all of that dimension."""
    loop, extent = sch.get(handle), sch.program.buffers[load.buffer].shape[at]
    return isinstance(load.indices[at], Var) and (loop.start, loop.stop) == (0, extent)


def is_loadable(matrices: Matrices, operand: Load, multiples: dict[str | None, int]) -> bool:
    """Whether asynchronous copies can read an operand where it lies.

    Its axes will be padded to these multiples. Such a copy fills in zeros only past a buffer's end.
    """
    sch = matrices.matmul.sch
    facts = Facts.of(sch.program)
    reader = matrices.copy_of(operand) or matrices.matmul.block
    source = sch.get(reader).value if matrices.copy_of(operand) else operand
    if not isinstance(source, Load) or len(operand.indices) < 2:
        return False
    loops = loops_by_axis(sch, reader)
    if not _has_aligned_rows(sch, source, loops):
        return False

    places = []
    for axis in map(str, operand.indices[-2:]):
        moving = [at for at, index in enumerate(source.indices) if axis in variables(index)]
        if len(moving) != 1 or stride(source.indices[moving[0]], axis) != 1:
            return False
        is_padded = not facts.proves(op("==", sch.get(loops[axis]).extent % multiples[axis], 0))
        if is_padded and not _spans(sch, loops[axis], source, moving[0]):
            return False
        places += moving
    if places[0] >= places[1] or places[1] != len(source.indices) - 1:
        return False
    start = linear(source.indices[-1]).plus(linear(operand.indices[-1]), -1)
    per_copy = ASYNC_BYTES // source.dtype.bytes
    return all(part % per_copy == 0 for part in (start.constant, *start.terms.values()))


def _has_aligned_rows(sch: Schedule, load: Load, loops: dict[str, LoopHandle]) -> bool:
    """A temporary is stored only as far as it is used, so the load must use all of it."""
    buffer = sch.program.buffers[load.buffer]
    if buffer.layout or buffer.scope != "global" or len(buffer.shape) > MOST_DIMENSIONS:
        return False
    if sch.program.is_temporary(load.buffer):
        for at, index in enumerate(load.indices):
            if str(index) not in loops or not _spans(sch, loops[str(index)], load, at):
                return False
    if buffer.align:
        return buffer.align == ((len(buffer.shape) - 2, panel_of(load.dtype), 0),)
    row_bytes = buffer.shape[-1] * load.dtype.bytes
    return Facts.of(sch.program).proves(op("==", row_bytes % ASYNC_BYTES, 0))


def place_operands(
    matrices: Matrices, multiples: dict[str | None, int], may_copy: bool
) -> Sources:
    """With `may_copy`, an operand that asynchronous copies cannot read gets a copy that they can.

    So does one that must be transposed, in any case. A later rule schedules those copies.
    """
    matmul, sch = matrices.matmul, matrices.matmul.sch
    are_loadable, kept = [], set()
    for operand in matmul.operands:
        if is_loadable(matrices, operand, multiples):
            are_loadable.append(True)
            continue
        writer = _writer_to_align(matrices, operand, may_copy)
        if writer:
            sch.storage_align(writer, 0, -2, panel_of(operand.dtype), 0)
            kept.add(writer)
        are_loadable.append(writer is not None)
    return Sources(are_loadable, [copy for copy in matrices.copies if copy not in kept])


def _writer_to_align(matrices: Matrices, operand: Load, may_copy: bool) -> str | None:
    """A block that writes the whole operand to a temporary, if there is to be one."""
    sch = matrices.matmul.sch
    if not 2 <= len(operand.indices) <= MOST_DIMENSIONS:
        return None
    if copy := matrices.copy_of(operand):
        return copy if may_copy or _transposes(sch.get(copy)) else None
    if _may_get_gaps(sch, operand.buffer):
        return writers(sch.program, operand.buffer)[0].name
    if may_copy:
        return str(sch.cache_read(matrices.matmul.block, operand.buffer, "global").name)
    return None


def _transposes(copy: Block) -> bool:
    """Whether a copy reads along the columns of the matrix that it writes."""
    down, across = map(str, copy.target.indices[-2:])
    return any(runs_along(load, down) and across in variables(load) for load in reads(copy))


def _may_get_gaps(sch: Schedule, name: str) -> bool:
    """Whether a buffer's rows can be aligned where they are written, which costs nothing."""
    buffer = sch.program.buffers[name]
    is_plain = buffer.scope == "global" and not buffer.layout and not buffer.align
    is_written = bool(writers(sch.program, name))
    return sch.program.is_temporary(name) and is_plain and is_written
