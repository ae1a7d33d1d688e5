"""Register tiles for a large window that slides across the vectors, as a depthwise layer's does.

A tile has one vector of channels for each of a few neighbouring pixels. Each row of the window is
unrolled, so those pixels share its weights, and most of what they read.
"""

from tir.ir.stmt import Block
from tir.ir.traversal import variables
from tir.schedule.estimates import vector_lanes
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.nests import is_fixed, likely_extent
from tir.schedule.rules.tile_sizes import even_part
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses, all_run_along
from tir.targets.target import Target

LEAST_TERMS = 16  # a smaller window is unrolled whole, and its weights stay in registers
WIDEST = 32


def slides_across(
    sch: Schedule, block: Block, pixels: LoopHandle, columns: LoopHandle, window: list[LoopHandle]
) -> bool:
    if likely_extent(sch, *window) < LEAST_TERMS or not is_fixed(sch, pixels, *window):
        return False
    loads, sliding = accesses(block), {pixels.name, window[-1].name}
    slides = any(sliding <= variables(index) for load in loads for index in load.indices[:-1])
    is_serial = sch.get(pixels).kind == sch.get(columns).kind == "serial"
    is_narrow = likely_extent(sch, window[-1]) <= WIDEST
    return slides and is_serial and is_narrow and all_run_along(loads, columns.name)


def in_sliding_tiles(
    sch: Schedule,
    cpu: Target,
    name: str,
    others: list[LoopHandle],
    columns: LoopHandle,
    window: list[LoopHandle],
) -> None:
    """The last of the `others` runs over the pixels."""
    *outer, pixels = others
    extent = likely_extent(sch, pixels)
    counts = [even_part(extent, cpu.vector_registers // part) for part in (3, 4, 6)]
    count = sch.sample_categorical(dict.fromkeys(counts), name=f"{name}.pixels")
    tiles, few = sch.split(pixels, [None, count])
    vectors, lanes = sch.split(columns, [None, vector_lanes(cpu, sch.get(name).target.dtype)])
    sch.reorder(*outer, tiles, vectors, *window, few, lanes)
    sch.unroll(window[-1])
    sch.unroll(few)
    sch.vectorize(lanes)
