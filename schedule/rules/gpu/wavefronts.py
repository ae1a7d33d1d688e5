"""Nests with no parallel loop, whose diagonals are parallel: dynamic programs, and Gauss-Seidel."""

from tir.errors import ScheduleError
from tir.ir.stmt import For
from tir.ir.traversal import find
from tir.ir.tree import touched
from tir.schedule.estimates import likely_work
from tir.schedule.rules.cpu.bands import Band, Column, tiles_of
from tir.schedule.rules.gpu.building import require_buildable
from tir.schedule.rules.gpu.hardware import WARP
from tir.schedule.rules.nests import blocks_in, handle, is_innermost, is_parallel, one_proof_budget
from tir.schedule.schedule import Schedule
from tir.targets.target import Target

LEAST_WORK = 2**12  # executions of blocks; one thread does fewer as fast as several launches


def schedule(sch: Schedule, gpu: Target, nest: For) -> None:
    """The host launches each diagonal of tiles, and a block takes a tile diagonal by diagonal."""
    if is_innermost(nest) or likely_work(nest) < LEAST_WORK:
        return
    if any(touched((loop.start, loop.stop)) for loop in find(nest, For)):
        raise ScheduleError("data decides the bounds of its loops")
    names = blocks_in(nest)
    side = sch.sample_categorical([2 * WARP, WARP, 4 * WARP], name=f"{names[0]}.tile")
    with one_proof_budget(nest):
        band = Band(sch, handle(nest))
        if len(band.rows) < 2:
            raise ScheduleError("the dependences leave no diagonal parallel")
        *outer, rows, columns = band.rows
        down, across = tiles_of(rows, side), tiles_of(columns, side)
        row, column = _within(rows, side), _within(columns, side)
        times = [*outer, _sum(down, across), down, _sum(row, column), row]
        band.reschedule([*times, band.places()])
        for name in band.names:
            _bind(sch, name)
    for outermost in dict.fromkeys(loop for name in band.names for loop in sch.get_loops(name)[:1]):
        require_buildable(sch, gpu, outermost)


def _bind(sch: Schedule, name: str) -> None:
    """A loop with one iteration is left out, so there may be none over the tiles of a diagonal."""
    loops = sch.get_loops(name)
    if len(loops) < 2 or sch.get(loops[-1]).axis:
        return
    if not any(sch.get(loop).axis for loop in loops):
        has_tiles = len(loops) > 3 and is_parallel(sch, loops[-3])
        sch.bind(loops[-3] if has_tiles else sch.add_unit_loop(loops[0]), "blockIdx.x")
    sch.bind(loops[-1], "threadIdx.x")


def _within(row: Column, side: int) -> Column:
    return {name: value % side for name, value in row.items()}


def _sum(first: Column, second: Column) -> Column:
    return {name: first[name] + second[name] for name in first}
