"""Blocks and threads for the nests on a GPU that no other rule has taken."""

import itertools
import math

from tir.analysis.facts import Facts
from tir.errors import ScheduleError
from tir.ir.expr import Load, op
from tir.ir.stmt import Block, Body, For
from tir.ir.traversal import find, variables
from tir.ir.tree import reads, touched
from tir.schedule.estimates import likely
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.gpu.hardware import WARP, bind_grid
from tir.schedule.rules.nests import (
    blocks_in,
    handle,
    inner_loops,
    is_fixed,
    is_innermost,
    is_parallel,
    likely_extent,
    one_proof_budget,
)
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses, is_transposed, runs_along
from tir.targets.target import Target

THREADS = 256  # in a block, unless there is too little work for so many
PER_THREAD = 4  # elements that a thread takes at once, if they cannot be a vector
LONG_REDUCTION = 2**14  # terms for one block, when there are too few results to fill the card
BANK_BYTES = 4  # of shared memory


def schedule(sch: Schedule, gpu: Target, nest: For) -> None:
    with one_proof_budget(nest):
        _schedule_loop(sch, gpu, nest, frozenset())


def _schedule_loop(sch: Schedule, gpu: Target, loop: For, host: frozenset[str]) -> None:
    """Takes the first way that is not refused. `host` has the variables of the loops around it."""
    band, inside = _parallel_band(sch, loop, host)
    if not band:
        _without_parallel_loops(sch, gpu, loop, host)
        return
    if rows := [inner for inner in find(inside, For) if _is_row(sch, inner)]:
        with sch.attempt("a block for each row") as tried:
            _by_rows(sch, gpu, band, rows)
        if tried.refusal is None:
            return
    if transposition := _transposition(sch, band):
        with sch.attempt("transposed tiles") as tried:
            _through_shared_tiles(sch, band, *transposition)
        if tried.refusal is None:
            return
    with sch.attempt("elementwise"):
        _elementwise(sch, gpu, band)


def _parallel_band(
    sch: Schedule, outermost: For, host: frozenset[str]
) -> tuple[list[LoopHandle], Body]:
    """The perfectly nested loops from one on that can be bound, and the body inside them."""
    band: list[LoopHandle] = []
    inside: Body = (outermost,)
    while len(inside) == 1:
        (loop,) = inside
        if not isinstance(loop, For) or not is_invariant(loop, host):
            break
        if not is_parallel(sch, handle(loop)):
            break
        band.append(handle(loop))
        inside = loop.body
    # A loop with one iteration or none may be a reduction's.
    while len(band) > 1 and likely_extent(sch, band[-1]) == 1:
        band.pop()
    return band, inside


def is_invariant(loop: For, host: frozenset[str] = frozenset()) -> bool:
    """Whether the sizes and the host's loops decide a range, so that it is known at the launch."""
    bounds = (loop.start, loop.stop)
    return variables(bounds) <= host and not touched(bounds)


def _without_parallel_loops(sch: Schedule, gpu: Target, loop: For, host: frozenset[str]) -> None:
    if _is_whole_reduction(sch, loop):
        with sch.attempt("whole reduction") as tried:
            _whole_reduction(sch, gpu, blocks_in(loop)[0])
        if tried.refusal is None:
            return
    names = blocks_in(loop)
    if len(names) > 1:
        with sch.attempt("fission") as tried:
            sch.fission(handle(loop), after=names[0])
        if tried.refusal is None:
            for name in names[:2]:
                part = next(outer for outer in sch.get_loops(name) if outer.name == loop.var)
                _schedule_loop(sch, gpu, sch.get(part), host)
            return
    if not is_invariant(loop, host):
        return
    inner_nests = [inner for inner in loop.body if isinstance(inner, For)]
    if len(loop.body) == 1 and inner_nests:
        band, _ = _parallel_band(sch, inner_nests[0], host)
        if band and _can_stand_outside(sch, band, handle(loop)):
            sch.reorder(*band, handle(loop))
            _schedule_loop(sch, gpu, sch.get(band[0]), host)
            return
    for inner in inner_nests:  # the loop runs on the host, with a launch for each iteration
        _schedule_loop(sch, gpu, inner, host | {loop.var})


def _can_stand_outside(sch: Schedule, band: list[LoopHandle], serial: LoopHandle) -> bool:
    """Whether some loops would still be parallel around the one that holds them."""
    trial = sch.copy()
    with trial.attempt() as tried:
        trial.reorder(*band, serial)
    return tried.refusal is None and all(is_parallel(trial, loop) for loop in band)


def _is_row(sch: Schedule, loop: For) -> bool:
    """Whether a loop is innermost, is worth a warp, and runs along the largest of its buffers."""
    if not is_innermost(loop) or likely(loop.extent) < WARP:
        return False
    return any(runs_along(load, loop.var) for load in _largest_accesses(sch, loop))


def _largest_accesses(sch: Schedule, loop: For) -> list[Load]:
    """Of those that move with a loop, gathers aside."""
    loads = [load for block in find(loop, Block) for load in accesses(block)]
    moving = [load for load in loads if loop.var in variables(load) and not touched(load.indices)]
    sizes = [math.prod(map(likely, sch.program.buffers[load.buffer].shape)) for load in moving]
    return [load for load, size in zip(moving, sizes, strict=True) if size == max(sizes)]


def _lanes(gpu: Target, loop: For) -> int:
    return gpu.vector_bytes // max(load.dtype.bytes for load in find(loop, Load))


def _thread_count(sch: Schedule, gpu: Target, block: str, useful: int) -> int:
    """By default, the whole warps among the `useful` threads, from one up to THREADS."""
    counts = [WARP << power for power in range(6) if WARP << power <= gpu.threads]
    default = min(max(useful // WARP, 1) * WARP, THREADS, gpu.threads)
    return int(sch.sample_categorical(counts, default=default, name=f"{block}.threads"))


def _spread(sch: Schedule, gpu: Target, loop: LoopHandle, count: int) -> LoopHandle:
    """Gives a loop to `count` threads, and returns the loop that is left around them.

    Each thread takes a vector if the rows may be aligned.
    """
    found = sch.get(loop)
    lanes = _lanes(gpu, found)
    shapes = [sch.program.buffers[load.buffer].shape for load in _largest_accesses(sch, found)]
    lengths = [found.extent, *(shape[-1] for shape in shapes if len(shape) > 1)]
    are_whole_vectors = [op("==", length % lanes, 0) for length in lengths]
    takes_vectors = is_innermost(found) and Facts.of(sch.program).allow(are_whole_vectors)
    factors = [None, count, lanes] if takes_vectors else [None, PER_THREAD, count]
    parts: list[LoopHandle] = sch.split(loop, factors)
    outer, middle, inner = parts
    if takes_vectors:
        sch.bind(middle, "threadIdx.x")
        sch.vectorize(inner)
    else:
        sch.bind(inner, "threadIdx.x")
        sch.unroll(middle)
    return outer


def by_threads(sch: Schedule, loops: list[LoopHandle], down: int, across: int) -> LoopHandle:
    """A block of `down` by `across` threads takes turns at some loops. Returns the innermost."""
    parts: list[LoopHandle] = sch.split(sch.fuse(*loops), [None, down, across])
    sch.bind(parts[1], "threadIdx.y")
    sch.bind(parts[2], "threadIdx.x")
    return parts[2]


def _by_rows(sch: Schedule, gpu: Target, band: list[LoopHandle], rows: list[For]) -> None:
    """A block for each row, whose threads share the loops along it."""
    lanes = min(_lanes(gpu, row) for row in rows)
    longest = max(likely(row.extent) for row in rows)
    threads = _thread_count(sch, gpu, blocks_in(rows)[0], longest // (2 * lanes))
    rows_of_largest = variables([_largest_accesses(sch, row) for row in rows])
    before = sch.program
    for row in rows:
        with sch.attempt("threads"):
            _spread(sch, gpu, handle(row), threads)
    if sch.program is before:
        raise ScheduleError("each row is serial")
    # Blocks that read the same row are neighbours, so that it is still in the cache.
    if sharing := [loop for loop in band if loop.name not in rows_of_largest]:
        band = [*(loop for loop in band if loop not in sharing), *sharing]
        sch.reorder(*band)
    bind_grid(sch, band)


def _elementwise(sch: Schedule, gpu: Target, band: list[LoopHandle]) -> None:
    """Threads run along the first block's result. Short rows are joined, to fill a block."""
    block = next(find(sch.get(band[-1]), Block))
    result = accesses(block)[0]
    last = next((loop for loop in band if runs_along(result, loop.name)), band[-1])
    others = [loop for loop in band if loop != last]
    sch.reorder(*others, last)
    while others and is_fixed(sch, last) and likely_extent(sch, last) < THREADS:
        last = sch.fuse(others.pop(), last)
    threads = _thread_count(sch, gpu, block.name, likely_extent(sch, last) // PER_THREAD)
    bind_grid(sch, [_spread(sch, gpu, last, threads)], others)


def _transposition(
    sch: Schedule, band: list[LoopHandle]
) -> tuple[Load, LoopHandle, LoopHandle] | None:
    """If a band holds just a transpose: what it reads, and the result's rows and columns."""
    block, *others = find(sch.get(band[-1]), Block)
    if others or len(band) < len(sch.get_loops(block.name)):
        return None
    result, *sources = accesses(block)
    for load in sources:
        for rows, columns in itertools.permutations(band, 2):
            if runs_along(result, columns.name) and is_transposed(load, rows.name, columns.name):
                shorter = min(likely_extent(sch, rows), likely_extent(sch, columns))
                return (load, rows, columns) if shorter >= WARP // 2 else None
    return None


def _through_shared_tiles(
    sch: Schedule, band: list[LoopHandle], load: Load, rows: LoopHandle, columns: LoopHandle
) -> None:
    """A tile goes through shared memory, so that it is both read and written along rows."""
    (block,) = find(sch.get(band[-1]), Block)
    if len({read for read in reads(block) if read.buffer == load.buffer}) > 1:
        raise ScheduleError(f"one tile would not hold what it reads of {load.buffer}")
    side = sch.sample_categorical([2 * WARP, WARP], name=f"{block.name}.tile")
    counts = [THREADS // 2, THREADS, 2 * THREADS]
    count = sch.sample_categorical(counts, default=THREADS, name=f"{block.name}.threads")

    others = [loop for loop in band if loop not in (rows, columns)]
    io, ii = sch.split(rows, [None, side])
    jo, ji = sch.split(columns, [None, side])
    sch.reorder(*others, io, jo, ii, ji)
    copy = sch.cache_read(block.name, load.buffer, "shared").name
    sch.compute_at(copy, jo)
    for name in (copy, block.name):
        down, across = inner_loops(sch, name, 2)
        turns, threads = sch.split(down, [None, count // side])
        sch.unroll(turns)
        sch.bind(threads, "threadIdx.y")
        sch.bind(across, "threadIdx.x")
    # One more bank in each row puts a column into all the banks.
    sch.storage_align(copy, 0, -2, WARP, max(BANK_BYTES // load.dtype.bytes, 1))
    bind_grid(sch, [jo], [io], others)


def _is_whole_reduction(sch: Schedule, nest: For) -> bool:
    """Whether an outermost loop reduces to one result, and does nothing else."""
    block, *others = find(nest, Block)
    if others or not block.reducer or variables(block.target):
        return False
    is_outermost = sch.get_loops(block.name)[0] == handle(nest)
    return is_outermost and all(map(is_invariant, find(nest, For)))


def _whole_reduction(sch: Schedule, gpu: Target, name: str) -> None:
    """Blocks reduce parts of the terms, and then one block reduces their results."""
    loops = sch.get_loops(name)
    if len(loops) == 1:
        sizes = [2**12, LONG_REDUCTION, 2**16]
        size = sch.sample_categorical(sizes, default=LONG_REDUCTION, name=f"{name}.terms")
        loops = sch.split(loops[0], [None, size])
    sch.rfactor(loops[0])
    _spread(sch, gpu, loops[-1], _thread_count(sch, gpu, name, THREADS))
    sch.bind(loops[0], "blockIdx.x")
    (parts,) = sch.get_loops(name)
    sch.bind(sch.add_unit_loop(parts), "blockIdx.x")
    _spread(sch, gpu, parts, THREADS)
