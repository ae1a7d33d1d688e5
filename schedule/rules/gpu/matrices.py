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
from tir.schedule.rules.gpu.copies import ROW_THREADS, copy_long_rows, panel_of
from tir.schedule.rules.gpu.hardware import ASYNC_BYTES
from tir.schedule.rules.matmul import Dimension, Matmul, matmul_along
from tir.schedule.rules.nests import is_fixed, likely_extent, loops_by_axis
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses, all_run_along, runs_along

SHORT_AXIS = 32  # under this, most of a tile would be padding, so the axis is joined with others
MOST_DIMENSIONS = 5  # of a buffer that TMA reads


@dataclass(frozen=True)
class Matrices:
    """A matmul whose operands are whole buffers, with the axes of their tiles last."""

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
    """Gives a product whose result is indexed as `C[i, h * 64 + j]` a copy with plain indices."""
    axes = tuple(Var(axis) for axis in block.bindings if axis in variables(block.target))
    if contraction_of(block) or touched(block.target.indices):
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
        in_result = map(str, sch.get(matmul.block).target.indices)
        axes = [name for name in in_result if name in (*others, axis)]
    if not is_fixed(sch, *(loops[name] for name in axes[1:])):
        return [axis]
    has_window = any(
        _has_window(matmul, load) for load in matmul.operands if axis in variables(load)
    )
    return axes if has_window or dimension.extent < SHORT_AXIS else [axis]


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


def _is_loadable(matrices: Matrices, operand: Load, multiples: dict[str | None, int]) -> bool:
    """Whether asynchronous copies can read an operand where it lies.

    Its axes will be padded to these multiples. Such a copy fills in zeros only past a buffer's end.
    """
    sch = matrices.matmul.sch
    facts = Facts.of(sch.program)
    reader = matrices.copy_of(operand) or matrices.matmul.block
    source = sch.get(reader).value if matrices.copy_of(operand) else operand
    if not isinstance(source, Load):
        return False
    loops = loops_by_axis(sch, reader)
    if not has_aligned_rows(sch, source):
        return False

    places = []
    for axis in map(str, operand.indices[-2:]):
        moving = [at for at, index in enumerate(source.indices) if axis in variables(index)]
        if len(moving) != 1 or stride(source.indices[moving[0]], axis) != 1:
            return False
        excess = sch.get(loops[axis]).extent % multiples.get(axis, 1)
        is_padded = not facts.proves(op("==", excess, 0))
        if is_padded and not _spans(sch, loops[axis], source, moving[0]):
            return False
        places += moving
    if places[0] >= places[1] or places[1] != len(source.indices) - 1:
        return False
    row_start = source.indices[-1] - operand.indices[-1]
    return is_multiple(row_start, ASYNC_BYTES // source.dtype.bytes)


def is_multiple(index: Expr, of: int) -> bool:
    """Whether each of its terms is."""
    form = linear(index)
    return all(part % of == 0 for part in (form.constant, *form.terms.values()))


def has_aligned_rows(sch: Schedule, load: Load) -> bool:
    """Whether asynchronous copies can reach each row of the buffer that an element is in."""
    buffer = sch.program.buffers[load.buffer]
    if buffer.layout or buffer.scope != "global" or not 2 <= len(buffer.shape) <= MOST_DIMENSIONS:
        return False
    if buffer.align:
        return buffer.align == ((len(buffer.shape) - 2, panel_of(load.dtype), 0),)
    row_bytes = buffer.shape[-1] * load.dtype.bytes
    return Facts.of(sch.program).proves(op("==", row_bytes % ASYNC_BYTES, 0))


def place_operands(matrices: Matrices, multiples: dict[str | None, int], may_copy: bool) -> Sources:
    """With `may_copy`, an operand that asynchronous copies cannot read gets a copy that they can.

    So does one that must be transposed, in any case.
    """
    matmul, sch = matrices.matmul, matrices.matmul.sch
    are_loadable, inlined = [], list(matrices.copies)
    for operand in matmul.operands:
        copy = matrices.copy_of(operand)
        if not _is_matrix(matmul, operand) or not 2 <= len(operand.indices) <= MOST_DIMENSIONS:
            are_loadable.append(False)
        elif _is_loadable(matrices, operand, multiples):
            are_loadable.append(True)
        elif not copy and _may_get_gaps(sch, operand.buffer):
            _align_rows(sch, writers(sch.program, operand.buffer)[0])
            are_loadable.append(True)
        elif may_copy or (copy and _transposes(sch.get(copy))):
            if copy:
                inlined.remove(copy)
            _keep(sch, copy or sch.cache_read(matmul.block, operand.buffer, "global").name)
            are_loadable.append(True)
        else:
            are_loadable.append(False)
    return Sources(are_loadable, inlined)


def _align_rows(sch: Schedule, writer: Block) -> None:
    sch.storage_align(writer.name, 0, -2, panel_of(writer.target.dtype), 0)


def _keep(sch: Schedule, name: str) -> None:
    """Gives a copy aligned rows. One that does more than copy long rows is left to later rules."""
    copy = sch.get(name)
    _align_rows(sch, copy)
    columns = sch.get_loops(name)[-1]
    is_straight = all_run_along(accesses(copy), columns.name)
    is_long = not is_fixed(sch, columns) or likely_extent(sch, columns) > 2 * ROW_THREADS
    if is_straight and is_long:
        with sch.attempt("copy of long rows"):
            copy_long_rows(sch, name)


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
