"""Updates at places that data picks: histograms, and sums by segment.

The threads of a block update a table atomically. Blocks cannot share one, so each has its own.
"""

import math
from dataclasses import dataclass

from tir.errors import ScheduleError
from tir.ir.arith import interval
from tir.ir.expr import Expr, Var
from tir.ir.stmt import Block
from tir.ir.tree import holding, touched
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.gpu.hardware import MMA_RESERVE, WARP, bind_grid
from tir.schedule.rules.gpu.loops import PER_THREAD, THREADS, by_threads, is_invariant
from tir.schedule.rules.gpu.reductions import (
    BLOCKS_PER_MULTIPROCESSOR,
    combine_parts,
    power_of_two_within,
)
from tir.schedule.rules.nests import (
    blocks_in,
    is_fixed,
    isolate,
    likely_extent,
    loops_by_name,
    loops_inside,
    one_proof_budget,
)
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses, runs_along
from tir.targets.target import Target

LEAST_UPDATES = 4096  # that are worth a table
ENTRIES_PER_UPDATE = 2  # of a table, at most; each is cleared, and added to the result
UNKNOWN_UPDATES = 16384  # for each table, if the sizes decide how many there are
SMALL_TABLE_BYTES = 16 << 10  # a block with more takes more threads, as fewer such blocks fit


@dataclass(frozen=True)
class _Scatter:
    """A block's loops by their roles, and the part of the target that a block of threads has."""

    name: str
    kept: dict[int, LoopHandle]  # those that are indices of the target, by dimension
    terms: list[LoopHandle]
    along: LoopHandle | None  # of the kept ones, the one that the reads run along
    width: int  # the iterations of that loop in a block
    entries: float  # that data picks from; infinite if the sizes decide


def schedule(sch: Schedule, gpu: Target, block: Block) -> None:
    name, loops = block.name, sch.get_loops(block.name)
    if not block.reducer or not touched(block.target.indices) or not loops:
        return
    if not all(is_invariant(sch.get(loop)) for loop in loops):
        raise ScheduleError("the bounds of its loops are not known at the launch")
    with one_proof_budget(sch.get(loops[0])):
        isolate(sch, name)
        scatter = _scatter(sch, name)
        if size := _part_size(sch, gpu, scatter):
            _with_tables(sch, gpu, scatter, size)
        else:
            grid, lanes = _strips(
                sch, name, list(scatter.kept.values()), scatter.along, scatter.width
            )
            _on_threads(sch, scatter.terms[-1], lanes, gpu.threads)
            bind_grid(sch, grid or [sch.add_unit_loop(sch.get_loops(name)[0])])


def _scatter(sch: Schedule, name: str) -> _Scatter:
    """Puts the kept loops outermost, and fuses the others if it can."""
    target, *sources = accesses(sch.get(name))
    loops = {Var(loop.name): loop for loop in sch.get_loops(name) if likely_extent(sch, loop) > 1}
    kept = {at: loops.pop(index) for at, index in enumerate(target.indices) if index in loops}
    terms = [loop for loop in sch.get_loops(name) if loop not in kept.values()]
    if not terms:
        raise ScheduleError("no two of its iterations update one element")
    sch.reorder(*kept.values(), *terms)
    if is_fixed(sch, *terms):
        terms = [sch.fuse(*terms)]

    rows = [loop for loop in kept.values() if any(runs_along(one, loop.name) for one in sources)]
    along = rows[-1] if rows else None
    width = min(likely_extent(sch, along), WARP) if along else 1
    shape = sch.program.buffers[target.buffer].shape
    entries = math.prod(interval(extent)[1] for at, extent in enumerate(shape) if at not in kept)
    return _Scatter(name, kept, terms, along, width, entries)


def _part_size(sch: Schedule, gpu: Target, scatter: _Scatter) -> int | None:
    """How many iterations of the first loop of terms share a table, or None if all should."""
    if math.isinf(scatter.entries):
        return None
    terms, width = scatter.terms, scatter.width
    least = max(int(scatter.entries) // ENTRIES_PER_UPDATE, LEAST_UPDATES // width)
    least *= sch.sample_categorical([1, 4, 16], name=f"{scatter.name}.updates")
    if not is_fixed(sch, *terms):
        return max(max(least, UNKNOWN_UPDATES // width) // likely_extent(sch, *terms[1:]), 2)
    count = likely_extent(sch, *terms)
    strips = likely_extent(sch, *scatter.kept.values()) // width
    size = max(least, count * strips // (BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors))
    size += -size % WARP  # so that a warp's loads start at a sector
    return size if count >= 2 * size else None


def _with_tables(sch: Schedule, gpu: Target, scatter: _Scatter, size: int) -> None:
    """A table is in shared memory if it fits. A later launch adds the tables up."""
    kept, width = list(scatter.kept.values()), scatter.width
    parts, run = sch.split(scatter.terms[0], [None, size])
    sch.reorder(parts, *kept)
    tables = sch.rfactor(parts).name
    clearing, *_ = blocks_in(holding(sch.program, tables))
    grid, lanes = _strips(sch, tables, [parts, *kept], scatter.along, width)

    table_bytes = scatter.entries * width * sch.get(tables).target.dtype.bytes
    threads = THREADS if table_bytes <= SMALL_TABLE_BYTES else gpu.threads
    copies = []
    if table_bytes <= gpu.shared_bytes - MMA_RESERVE:
        with sch.attempt("shared tables"):
            twins = _strips_of_clearing(sch, scatter, clearing)
            merged = [sch.merge(*pair) for pair in zip(twins, grid, strict=True)]
            writing = sch.cache_read(scatter.name, tables, "global").name
            sch.reverse_compute_at(writing, merged[-1], preserve_unit_loops=True)
            sch.set_scope(tables, "shared")
            grid, copies = merged, [clearing, writing]
    down = _on_threads(sch, [run, *scatter.terms[1:]][-1], lanes, threads)
    for copy in copies:
        by_threads(sch, loops_inside(sch, copy, grid[-1]), down, width)
    bind_grid(sch, grid[1:], grid[:1])
    combine_parts(sch, gpu, scatter.name)


def _strips(
    sch: Schedule, name: str, outer: list[LoopHandle], along: LoopHandle | None, width: int
) -> tuple[list[LoopHandle], LoopHandle | None]:
    """Makes some loops the outermost, with `along` in strips whose own loop is the innermost.

    It returns the outermost loops, and that one.
    """
    inner = [loop for loop in sch.get_loops(name) if loop not in outer]
    if along is None:
        sch.reorder(*outer, *inner)
        return outer, None
    strips, lanes = sch.split(along, [None, width])
    outer = [strips if loop == along else loop for loop in outer]
    sch.reorder(*outer, *inner, lanes)
    return outer, lanes


def _strips_of_clearing(sch: Schedule, scatter: _Scatter, clearing: str) -> list[LoopHandle]:
    """Gives the block that clears the tables the same outer loops as the one that fills them."""
    by_index: dict[Expr, LoopHandle] = {
        Var(name): loop for name, loop in loops_by_name(sch, clearing).items()
    }
    _, *indices = accesses(sch.get(clearing))[0].indices
    if not all(indices[at] in by_index for at in scatter.kept):
        raise ScheduleError("its loops do not start at the start of the table")
    twins = {loop: by_index[indices[at]] for at, loop in scatter.kept.items()}
    outer = [sch.get_loops(clearing)[0], *twins.values()]
    along = twins[scatter.along] if scatter.along else None
    return _strips(sch, clearing, outer, along, scatter.width)[0]


def _on_threads(sch: Schedule, terms: LoopHandle, lanes: LoopHandle | None, threads: int) -> int:
    """Returns how many threads take turns at the terms, along y."""
    most = threads // likely_extent(sch, lanes) if lanes else threads
    down = power_of_two_within(min(most, likely_extent(sch, terms)))
    _, steps, own = sch.split(terms, [None, PER_THREAD, down])
    sch.unroll(steps)
    sch.bind(own, "threadIdx.y")
    if lanes:
        sch.bind(lanes, "threadIdx.x")
    return down
