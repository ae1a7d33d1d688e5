"""Tiles for a block that reads an operand down its columns."""

from tir.errors import ScheduleError
from tir.ir.arith import row_major, stride
from tir.ir.expr import Load
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.nests import is_fixed, likely_extent
from tir.schedule.rules.tile_sizes import rounded_up
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses, is_transposed

LINE = 64  # bytes; a transpose's tile takes one line from each row that it reads
TILE = 256  # and writes runs this long


def last_transposed(
    loops: list[LoopHandle], columns: LoopHandle, loads: list[Load]
) -> LoopHandle | None:
    """The innermost of some loops that a load has in the place of the result's columns."""
    for rows in reversed(loops):
        if any(is_transposed(load, rows.name, columns.name) for load in loads):
            return rows
    return None


def in_transposed_tiles(
    sch: Schedule,
    name: str,
    band: list[LoopHandle],
    rows: LoopHandle,
    columns: LoopHandle,
    lanes: int,
) -> None:
    """Tiles, so that both sides use each cache line whole.

    Lowering transposes each square of unrolled vectors in registers.
    """
    side = min(lanes, 8)
    if band[-1] == columns and band[-2] != rows and _are_one_run(sch, name, *band[-2:]):
        columns = sch.fuse(*band[-2:])
        band = [*band[:-2], columns]
    if max(likely_extent(sch, rows), likely_extent(sch, columns)) < side:
        raise ScheduleError(f"loops {rows.name} and {columns.name} are shorter than a vector")

    def tiled(loop: LoopHandle, what: str, default: int) -> list[LoopHandle]:
        default = min(default, rounded_up(likely_extent(sch, loop), 8))
        size = sch.sample_tile(loop, most=256, multiple=8, default=default, name=f"{name}.{what}")
        parts: list[LoopHandle] = sch.split(loop, [None, size // side, side])
        return parts

    io, im, ii = tiled(rows, "rows", LINE // sch.get(name).target.dtype.bytes)
    jo, jm, ji = tiled(columns, "columns", TILE)
    outer = [{rows: io, columns: jo}.get(loop, loop) for loop in band]
    sch.reorder(*outer, im, jm, ii, ji)
    sch.unroll(ii)
    sch.vectorize(ji)


def _are_one_run(sch: Schedule, name: str, outer: LoopHandle, inner: LoopHandle) -> bool:
    """Whether each short row of a block's accesses goes on where the one before it ends."""
    block, length = sch.get(name), likely_extent(sch, inner)
    is_plain = is_fixed(sch, outer, inner) and sch.get(outer).kind == "serial" and not block.where
    if not is_plain or length >= TILE:
        return False
    for load in accesses(block):
        place = row_major(load.indices, sch.program.buffers[load.buffer].shape)
        step = stride(place, inner.name)
        if step is None or stride(place, outer.name) != step * length:
            return False
    return True
