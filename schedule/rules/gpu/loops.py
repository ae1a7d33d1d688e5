"""Blocks and threads for the nests on a GPU that are no contraction."""

from functools import partial

from tir.analysis.facts import Facts
from tir.errors import ScheduleError
from tir.ir.expr import Load, op
from tir.ir.stmt import Block, Body, For
from tir.ir.traversal import find, variables
from tir.ir.tree import reads
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.steps import (
    accesses,
    blocks_in,
    handle,
    inner_loops,
    is_parallel,
    likely_extent,
    runs_along,
    succeeds,
)
from tir.schedule.schedule import Schedule

THREADS, WARP, VECTOR_BYTES = 256, 32, 16
LONG_REDUCTION = 2**14  # terms for one block, when there are too few results to fill the card


def schedule(sch: Schedule, nest: For) -> None:
    spine: list[LoopHandle] = []
    inside: Body = (nest,)
    while (
        len(inside) == 1
        and isinstance(loop := inside[0], For)
        and _is_fixed(loop)
        and is_parallel(sch, handle(loop))
    ):
        spine, inside = [*spine, handle(loop)], loop.body
    while (
        len(spine) > 1 and likely_extent(sch, spine[-1]) == 1
    ):  # it may be a reduction's, with one term or none
        spine.pop()
    if not spine and not succeeds(sch, lambda: _whole_reduction(sch, nest)):
        names = blocks_in(nest)
        if len(names) > 1 and succeeds(sch, lambda: sch.fission(handle(nest), after=names[0])):
            for name in names[:2]:
                schedule(
                    sch,
                    sch.get(next(loop for loop in sch.get_loops(name) if loop.name == nest.var)),
                )
        elif _is_fixed(nest):  # it runs on the host, a launch for each iteration
            for inner in nest.body:
                if isinstance(inner, For):
                    schedule(sch, inner)
    elif spine:
        rows = [
            loop
            for loop in find(inside, For)
            if not any(find(loop.body, For)) and _is_row(sch, loop)
        ]
        if not (rows and succeeds(sch, lambda: _by_rows(sch, spine, rows))):
            if not succeeds(sch, lambda: _transposed(sch, spine)):
                succeeds(sch, lambda: _elementwise(sch, spine))


def _is_fixed(loop: For) -> bool:
    return not variables((loop.start, loop.stop)) and not any(
        True for _ in find((loop.start, loop.stop), Load)
    )


def _is_row(sch: Schedule, loop: For) -> bool:
    """Whether a loop is worth a warp, and runs along memory."""
    is_contiguous = any(
        runs_along(load, loop.var) for block in find(loop, Block) for load in accesses(block)
    )
    return is_contiguous and likely_extent(sch, handle(loop)) >= WARP


def _lanes(root: object) -> int:
    return VECTOR_BYTES // max(load.dtype.bytes for load in find(root, Load))


def _threads(sch: Schedule, root: object, default: int) -> int:
    return int(
        sch.sample_categorical(
            [WARP << power for power in range(6)],
            default=default,
            name=f"{blocks_in(root)[0]}.threads",
        )
    )


def _bind_blocks(sch: Schedule, *groups: list[LoopHandle]) -> None:
    """Each group of loops, innermost first, along the next axis."""
    for group, axis in zip([group for group in groups if group], "xyz", strict=False):
        sch.bind(sch.fuse(*group), f"blockIdx.{axis}")


def _by_rows(sch: Schedule, spine: list[LoopHandle], rows: list[For]) -> None:
    """A block for each row, whose threads share the loops along it."""
    lanes = min(map(_lanes, rows))
    longest = max(likely_extent(sch, handle(loop)) for loop in rows)
    threads = _threads(sch, rows, min(max(longest // (2 * lanes * WARP), 1) * WARP, THREADS))
    if not sum(succeeds(sch, partial(_spread, sch, handle(loop), threads)) for loop in rows):
        raise ScheduleError("each row is serial")
    _bind_blocks(sch, spine)


def _spread(sch: Schedule, loop: LoopHandle, threads: int) -> LoopHandle:
    """Gives a loop to the threads, 16 bytes each if its rows may be aligned, and returns the loop
    that is left around them.
    """
    lanes, extent = _lanes(sch.get(loop)), sch.get(loop).extent
    is_vector = not any(find(sch.get(loop).body, For)) and Facts.of(sch.program).allow(
        [op("==", extent % lanes, 0)]
    )
    parts: list[LoopHandle] = sch.split(
        loop, [None, threads, lanes] if is_vector else [None, 4, threads]
    )
    outer, first, second = parts
    sch.bind(first if is_vector else second, "threadIdx.x")
    sch.vectorize(second) if is_vector else sch.unroll(first)
    return outer


def _elementwise(sch: Schedule, spine: list[LoopHandle]) -> None:
    target = accesses(next(find(sch.get(spine[-1]), Block)))[0]
    last = next((loop for loop in spine if runs_along(target, loop.name)), spine[-1])
    others = [loop for loop in spine if loop != last]
    sch.reorder(*others, last)
    while others and isinstance(sch.get(last).extent, int) and likely_extent(sch, last) < THREADS:
        last = sch.fuse(others.pop(), last)
    threads = _threads(
        sch, sch.get(last), min(max(likely_extent(sch, last) // 4 // WARP, 1) * WARP, THREADS)
    )
    _bind_blocks(sch, [_spread(sch, last, threads)], others)


def _transposed(sch: Schedule, spine: list[LoopHandle]) -> None:
    """A tile goes through shared memory, so that it is both read and written along rows."""
    block, *more = find(sch.get(spine[-1]), Block)
    target, *sources = accesses(block)
    found = [
        (load, rows, columns)
        for load in sources
        for rows in spine
        for columns in spine
        if rows != columns
        and runs_along(target, columns.name)
        and runs_along(load, rows.name)
        and columns.name in variables(load)
    ]
    if (
        more
        or not found
        or len(spine) < len(sch.get_loops(block.name))
        or min(likely_extent(sch, loop) for loop in found[0][1:]) < WARP // 2
    ):
        raise ScheduleError("it is no transpose")
    load, rows, columns = found[0]
    if len({one for one in reads(block) if one.buffer == load.buffer}) > 1:
        raise ScheduleError("one tile would not hold what it reads")
    others = [loop for loop in spine if loop not in (rows, columns)]
    side = sch.sample_categorical([2 * WARP, WARP], name=f"{block.name}.tile")
    count = sch.sample_categorical(
        [THREADS // 2, THREADS, 2 * THREADS], default=THREADS, name=f"{block.name}.threads"
    )
    (io, ii), (jo, ji) = (sch.split(loop, [None, side]) for loop in (rows, columns))
    sch.reorder(*others, io, jo, ii, ji)
    copy = sch.cache_read(block.name, load.buffer, "shared").name
    sch.compute_at(copy, jo)
    for name in (copy, block.name):
        down, across = inner_loops(sch, name, 2)
        again, threads = sch.split(down, [None, count // side])
        sch.unroll(again)
        sch.bind(threads, "threadIdx.y")
        sch.bind(across, "threadIdx.x")
    sch.storage_align(copy, 0, -2, WARP, max(4 // load.dtype.bytes, 1))
    _bind_blocks(sch, [jo], [io], others)


def _whole_reduction(sch: Schedule, nest: For) -> None:
    """One result: blocks reduce parts of the terms, and one block their results."""
    block, *more = find(nest, Block)
    loops = sch.get_loops(block.name)
    if (
        more
        or not block.reducer
        or loops[0] != handle(nest)
        or variables(block.target)
        or not all(map(_is_fixed, find(nest, For)))
    ):
        raise ScheduleError("it is no reduction to one result")
    if len(loops) == 1:
        terms = sch.sample_categorical(
            [2**12, LONG_REDUCTION, 2**16], default=LONG_REDUCTION, name=f"{block.name}.terms"
        )
        loops = sch.split(loops[0], [None, terms])
    sch.rfactor(loops[0])
    _spread(sch, loops[-1], _threads(sch, block, THREADS))
    sch.bind(loops[0], "blockIdx.x")
    (parts,) = sch.get_loops(block.name)
    sch.bind(sch.add_unit_loop(parts), "blockIdx.x")
    _spread(sch, parts, THREADS)
