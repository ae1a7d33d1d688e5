"""Turns a triangular nest around, so that its matrix is read along the rows."""

from tir.analysis.statements import as_sum
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.schedule.estimates import WORK_FOR_THREADS, likely_work
from tir.schedule.rules.cpu.bands import Band
from tir.schedule.rules.nests import handle, is_innermost, one_proof_budget
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses, is_transposed
from tir.targets.target import Target


def schedule(sch: Schedule, cpu: Target, nest: For) -> None:
    """As for a substitution by columns, whose divisions keep `reorder` from moving the loops."""
    inner = [loop for loop in nest.body if isinstance(loop, For)]
    if len(inner) != 1 or len(nest.body) == 1 or likely_work(nest) < WORK_FOR_THREADS:
        return
    (loop,) = inner
    blocks = list(find(loop, Block))
    loads = [load for block in blocks for load in accesses(block)]
    matrices = [load for load in loads if {nest.var, loop.var} <= variables(load)]
    is_by_columns = all(is_transposed(load, nest.var, loop.var) for load in matrices)
    is_triangular = nest.var in variables((loop.start, loop.stop))
    if not (is_innermost(loop) and is_triangular and matrices and is_by_columns):
        return
    with one_proof_budget(nest):
        for block in filter(as_sum, blocks):
            sch.as_reduction(block.name)
        band = Band(sch, handle(nest))
        rows, terms = (band.row_along(blocks[0].name, one.var) for one in (loop, nest))
        band.reschedule([rows, band.statement_order([rows]), terms, band.places()])
