"""Tiles in time for a stencil that runs many steps, and wavefronts of tiles for threads."""

import math

from tir.errors import ScheduleError
from tir.ir.arith import stride
from tir.ir.expr import Load
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, size_names, variables
from tir.ir.tree import changed_nests, path_to, reads, touched, written
from tir.schedule.estimates import likely
from tir.schedule.rules.cpu.bands import Band, Column, tiles_of
from tir.schedule.rules.cpu.loops import vectorize_blocks
from tir.schedule.rules.cpu.threads import share_among_threads
from tir.schedule.rules.nests import blocks_in, handle, one_proof_budget
from tir.schedule.rules.tile_sizes import even_part
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses
from tir.targets.target import Target

STEPS = {1: 32, 2: 24, 3: 6}  # the most in a tile, by the number of dimensions in space
SIDE = 12  # of a tile, in all of those but the last
SHORTEST_ROW = 256
SKEW = 48  # about how much longer a row's range is, over all the steps of a tile


def schedule(sch: Schedule, cpu: Target, nest: For) -> None:
    blocks = list(find(nest, Block))
    main = max(blocks, key=lambda block: len(_space(accesses(block)[0], nest)))
    space = _space(accesses(main)[0], nest)
    loads = [load for block in blocks for load in accesses(block)]
    grids = [load for load in loads if len(_space(load, nest)) >= len(space)]
    if len(space) not in STEPS or likely(nest.extent) < 2 or touched([x.indices for x in loads]):
        return
    # A step may pick one of a few grids, as `t % 2` does, but must not move through one.
    if any(stride(index, nest.var) for load in grids for index in load.indices):
        return
    if not touched(grids) & written(nest) & touched([reads(block) for block in blocks]):
        return

    buffers = [sch.program.buffers[name] for name in touched(grids)]
    total = sum(one.dtype.bytes * math.prod(map(likely, one.shape)) for one in buffers)
    if total > cpu.cache_bytes[1] or size_names([one.shape for one in buffers]):
        around = [loop for loop in path_to(sch.program, main) if isinstance(loop, For)]
        loops = [loop for loop in around if loop.var in space]
        point_bytes = sum(
            one.dtype.bytes * math.prod(map(likely, one.shape[: -len(space)])) for one in buffers
        )
        with one_proof_budget(nest):
            _tile(sch, cpu, nest, main.name, loops, point_bytes)


def _space(load: Load, nest: For) -> set[str]:
    return variables(load) - {nest.var}


def _tile(
    sch: Schedule, cpu: Target, nest: For, name: str, loops: list[For], point_bytes: int
) -> None:
    """`loops` are those over space, around the block with this name."""
    band = Band(sch, handle(nest))
    time = band.row_along(name, nest.var)
    rows = [_row_for(band, name, nest, loops[: at + 1]) for at in range(len(loops))]
    rank = len(loops)
    most = sch.sample_categorical([6, 12, 24, 32, 64], default=STEPS[rank], name=f"{name}.steps")
    # On a line, a wavefront takes its tiles from several spans of time.
    steps = even_part(likely(nest.extent), most, 1, cpu.threads if rank == 1 else 1)
    sides = _sides(sch, cpu, name, loops, point_bytes)
    in_space = [tiles_of(row, side) for row, side in zip(rows, sides, strict=False)]
    if rank == 1:
        outer = band.order_of_tiles([tiles_of(time, steps), *in_space], cpu.threads)
    else:
        # On a plane, the next tile is the one below, which shares most with this one.
        in_order = in_space[::-1] if rank == 2 else in_space
        outer = [tiles_of(time, steps), *band.order_of_tiles(in_order, cpu.threads)]

    before = sch.program
    band.reschedule([*outer, *band.written_order()])
    for tiled in changed_nests(before, sch.program):
        vectorize_blocks(sch, cpu, blocks_in(tiled))
        if isinstance(tiled, For) and cpu.threads > 1:
            share_among_threads(sch, cpu, sch.get(handle(tiled)), depth=3)


def _sides(sch: Schedule, cpu: Target, name: str, loops: list[For], point_bytes: int) -> list[int]:
    """One step of a tile stays in level 1 on a line, and otherwise in level 2.

    The short rows of a box are left whole.
    """
    *across, along = loops
    sides: list[int] = []
    if across:
        # The next tile may go to another thread, so it should share little with this one.
        default = SIDE if len(across) > 1 else 4 * SIDE if cpu.threads > 1 else 2 * SIDE
        side = sch.sample_categorical([6, SIDE, 24, 48], default=default, name=f"{name}.side")
        sides = [side] * len(across)
    room = cpu.cache_bytes[1] // 4 if across else cpu.cache_bytes[0] // 2
    length = max(room // point_bytes // math.prod(sides) // 64 * 64, SHORTEST_ROW)
    if len(across) == 1 and isinstance(along.extent, int):  # a wavefront's tiles are equal
        length = even_part(along.extent + SKEW, length, 16, cpu.threads)
    is_whole = len(across) > 1 and isinstance(along.extent, int) and along.extent <= length
    return sides if is_whole else [*sides, length]


def _row_for(band: Band, name: str, nest: For, loops: list[For]) -> Column:
    """The row that follows the last of these loops, skewed by the others and by time."""
    known = {nest.var, *(loop.var for loop in loops)}
    for row in band.rows:
        if loops[-1].var in variables(row[name]) <= known:
            return row
    raise ScheduleError(f"a step of loop {nest.var} needs more than neighbours from the one before")
