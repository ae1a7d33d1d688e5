"""Contractions on a CPU whose right operand is frozen, and so is packed before any call.

A call then copies nothing. It reads the left operand in place, and each panel of the right one from
memory just once, while it computes with the panel before.
"""

import functools
import math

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
    row_bytes = k_size * likely_extent(sch, *k_inner) * item_bytes
    most_rows = matmul.choose("row_eighths", [1, 2, 3, 4], 4) * level_2 // 8 // row_bytes
    most_rows *= _uses_of_each(matmul)
    if matmul.j.total * row_bytes < level_2 // 4:  # all panels stay, so the results can be fewer
        most_rows = min(most_rows, level_2 // 8 // (matmul.j.total * item_bytes))

    shares_rows = threads > 1 and matmul.i.total > matmul.j.total
    rows = even_part(matmul.i.extent, most_rows, height, threads if shares_rows else 1)
    blocks, io, ii = sch.split(matmul.i.loop, [None, rows // height, height])
    panel_count = tile_count(tile_count(matmul.j.extent, width), 1 if shares_rows else threads)
    parts, jo, ji = sch.split(matmul.j.loop, [None, panel_count, width])
    outer = [*matmul.batch, parts, *matmul.i.others, blocks]
    sch.reorder(*outer, *k_outer, ko, jo, io, *k_inner, ki, ii, ji)
    ko = functools.reduce(sch.fuse, [*k_outer, ko])
    product = accumulate_in_registers(matmul, ko, io, ii, ji, None)
    vectors = height * tile_count(width, lanes_of(matmul))
    if periods := [one for one in _periods(matmul) if one * vectors <= MOST_UNROLLED]:
        sch.unroll(sch.split(ki, [None, max(periods)])[1])
    elif k_inner and k_size <= max(SHORT_TERMS, MOST_UNROLLED // vectors) and is_fixed(sch, ki):
        sch.unroll(ki)

    for load in matmul.roles.right_operands:
        operand = Operand(matmul, product, load, load.buffer, is_padded=False)
        copy, loops = operand.whole_copy()
        as_panels(operand, copy, loops, matmul.j, width)
        if matmul.j.extent > width:
            sch.prefetch(jo, copy, 1)
    prefetch_results(matmul, io)
    return [blocks if shares_rows else parts]
