"""What a block with vectors along its columns can still gain from the rows around it."""

from tir.ir.expr import Op
from tir.ir.stmt import Block
from tir.ir.traversal import find, variables
from tir.schedule.estimates import WORK_FOR_THREADS, likely_work
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.nests import likely_extent
from tir.schedule.rules.tile_sizes import tile_count
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses, runs_along

JAMMED = 6  # rows of a stencil that share their loads
MOST_OPERATORS = 500  # for one element; more rows of that would gain little, and be slow to build
PREFETCH_EVERY = 32  # elements
FARTHEST_PREFETCH = 256  # in such intervals


def refine(
    sch: Schedule, block: Block, columns: LoopHandle, unrolled: list[LoopHandle], lanes: int
) -> None:
    """The further steps that suit a block with vectors along its columns."""
    name, loops = block.name, sch.get_loops(block.name)
    at = loops.index(columns)
    rows = loops[at - 1] if at else None
    if rows and len(sch.get(rows).body) > 1:
        with sch.attempt("prefetch"):
            _prefetch_next_row(sch, name, columns)
    elif rows and _is_stencil(block, rows, unrolled):
        with sch.attempt("jammed rows"):
            _jam(sch, name, rows, columns, unrolled)
    elif likely_extent(sch, columns) >= 8 * lanes:
        vectors = sch.sample_categorical([1, 2, 4, 8], name=f"{name}.vectors")
        if vectors > 1:
            with sch.attempt("several vectors"):
                sch.split(columns, [None, vectors * lanes])


def _is_stencil(block: Block, rows: LoopHandle, unrolled: list[LoopHandle]) -> bool:
    """Whether neighbouring rows of the result read some of the same rows."""
    rows_read = {
        (load.buffer, index)
        for load in accesses(block)[1:]
        for index in load.indices[:-1]
        if rows.name in variables(index)
    }
    buffers = {buffer for buffer, _ in rows_read}
    moving = variables([index for _, index in rows_read])
    return len(rows_read) > len(buffers) or any(loop.name in moving for loop in unrolled)


def _jam(
    sch: Schedule, name: str, rows: LoopHandle, columns: LoopHandle, unrolled: list[LoopHandle]
) -> None:
    """Computes a few rows at once, so that the compiler finds the loads that they share.

    With a partial result for each row that is read, they share those too.
    """
    operators = len(list(find(sch.get(name).value, Op))) * likely_extent(sch, *unrolled)
    if operators > MOST_OPERATORS:
        return
    if len(unrolled) > 1 and sch.sample_categorical([True, False], name=f"{name}.partials"):
        with sch.attempt("partial rows"):
            sch.rfactor(unrolled[0])
            sch.reverse_compute_at(name, columns)
            sch.unroll(sch.get_loops(name)[-1])
    # In a skewed tile, more rows take long to lower, unless the loads are few.
    is_skewed = variables(sch.get(rows).extent)
    default = JAMMED // 2 if is_skewed and len(set(accesses(sch.get(name)))) > 6 else JAMMED
    if isinstance(extent := sch.get(rows).extent, int) and extent < 8 * JAMMED:
        # In so short a loop, a last group that is not full would be much of the work.
        default = max((n for n in range(2, JAMMED + 2) if extent % n == 0), default=default)
    count = sch.sample_categorical(
        [1, 2, 3, 4, JAMMED, 8, 12], default=default, name=f"{name}.rows"
    )
    _, few = sch.split(rows, [None, count])
    sch.reorder(columns, few)
    sch.unroll(few)


def _prefetch_next_row(sch: Schedule, name: str, columns: LoopHandle) -> None:
    """Of several passes over a row, all but one would leave the memory idle."""
    loads = [load for block in find(sch.get(columns), Block) for load in accesses(block)]
    by_rows = [load for load in loads if len(load.indices) > 1 and runs_along(load, columns.name)]
    arguments = {load.buffer for load in by_rows if not sch.program.is_temporary(load.buffer)}
    length = likely_extent(sch, columns)
    is_large = likely_work(sch.get(sch.get_loops(name)[0])) >= WORK_FOR_THREADS
    if not arguments or not is_large or length < 4 * PREFETCH_EVERY:
        return
    intervals = [None, 16, PREFETCH_EVERY, 64, 128]
    every = sch.sample_categorical(intervals, default=PREFETCH_EVERY, name=f"{name}.prefetch_every")
    if every:
        ahead = min(tile_count(length, every), FARTHEST_PREFETCH)
        lines, _ = sch.split(columns, [None, every])
        for buffer in sorted(arguments):
            sch.prefetch(lines, buffer, ahead)
