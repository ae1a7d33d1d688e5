"""Vectors for one block on a CPU: along its result, or along the terms of its reduction."""

from tir.analysis.statements import as_sum
from tir.errors import ScheduleError
from tir.ir.expr import Load
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import touched
from tir.schedule.estimates import (
    WORK_FOR_THREADS,
    lane_by_lane,
    likely,
    likely_work,
    scalar_cycles,
    vector_cycles,
    vector_lanes,
)
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.nests import handle, is_fixed, is_innermost, likely_extent, loops_outside
from tir.schedule.rules.tile_sizes import even_part, tile_count
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses, all_run_along, is_transposed, runs_along
from tir.targets.target import Target

FEW_TERMS = 32  # up to here, a reduction is unrolled
SHORT_ROW = 16  # terms along memory; fewer do not repay a reduction across lanes
ACCUMULATORS = 4  # vectors, so that each addition need not wait for the one before
STRIP = 1024  # columns at most; a shorter run of memory would not be prefetched well
LINE = 64  # bytes; a transpose's tile takes one line from each row that it reads
TILE = 256  # and writes runs this long
JAMMED = 6  # rows of a stencil that share their loads
PREFETCH_EVERY = 32  # elements
FARTHEST_PREFETCH = 256  # in such intervals


def vectorize_block(sch: Schedule, cpu: Target, name: str) -> None:
    block, loops = sch.get(name), sch.get_loops(name)
    if not loops or any(sch.get(loop).kind == "vectorized" for loop in loops):
        return
    lanes = vector_lanes(cpu, block.target.dtype)
    if as_sum(block) and loops[-1].name not in variables(accesses(block)[0]):
        sch.as_reduction(name)
        block = sch.get(name)
    result, *sources = accesses(block)
    band = perfectly_nested(sch, loops)
    reducing = [loop for loop in band if block.reducer and loop.name not in variables(result)]
    is_direct = not touched([load.indices for load in sources])
    is_short = is_fixed(sch, *reducing) and likely_extent(sch, *reducing) <= FEW_TERMS
    unrolled = reducing if is_short and is_direct else []

    # An unrolled reduction can stand beside other blocks in the vectorized loop.
    columns = last_along(loops if unrolled else band, [result])
    # The terms may come through scalars, from the loads of the blocks beside this one.
    beside = [one for one in sch.get(loops[-1]).body if isinstance(one, Block)]
    loads = list({load: None for one in beside for load in accesses(one)[1:]})
    terms = last_along(reducing, loads)
    if terms and not unrolled and (gathers := jumps(loads, terms, terms)):
        results = [loop for loop in band if loop not in reducing]
        counts = {loop: jumps(loads, loop, terms) for loop in reversed(results)}
        across = min(counts, key=counts.__getitem__, default=None)
        if across and likely_extent(sch, across) >= lanes and counts[across] < gathers:
            if across != columns:
                # Each lane takes all the terms of its own result.
                sch.vectorize(_inside_strips(sch, cpu, across, lanes))
                return
            terms = None
    if terms and not (is_short and columns and likely_extent(sch, terms) < SHORT_ROW):
        require_gain(cpu, sch.get(terms), lanes)
        _along_terms(sch, name, band, terms, lanes)
        return
    if columns is None or _holds_long_loops(sch, columns, loops):
        return

    if columns in band:
        others = [loop for loop in band if loop not in (columns, *reducing)]
        if rows := _last_transposed(others, columns, sources):
            with sch.attempt("transposed tiles") as tried:
                _transpose(sch, name, band, rows, columns, lanes)
            if tried.refusal is None:
                return
        if sch.get(columns).kind == "parallel" and band[band.index(columns) + 1 :] != unrolled:
            at = band.index(columns)
            columns = band[at] = _inside_strips(sch, cpu, columns, lanes)
            band = band[at:]
        if band[band.index(columns) + 1 :] != unrolled:
            outer = [loop for loop in band if loop not in (columns, *unrolled)]
            with sch.attempt("loop order"):
                sch.reorder(*outer, columns, *unrolled)
    require_gain(cpu, sch.get(columns), lanes)
    for inner in find(sch.get(columns).body, For):
        if handle(inner) in unrolled or _is_short(inner, sch.get(columns)):
            sch.unroll(handle(inner))
    sch.vectorize(columns)
    if reducing and not unrolled:
        _keep_row_in_registers(sch, cpu, columns, lanes)
    else:
        _refine(sch, block, columns, unrolled, lanes)


def _inside_strips(sch: Schedule, cpu: Target, loop: LoopHandle, lanes: int) -> LoopHandle:
    """A loop that threads share is cut, so that they share strips of it. Gives the inner part."""
    if sch.get(loop).kind != "parallel":
        return loop
    size = even_part(likely_extent(sch, loop), STRIP, lanes, cpu.threads)
    inner: LoopHandle = sch.split(loop, [None, size])[1]
    return inner


def require_gain(cpu: Target, loop: For, lanes: int) -> None:
    """Gathers can make vectors slower than no schedule, and so can lanes that go separate ways."""
    for inner in find(loop.body, For):
        if loop.var in variables((inner.start, inner.stop)):
            raise ScheduleError(f"each lane would run loop {inner.var} by itself")
    if lane_by_lane(cpu, loop, lanes):
        in_vectors, plain = vector_cycles(cpu, loop, lanes), scalar_cycles(loop)
        if in_vectors > plain:
            raise ScheduleError(
                f"with its gathers and masks, an iteration of loop {loop.var} would take about"
                f" {in_vectors:.1f} cycles in vectors, and {plain:.1f} without"
            )


def _is_short(inner: For, columns: For) -> bool:
    """Whether a loop is part of a small window, whichever block it belongs to."""
    is_small = isinstance(inner.extent, int) and likely_work(columns) <= 2 * FEW_TERMS * likely(
        columns.extent
    )
    return is_small and inner.kind == "serial"


def jumps(loads: list[Load], lanes: LoopHandle, terms: LoopHandle) -> int:
    """How many of a reduction's loads would gather for each term, with vectors along a loop."""
    varying = [load for load in loads if {lanes.name, terms.name} <= variables(load)]
    return sum(not runs_along(load, lanes.name) for load in varying)


def vectorize_innermost(sch: Schedule, name: str) -> None:
    """Without changing the order of the loops, and only if all that moves lies along memory."""
    block, loops = sch.get(name), sch.get_loops(name)
    if loops and all(sch.get(loop).kind != "vectorized" for loop in loops):
        if is_innermost(sch.get(loops[-1])) and all_run_along(accesses(block), loops[-1].name):
            sch.vectorize(loops[-1])


def _holds_long_loops(sch: Schedule, columns: LoopHandle, own: list[LoopHandle]) -> bool:
    """Whether other blocks' loops would be caught in the lanes, where they might jump about."""
    own_ids = {sch.get(loop).id for loop in own}
    others = [loop for loop in find(sch.get(columns).body, For) if loop.id not in own_ids]
    return any(likely(loop.extent) > FEW_TERMS for loop in others)


def _keep_row_in_registers(sch: Schedule, cpu: Target, columns: LoopHandle, lanes: int) -> None:
    """Once a short row of results is unrolled, lowering sums it in registers."""
    vectors = tile_count(likely_extent(sch, columns), lanes)
    if is_fixed(sch, columns) and 1 < vectors <= cpu.vector_registers - 2:
        sch.unroll(sch.split(columns, [None, lanes])[0])


def perfectly_nested(sch: Schedule, loops: list[LoopHandle]) -> list[LoopHandle]:
    """The last of a block's loops, of which each is alone in the one before."""
    first = len(loops) - 1
    while first > 0 and len(sch.get(loops[first - 1]).body) == 1:
        first -= 1
    return loops[first:]


def last_along(loops: list[LoopHandle], loads: list[Load]) -> LoopHandle | None:
    """The innermost of some loops that one of the loads runs along."""
    along = [loop for loop in loops if any(runs_along(load, loop.name) for load in loads)]
    return along[-1] if along else None


def _last_transposed(
    loops: list[LoopHandle], columns: LoopHandle, loads: list[Load]
) -> LoopHandle | None:
    """The innermost of some loops that a load has in the place of the result's columns."""
    for rows in reversed(loops):
        if any(is_transposed(load, rows.name, columns.name) for load in loads):
            return rows
    return None


def _along_terms(
    sch: Schedule, name: str, band: list[LoopHandle], terms: LoopHandle, lanes: int
) -> None:
    if terms != band[-1]:
        with sch.attempt("loop order"):
            sch.reorder(*(loop for loop in band if loop != terms), terms)
    vectors = likely_extent(sch, terms) // lanes
    counts = [1, *(count for count in (2, ACCUMULATORS, 8) if 2 * count <= vectors)]
    default = ACCUMULATORS if vectors >= 4 * ACCUMULATORS else 1
    count = sch.sample_categorical(counts, default=default, name=f"{name}.accumulators")
    if count > 1:
        with sch.attempt("accumulators") as tried:
            _with_partial_results(sch, name, terms, count * lanes)
        if tried.refusal is None:
            return
    sch.vectorize(terms)


def _with_partial_results(sch: Schedule, name: str, terms: LoopHandle, count: int) -> None:
    kept = variables(accesses(sch.get(name))[0])
    spatial = [loop for loop in sch.get_loops(name) if loop.name in kept]
    steps, partials = sch.split(terms, [None, count])
    if not sch.get(name).over and (outer := loops_outside(sch, name, steps)):
        sch.vectorize(partials)
        sch.accumulate_at(name, outer[-1], partials)
        return
    sch.rfactor(partials, -1)
    if spatial:
        sch.reverse_compute_at(name, spatial[-1])
    sch.vectorize(partials)
    sch.vectorize(sch.get_loops(name)[-1])


def _transpose(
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

    def tiled(loop: LoopHandle, what: str, default: int) -> list[LoopHandle]:
        size = sch.sample_tile(loop, most=256, multiple=8, default=default, name=f"{name}.{what}")
        parts: list[LoopHandle] = sch.split(loop, [None, size // side, side])
        return parts

    io, im, ii = tiled(rows, "rows", LINE // sch.get(name).target.dtype.bytes)
    jo, jm, ji = tiled(columns, "columns", TILE)
    outer = [{rows: io, columns: jo}.get(loop, loop) for loop in band]
    sch.reorder(*outer, im, jm, ii, ji)
    sch.unroll(ii)
    sch.vectorize(ji)


def _refine(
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
