"""Moves the loop along a result's rows inside other loops that it holds, for vectors."""

from tir.analysis.statements import as_sum
from tir.ir.traversal import variables
from tir.schedule.estimates import likely_work, vector_lanes
from tir.schedule.rules.cpu.vectors import FEW_TERMS, STRIP, jumps, last_along, perfectly_nested
from tir.schedule.rules.nests import crossing_buffers, is_fixed, likely_extent, privatize_in
from tir.schedule.rules.tile_sizes import even_part
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses
from tir.targets.target import Target


def move_columns_inwards(sch: Schedule, cpu: Target, name: str) -> None:
    """As for a solve down each column. The columns go in strips, which threads can share."""
    block, loops = sch.get(name), sch.get_loops(name)
    result, *sources = accesses(block)
    # A scalar that gathers a sum stands for the columns of the matrix that its terms come from.
    is_sum = bool(block.reducer or as_sum(block))
    is_scalar_sum = is_sum and not result.indices
    matrices = [load for load in sources if len(variables(load)) > 1]
    columns = last_along(loops[:-1], matrices) if is_scalar_sum else last_along(loops, [result])
    if columns is None or columns in perfectly_nested(sch, loops):
        return
    inner = loops[loops.index(columns) + 1 :]
    is_short = is_fixed(sch, *inner) and likely_extent(sch, *inner) <= FEW_TERMS
    lanes = vector_lanes(cpu, block.target.dtype)
    if is_short or likely_extent(sch, columns) < lanes:
        return
    terms = last_along(inner, sources) if is_sum else None
    if terms and jumps(sources, terms, terms) <= jumps(sources, columns, terms):
        return

    loop = sch.get(columns)
    repays_threads = likely_work(loop) >= 2**18 and not variables((loop.start, loop.stop))
    if repays_threads:
        size = even_part(likely_extent(sch, columns), STRIP, lanes, cpu.threads)
        _, columns = sch.split(columns, [None, size])
    privatize_in(sch, columns, crossing_buffers(sch.get(columns)))
    sch.reorder(*inner, columns)
