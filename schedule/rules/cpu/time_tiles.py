"""Tiles in time for a stencil that runs many steps, and wavefronts of tiles for threads."""

import math

from tir.errors import ScheduleError
from tir.ir.expr import Var
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import changed_nests, path_to, touched
from tir.schedule.estimates import likely
from tir.schedule.rules.cpu.bands import Band, Column, tiles_of
from tir.schedule.rules.cpu.loops import vectorize_blocks
from tir.schedule.rules.cpu.threads import share_among_threads
from tir.schedule.rules.nests import blocks_in, handle, one_proof_budget
from tir.schedule.rules.tile_sizes import even_part
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses
from tir.targets.target import Target

# By the number of dimensions in space: the most steps in a tile, and its side in all but the last.
STEPS = {1: 32, 2: 24, 3: 6}
SIDE = {2: 12, 3: 12}


def schedule(sch: Schedule, cpu: Target, nest: For) -> None:
    blocks = list(find(nest, Block))
    main = max(blocks, key=lambda block: len(variables(accesses(block)[0])))
    space = variables(accesses(main)[0])
    grids = {
        load.buffer
        for block in blocks
        for load in accesses(block)
        if len(variables(load) - {nest.var}) >= len(space)
    }
    has_steps = not any(
        nest.var in variables(load)
        for one in blocks
        for load in accesses(one)
        if load.buffer in grids
    )
    is_swept = any(
        load.buffer in grids & {one.target.buffer for one in blocks}
        for one in blocks
        for load in accesses(one)[1:]
    )
    if not has_steps or not is_swept or len(space) not in STEPS or likely(nest.extent) < 2:
        return
    buffers = [sch.program.buffers[name] for name in grids]
    is_fixed = all(isinstance(extent, int) for one in buffers for extent in one.shape)
    total = sum(one.dtype.bytes * math.prod(map(likely, one.shape)) for one in buffers)
    if (
        is_fixed
        and total <= cpu.cache_bytes[1]
        or any(touched(load.indices) for one in blocks for load in accesses(one))
    ):
        return
    with one_proof_budget(nest):
        _tile(sch, cpu, nest, main, sum(one.dtype.bytes for one in buffers))


def _tile(sch: Schedule, cpu: Target, nest: For, main: Block, point_bytes: int) -> None:
    space = variables(accesses(main)[0])
    loops = [
        loop for loop in path_to(sch.program, main) if isinstance(loop, For) and loop.var in space
    ]
    band = Band(sch, handle(nest))
    time = next((row for row in band.rows if row[main.name] == Var(nest.var)), None)
    rows = [_row_for(band, main.name, nest, loops[: at + 1]) for at in range(len(loops))]
    if time is None or None in rows:
        raise ScheduleError(f"each step of loop {nest.var} needs more than neighbours of the last")

    rank, name = len(loops), main.name
    steps = sch.sample_categorical(
        [4, 6, 12, 24, 32, 64], default=STEPS[rank], name=f"{name}.steps"
    )
    sides = []
    if rank > 1:
        side = sch.sample_categorical([6, 12, 24, 48], default=SIDE[rank], name=f"{name}.side")
        sides = [side] * (rank - 1)
    # One step of a tile should stay in level 1 on a line, and otherwise in level 2.
    room = cpu.cache_bytes[0] // 2 if rank == 1 else cpu.cache_bytes[1] // 4
    room = room * sch.sample_categorical([1, 2, 4, 8, 16], default=4, name=f"{name}.room") // 4
    most = max(room // point_bytes // math.prod(sides), 128)
    length = likely(loops[-1].extent)
    is_whole = isinstance(loops[-1].extent, int) and length <= most and rank > 2
    sides += [] if is_whole else [most // 64 * 64]

    in_time = tiles_of(
        time, even_part(likely(nest.extent), steps, 1, cpu.threads if rank == 1 else 1)
    )
    in_space = [tiles_of(row, size) for row, size in zip(rows, sides, strict=False) if row]
    if rank == 1:
        outer = band.order_of_tiles([in_time, *in_space], cpu.threads)
    else:
        in_space = in_space[::-1] if rank == 2 else in_space
        outer = [in_time, *band.order_of_tiles(in_space, cpu.threads)]
    before = sch.program
    band.reschedule([*outer, *band.written_order()])
    for tiled in changed_nests(before, sch.program):
        vectorize_blocks(sch, cpu, blocks_in(tiled))
        if isinstance(tiled, For) and cpu.threads > 1:
            share_among_threads(sch, cpu, sch.get(handle(tiled)), depth=3)


def _row_for(band: Band, name: str, nest: For, loops: list[For]) -> Column | None:
    """The row that follows the last of these loops, skewed by the others and by time."""
    known = {nest.var, *(loop.var for loop in loops)}
    return next((row for row in band.rows if loops[-1].var in variables(row[name]) <= known), None)
