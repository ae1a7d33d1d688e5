"""Contractions on a CPU whose right operand is frozen, and so is packed before any call.

A call then copies nothing, and reads the left operand in place.
"""

import functools
import math
from typing import NamedTuple

from tir.analysis.frozen import depends_only_on
from tir.ir.expr import Op
from tir.ir.traversal import find
from tir.schedule.estimates import lane_bytes, likely
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.cpu.packing import Operand, as_panels, fill
from tir.schedule.rules.cpu.tiles import (
    accumulate_in_registers,
    lanes_of,
    prefetch_results,
    register_tile,
)
from tir.schedule.rules.matmul import Matmul
from tir.schedule.rules.nests import is_fixed, likely_extent
from tir.schedule.rules.tile_sizes import even_part, tile_count

LEAST_ROWS = 4  # with fewer, memory sets the pace, and several rows of weights in place come faster
MOST_UNROLLED = 128  # multiply-adds of vectors
SHORT_TERMS = 4  # a loop over so few is unrolled


def has_frozen_columns(matmul: Matmul) -> bool:
    sch, operands = matmul.sch, matmul.roles.right_operands
    is_frozen = all(depends_only_on(sch.program, load.buffer, sch._frozen) for load in operands)
    is_plain = len(operands) == 1 and not _periods(matmul)
    has_rows = matmul.i.total >= LEAST_ROWS or not is_plain
    return is_frozen and has_rows and not matmul.j.others


def _periods(matmul: Matmul) -> list[int]:
    """The numbers of terms that share a byte or a scale, as in `W[j, k // 2]`."""
    divisions = (node for node in find(matmul.roles.right_operands, Op) if node.name == "//")
    pairs = (node.args for node in divisions)
    return [b for a, b in pairs if isinstance(b, int) and str(a) == matmul.k.axis]


def _uses_of_each(matmul: Matmul) -> int:
    """How many rows share an element of the left operand, as the windows of a convolution do."""
    buffers = (matmul.sch.program.buffers[load.buffer] for load in matmul.roles.left_operands)
    elements = max(math.prod(map(likely, buffer.shape)) for buffer in buffers)
    return max(matmul.i.total * matmul.k.total // max(elements, 1), 1)


def prepacked(matmul: Matmul, threads: int) -> list[LoopHandle]:
    sch, level_2, item_bytes = matmul.sch, matmul.target.cache_bytes[1], lane_bytes(matmul.dtype)
    height, width = register_tile(matmul, is_padded=False)
    while matmul.j.is_fixed and matmul.j.extent <= width // 2 < lanes_of(matmul):
        width //= 2  # a shorter vector
    # A panel, the next one and the rows that they meet stay in level 2 together.
    # One tile of rows uses a panel just once, so that is best read in long runs.
    part = matmul.choose("l2_part", [1, 4, 6, 8, 12, 16], 6 if matmul.i.total > height else 1)
    most_terms = level_2 // part // (width * item_bytes)
    k_size = even_part(matmul.k.extent, most_terms, math.lcm(*_periods(matmul)))
    k_outer, k_inner = fill(sch, matmul.k.others, most_terms // k_size)
    ko, ki = sch.split(matmul.k.loop, [None, k_size])
    weight_bytes = matmul.j.total * matmul.k.total * item_bytes
    panels_stay = weight_bytes <= level_2 // 2 and matmul.i.total > matmul.j.total
    if panels_stay:
        tasks, tiles, ii, ji = _row_by_row(matmul, height, width)
    else:
        row_bytes = k_size * likely_extent(sch, *k_inner) * item_bytes
        tasks, tiles, ii, ji = _panel_by_panel(matmul, height, width, row_bytes, threads)
    sch.reorder(*matmul.batch, *k_outer, ko, *tasks, tiles, *k_inner, ki, ii, ji)
    ko = functools.reduce(sch.fuse, [*k_outer, ko])
    product = accumulate_in_registers(matmul, ko, tiles, ii, ji, None)
    vectors = height * tile_count(width, lanes_of(matmul))
    if periods := [one for one in _periods(matmul) if one * vectors <= MOST_UNROLLED]:
        sch.unroll(sch.split(ki, [None, max(periods)])[1])
    elif k_inner and k_size <= max(SHORT_TERMS, MOST_UNROLLED // vectors) and is_fixed(sch, ki):
        sch.unroll(ki)

    for load in matmul.roles.right_operands:
        operand = Operand(matmul, product, load, load.buffer, is_padded=False)
        copy, loops = operand.whole_copy()
        as_panels(operand, copy, loops, matmul.j, width)
        if matmul.j.extent > width and not panels_stay:
            sch.prefetch(tasks[-1], copy, 1)
    if not panels_stay:
        prefetch_results(matmul, tiles)
    return tasks


class _Loops(NamedTuple):
    tasks: list[LoopHandle]  # for threads to share
    tiles: LoopHandle
    rows: LoopHandle  # of one tile
    columns: LoopHandle


def _row_by_row(matmul: Matmul, height: int, width: int) -> _Loops:
    """All panels stay cached, so all else passes once, in an order that the CPU foresees."""
    io, ii = matmul.sch.split(matmul.i.loop, [None, height])
    jo, ji = matmul.sch.split(matmul.j.loop, [None, width])
    return _Loops([*matmul.i.others, io], jo, ii, ji)


def _panel_by_panel(
    matmul: Matmul, height: int, width: int, row_bytes: int, threads: int
) -> _Loops:
    """A block of rows stays cached, and each panel comes from memory during the one before.

    The tasks are in such an order that the threads' runs of them divide the longer side.
    """
    sch, level_2 = matmul.sch, matmul.target.cache_bytes[1]
    most_rows = matmul.choose("row_eighths", [1, 2, 3, 4], 4) * level_2 // 8 // row_bytes
    row_parts, column_parts = (threads, 1) if matmul.i.total > matmul.j.total else (1, threads)
    rows = even_part(matmul.i.extent, most_rows * _uses_of_each(matmul), height, row_parts)
    blocks, io, ii = sch.split(matmul.i.loop, [None, rows // height, height])
    panel_count = tile_count(tile_count(matmul.j.extent, width), column_parts)
    parts, jo, ji = sch.split(matmul.j.loop, [None, panel_count, width])
    return _Loops([parts, *matmul.i.others, blocks, jo], io, ii, ji)
