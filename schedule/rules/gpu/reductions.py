"""Reductions that a thread for each result, or a block for each row, would not do well.

Those run down the columns of a matrix, as `x @ W` does, or have a few very long rows.
"""

import math
from dataclasses import dataclass, replace

from tir.analysis.dataflow import is_private
from tir.analysis.facts import Facts
from tir.errors import ScheduleError
from tir.ir.expr import Load, op
from tir.ir.stmt import For
from tir.ir.traversal import find, variables
from tir.ir.tree import touched
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.gpu import loops as plain
from tir.schedule.rules.gpu.hardware import WARP, bind_grid
from tir.schedule.rules.gpu.loops import by_threads
from tir.schedule.rules.gpu.matmul import FEW_ROWS
from tir.schedule.rules.matmul import elementwise_consumer
from tir.schedule.rules.nests import (
    blocks_in,
    crossing_buffers,
    handle,
    is_fixed,
    is_unscheduled,
    isolate,
    likely_extent,
    loops_inside,
    one_proof_budget,
    privatize_in,
)
from tir.schedule.rules.sums import CHAIN, LONG_CHAIN
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses, runs_along
from tir.targets.target import Target

LINE_BYTES = 128  # of a row, that a block reads at once
LEAST_THREADS = 64  # in a block, where there are few terms
LEAST_TERMS = 16  # fewer are not worth sharing among threads
TERMS_PER_THREAD = 4  # the fewest
TERMS_PER_PART = 8  # the fewest for each thread, if blocks share the terms
MOST_LANES = 8  # columns of a thread
BLOCKS_PER_MULTIPROCESSOR = 2  # that are enough to keep the memory busy
STEPS = 8  # that a thread takes in one unrolled run, so that as many loads are in flight


@dataclass(frozen=True)
class _Reduction:
    """A block's loops by their roles, and its read of the most elements."""

    name: str
    kept: list[LoopHandle]
    summed: list[LoopHandle]
    largest: Load

    @property
    def columns(self) -> LoopHandle | None:
        """The loop of the result that runs along memory."""
        return next((loop for loop in self.kept if runs_along(self.largest, loop.name)), None)

    @property
    def rows(self) -> list[LoopHandle]:
        """The loops of the result whose iterations all need the same of the largest read."""
        return [loop for loop in self.kept if loop.name not in variables(self.largest)]

    @property
    def batch(self) -> list[LoopHandle]:
        return [loop for loop in self.kept if loop not in (self.columns, *self.rows)]


@dataclass(frozen=True)
class _Shape:
    """Of a block of threads: `across` of them take `lanes` columns each, and `down` the terms."""

    lanes: int
    across: int
    down: int


def schedule(sch: Schedule, gpu: Target, nest: For) -> None:
    names = blocks_in(sch.get(handle(nest)))  # an earlier nest may have taken its epilogue
    chosen = [name for name in names if _concerns(sch, gpu, name)]
    if not chosen:
        return
    with one_proof_budget(nest):
        _distribute(sch, names)
    for name in chosen:
        with one_proof_budget(nest):
            _schedule_block(sch, gpu, name)
    # The rule for fusion would join what is left again, under the loop with few iterations.
    for name in names:
        if is_unscheduled(sch, name) and not sch.get(name).reducer:
            plain.schedule(sch, gpu, sch.get(sch.get_loops(name)[0]))


def _reduction(sch: Schedule, name: str, columns: LoopHandle | None = None) -> _Reduction | None:
    """It is None unless the block is a reduction over a box. Reads along `columns` come first."""
    block, loops = sch.get(name), sch.get_loops(name)
    result, *sources = accesses(block)
    if not block.reducer or not sources or touched(result.indices):
        return None

    def is_kept(loop: LoopHandle) -> bool:
        """A scalar that each iteration starts afresh stands for one result each."""
        return loop.name in variables(result) or is_private(sch.program, result.buffer, loop.id)

    kept = list(filter(is_kept, loops))
    summed = [loop for loop in loops if loop not in kept]
    if not summed or not all(plain.is_invariant(sch.get(loop)) for loop in loops):
        return None
    reducing = variables([block.bindings[axis] for axis in block.over])
    if block.over and not all(loop.name in reducing for loop in summed):
        return None  # an outer loop repeats the whole reduction

    def weight(load: Load) -> tuple[bool, int]:
        size = likely_extent(sch, *(loop for loop in loops if loop.name in variables(load)))
        return columns is not None and runs_along(load, columns.name), size

    return _Reduction(name, kept, summed, max(sources, key=weight))


def _concerns(sch: Schedule, gpu: Target, name: str) -> bool:
    reduction = _reduction(sch, name)
    if reduction is None or likely_extent(sch, *reduction.rows) > FEW_ROWS:
        return False  # a matmul, or the like
    summed = reduction.summed
    if len(summed) > 1 and not is_fixed(sch, *summed):
        return False  # its loops cannot be fused, and the rule for long sums knows how to cut them
    terms = likely_extent(sch, *summed)
    if not reduction.kept:
        rows_suit_blocks = plain.THREADS <= likely_extent(sch, *summed[1:]) <= plain.LONG_REDUCTION
        return len(summed) > 1 and not rows_suit_blocks
    if not reduction.columns:
        are_few = likely_extent(sch, *reduction.kept) <= gpu.multiprocessors // 2
        return are_few and terms >= 2 * plain.LONG_REDUCTION
    results = likely_extent(sch, *(loop for loop in reduction.kept if is_fixed(sch, loop)))
    fills_the_card = results >= gpu.multiprocessors * gpu.resident_threads
    is_shared = likely_extent(sch, *reduction.rows) > 1
    return terms >= LEAST_TERMS and (is_shared or not fills_the_card)


def _distribute(sch: Schedule, names: list[str]) -> None:
    """Gives each block of a nest a nest of its own."""
    for name in names[:-1]:
        for loop in reversed(sch.get_loops(name)):
            crossing = set().union(*map(crossing_buffers, find(sch.get(loop), For)))
            privatize_in(sch, loop, crossing)
        isolate(sch, name)


def _schedule_block(sch: Schedule, gpu: Target, name: str) -> None:
    if (reduction := _reduction(sch, name)) is None:
        return
    sch.reorder(*reduction.kept, *reduction.summed)
    if reduction.columns:
        _down_columns(sch, gpu, reduction, may_cut=True)
    elif reduction.kept:
        _along_rows(sch, gpu, reduction)
    else:
        sch.fuse(*reduction.summed)  # the rule for loops cuts one loop into even parts


def _in_parts(sch: Schedule, reduction: _Reduction, terms: LoopHandle, size: int) -> _Reduction:
    """The reduction of each run of `size` iterations. The old name goes to that of the runs."""
    parts, _ = sch.split(terms, [None, size])
    others = [loop for loop in sch.get_loops(reduction.name) if loop != parts]
    sch.reorder(parts, *others)
    # With its terms cut, another read could seem the largest.
    partial = _reduction(sch, sch.rfactor(parts).name, reduction.columns)
    assert partial is not None
    return partial


def combine_parts(sch: Schedule, gpu: Target, name: str) -> None:
    """Schedules a block that `rfactor` has left, with its parts as the first dimension."""
    reduction = _reduction(sch, name)
    if reduction and reduction.columns:
        sch.reorder(*reduction.kept, *reduction.summed)
        _down_columns(sch, gpu, reduction, may_cut=False)


def _along_rows(sch: Schedule, gpu: Target, reduction: _Reduction) -> None:
    """Cuts the rows, and leaves the parts to the rule for loops."""
    terms = max(reduction.summed, key=lambda loop: likely_extent(sch, loop))
    others = likely_extent(sch, *reduction.summed) // likely_extent(sch, terms)
    sizes = [plain.LONG_REDUCTION // 4, plain.LONG_REDUCTION, 4 * plain.LONG_REDUCTION]
    size = sch.sample_categorical(sizes, name=f"{reduction.name}.terms")
    _in_parts(sch, reduction, terms, max(size // others, 2))
    combine_parts(sch, gpu, reduction.name)


def _down_columns(sch: Schedule, gpu: Target, reduction: _Reduction, may_cut: bool) -> None:
    terms = sch.fuse(*reduction.summed)
    reduction = replace(reduction, summed=[terms])
    shape = _shape(sch, gpu, reduction)
    if may_cut and (size := _part_size(sch, gpu, reduction, shape)):
        _in_strips(sch, _in_parts(sch, reduction, terms, size), shape)
        combine_parts(sch, gpu, reduction.name)
    else:
        _in_strips(sch, reduction, shape)


def _shape(sch: Schedule, gpu: Target, reduction: _Reduction) -> _Shape:
    """Threads take vectors only if the rows are surely aligned for them."""
    columns, largest = reduction.columns, reduction.largest
    assert columns is not None
    lengths = sch.program.buffers[largest.buffer].shape[-1], sch.get(columns).extent
    lanes = min(gpu.vector_bytes // largest.dtype.bytes, MOST_LANES)
    facts = Facts.of(sch.program)
    while lanes > 1 and not all(facts.proves(op("==", one % lanes, 0)) for one in lengths):
        lanes //= 2
    vectors = max(likely_extent(sch, columns) // lanes, 1)
    across = min(LINE_BYTES // (lanes * largest.dtype.bytes), WARP, vectors)

    counts = [plain.THREADS, plain.THREADS // 2, 2 * plain.THREADS]
    threads = min(sch.sample_categorical(counts, name=f"{reduction.name}.threads"), gpu.threads)
    useful = max(likely_extent(sch, *reduction.summed) // TERMS_PER_THREAD, 2)
    down = power_of_two_within(min(threads // across, useful))
    return _Shape(lanes, max(across, min(LEAST_THREADS // down, vectors)), down)


def _part_size(sch: Schedule, gpu: Target, reduction: _Reduction, shape: _Shape) -> int | None:
    """The terms for each block, or None if one should take them all.

    Terms are cut to get enough blocks, and so that no thread adds enough of them to drift.
    """
    assert reduction.columns is not None
    width, terms = shape.across * shape.lanes, likely_extent(sch, *reduction.summed)
    strips = math.ceil(likely_extent(sch, reduction.columns) / width)
    blocks = likely_extent(sch, *reduction.batch) * strips
    wanted = BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors
    least, most = shape.down * TERMS_PER_PART, shape.down * CHAIN
    if not is_fixed(sch, *reduction.summed):
        return 4 * least if 2 * blocks <= wanted else most
    if 2 * blocks > wanted:
        return most if terms > shape.down * LONG_CHAIN else None
    size = min(max(power_of_two_within(terms * blocks // wanted), least), most)
    return size if terms >= 2 * size else None


def _in_strips(sch: Schedule, reduction: _Reduction, shape: _Shape) -> None:
    """A block takes a strip of columns, and its threads take turns at the terms.

    They reduce in registers, and then combine their results in shared memory.
    """
    name, rows, batch, (terms,) = reduction.name, reduction.rows, reduction.batch, reduction.summed
    assert reduction.columns is not None
    steps = min(STEPS, math.ceil(likely_extent(sch, terms) / shape.down))
    jo, jx, lane = sch.split(reduction.columns, [None, shape.across, shape.lanes])
    ko, step, ky = sch.split(terms, [None, steps, shape.down])
    sch.reorder(*batch, jo, ky, jx, ko, step, *rows, lane)

    own = sch.rfactor(ky).name
    sch.set_scope(own, "shared")
    to_shared = sch.cache_write(own, own, "local").name
    sch.reverse_compute_at(to_shared, jx, preserve_unit_loops=True)
    result = sch.cache_write(name, sch.get(name).target.buffer, "local").name
    sch.reverse_compute_at(name, jo, preserve_unit_loops=True)
    sch.bind(ky, "threadIdx.y")
    sch.bind(jx, "threadIdx.x")

    # One thread combines each result.
    kept = variables(accesses(sch.get(name))[0])
    inside = loops_inside(sch, name, jo)
    results = [loop for loop in inside if loop.name in kept or likely_extent(sch, loop) == 1]
    sch.reorder(*results, *(loop for loop in inside if loop not in results))
    thread = by_threads(sch, results, shape.down, shape.across)
    sch.reverse_compute_at(result, thread)
    _take_epilogue(sch, result, thread)

    for load in dict.fromkeys(accesses(sch.get(own))[1:]):
        follows = {loop for loop in (step, lane, *rows) if loop.name in variables(load)}
        if step in follows and not variables(load) & {jo.name, jx.name, lane.name}:
            with sch.attempt("shared operand"):
                most = likely_extent(sch, step, ky, *rows)
                copying = _cached(sch, own, load, "shared", ko, most)
                by_threads(sch, copying, shape.down, shape.across)
        elif step not in follows:
            with sch.attempt("invariant in registers"):
                most = likely_extent(sch, *follows)
                _in_registers(sch, _cached(sch, own, load, "local", jx, most))
        elif rows and follows == {step, lane}:
            with sch.attempt("operand in registers"):
                _in_registers(sch, _cached(sch, own, load, "local", step, shape.lanes))
    _in_registers(sch, [step, *rows, lane])
    _in_registers(sch, loops_inside(sch, to_shared, jx))
    bind_grid(sch, [jo], batch)


def _cached(
    sch: Schedule, name: str, load: Load, scope: str, loop: LoopHandle, most: int
) -> list[LoopHandle]:
    """Copies what each iteration reads of an operand, and returns the copy's loops."""
    copy = sch.cache_read(name, load.buffer, scope).name
    sch.compute_at(copy, loop, preserve_unit_loops=True)
    loops = loops_inside(sch, copy, loop)
    if not is_fixed(sch, *loops) or likely_extent(sch, *loops) > most:
        raise ScheduleError(f"a copy of {load.buffer} would hold elements that are not read")
    return loops


def _take_epilogue(sch: Schedule, producer: str, loop: LoopHandle) -> None:
    """An elementwise use of the results then needs no launch of its own."""
    found = elementwise_consumer(sch, producer)
    if found and is_unscheduled(sch, found[0].name):
        with sch.attempt("epilogue"):
            sch.reverse_compute_at(found[0].name, loop)
            _take_epilogue(sch, found[0].name, loop)


def _in_registers(sch: Schedule, loops: list[LoopHandle]) -> None:
    for loop in loops[:-1]:
        sch.unroll(loop)
    if loops:
        sch.vectorize(loops[-1])


def power_of_two_within(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1
