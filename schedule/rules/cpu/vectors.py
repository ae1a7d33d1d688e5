"""Vectors for one block on a CPU: along its result, or along the terms of its reduction."""

from tir.analysis.statements import as_sum
from tir.errors import ScheduleError
from tir.ir.expr import Load
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import touched
from tir.schedule.estimates import (
    lane_by_lane,
    likely,
    likely_work,
    scalar_cycles,
    vector_cycles,
    vector_lanes,
)
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.cpu.rows import refine
from tir.schedule.rules.cpu.transposes import in_transposed_tiles, last_transposed
from tir.schedule.rules.cpu.windows import in_sliding_tiles, slides_across
from tir.schedule.rules.nests import handle, is_fixed, is_innermost, likely_extent, loops_outside
from tir.schedule.rules.tile_sizes import even_part
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses, all_run_along, runs_along
from tir.targets.target import Target

FEW_TERMS = 32  # up to here, a reduction is unrolled
SHORT_ROW = 16  # terms along memory; fewer do not repay a reduction across lanes
ACCUMULATORS = 4  # vectors, so that each addition need not wait for the one before
STRIP = 1024  # columns at most; a shorter run of memory would not be prefetched well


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
        if rows := last_transposed(others, columns, sources):
            with sch.attempt("transposed tiles") as tried:
                in_transposed_tiles(sch, name, band, rows, columns, lanes)
            if tried.refusal is None:
                return
        if others and is_direct and slides_across(sch, block, others[-1], columns, reducing):
            with sch.attempt("sliding window") as tried:
                in_sliding_tiles(sch, cpu, name, others, columns, reducing)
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
        refine(sch, block, columns, unrolled, lanes)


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
    """Once a short row of results is unrolled, lowering sums it in registers.

    It keeps no masked vector there, so the row ends in shorter ones.
    """
    whole, rest = divmod(likely_extent(sch, columns), lanes)
    ends = [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]
    if is_fixed(sch, columns) and whole and 1 < whole + len(ends) <= cpu.vector_registers - 2:
        with sch.attempt("a row in registers"):
            if ends:
                columns, *_ = sch.loop_partition(columns, [whole * lanes, *ends])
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
