"""Threads and vectors for the nests on a CPU that are no contraction."""

from tir.codegen.c.host import host
from tir.ir.expr import Load
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.steps import (
    accesses,
    blocks_in,
    handle,
    likely_extent,
    likely_work,
    runs_along,
    succeeds,
)
from tir.schedule.schedule import Schedule

WORK_FOR_THREADS = 2**16  # executions; fewer do not repay waking a thread
CHUNK, TILE = 2**13, 32  # of a long loop for one thread, and of a transpose
FEW_TERMS = 32  # up to here, a reduction is written out
JAMMED, LINE = (
    6,
    32,
)  # rows of a stencil that share their loads, and elements between two prefetches
ACCUMULATORS = 4  # vectors, so that each addition need not wait for the one before


def schedule(sch: Schedule, nest: For) -> None:
    names = blocks_in(nest)
    if host().threads > 1:
        _share(sch, nest)
    for name in names:
        with sch.attempt():
            vectorize_block(sch, name)


def _share(sch: Schedule, loop: For) -> None:
    """The outermost loops that can, and that hold enough work, go to the threads."""
    name, work = blocks_in(loop)[0], likely_work(loop)
    is_worth_it = work >= WORK_FOR_THREADS or not isinstance(loop.extent, int)
    if 2**10 <= work < 8 * WORK_FOR_THREADS:
        is_worth_it = sch.sample_categorical(
            [False, True], default=is_worth_it, name=f"{name}.threads"
        )
    if not is_worth_it or work < 2**10:
        return
    if not any(find(loop.body, For)):
        with sch.attempt():
            chunk = sch.sample_categorical(
                [2**9, 2**11, CHUNK, 2**15, 2**17], default=CHUNK, name=f"{name}.chunk"
            )
            sch.parallel(sch.split(handle(loop), [None, chunk])[0])
    elif likely_extent(sch, handle(loop)) < host().threads or not succeeds(
        sch, lambda: sch.parallel(handle(loop))
    ):
        for inner in loop.body:
            if isinstance(inner, For) and likely_work(inner) >= WORK_FOR_THREADS:
                _share(sch, inner)


def vectorize_block(sch: Schedule, name: str) -> None:
    block, loops = sch.get(name), sch.get_loops(name)
    if any(sch.get(loop).kind == "vectorized" for loop in loops):
        return
    own = [
        loop
        for at, loop in enumerate(loops)
        if all(len(sch.get(one).body) == 1 for one in loops[at:-1])
    ]
    target, *sources = accesses(block)
    reducing = [loop for loop in own if block.reducer and loop.name not in variables(target)]
    is_short = (
        all(isinstance(sch.get(loop).extent, int) for loop in reducing)
        and likely_extent(sch, *reducing) <= FEW_TERMS
    )
    along = next(
        (
            loop
            for loop in reversed(loops if is_short and reducing else own)
            if runs_along(target, loop.name)
        ),
        None,
    )
    terms = next(
        (
            loop
            for loop in reversed(reducing)
            if any(runs_along(load, loop.name) for load in sources)
        ),
        None,
    )
    if terms and not (is_short and along and likely_extent(sch, terms) < 16):
        return _reduce(sch, block, own, terms)
    if along is None:
        return None
    inside = reducing if is_short else []
    crossing = [
        loop
        for loop in own
        if loop not in (along, *reducing)
        and any(runs_along(load, loop.name) and along.name in variables(load) for load in sources)
    ]
    if (
        crossing
        and along in own
        and succeeds(sch, lambda: _transpose(sch, name, own, crossing[-1], along))
    ):
        return None
    if along in own and own[own.index(along) + 1 :] != inside:
        succeeds(
            sch,
            lambda: sch.reorder(
                *(loop for loop in own if loop not in (along, *inside)), along, *inside
            ),
        )
    for loop in inside:
        sch.unroll(loop)
    sch.vectorize(along)
    loops = sch.get_loops(name)
    if (
        (at := loops.index(along))
        and len(sch.get(loops[at - 1]).body) == 1
        and _is_stencil(sources, loops[at - 1], inside)
    ):
        succeeds(sch, lambda: _jam(sch, name, loops[at - 1], along, inside))
    elif at and len(sch.get(loops[at - 1]).body) > 1:
        succeeds(sch, lambda: _fetch_next_row(sch, name, along))
    elif likely_extent(sch, along) >= 8 * _lanes(block):
        if (vectors := sch.sample_categorical([1, 2, 4, 8], name=f"{name}.vectors")) > 1:
            succeeds(sch, lambda: sch.split(along, [None, vectors * _lanes(block)]))
    return None


def _lanes(block: Block) -> int:
    return host().vector_bytes // max(block.target.dtype.bytes, 4)


def _is_stencil(sources: list[Load], rows: LoopHandle, inside: list[LoopHandle]) -> bool:
    """Whether neighbouring rows of the result read some of the same rows."""
    found = {
        (load.buffer, index)
        for load in sources
        for index in load.indices[:-1]
        if rows.name in variables(index)
    }
    return len(found) > len(dict(found)) or any(
        loop.name in variables(index) for _, index in found for loop in inside
    )


def _jam(
    sch: Schedule, name: str, rows: LoopHandle, along: LoopHandle, inside: list[LoopHandle]
) -> None:
    """A few rows at once, and a partial result for each row read, so that the compiler finds what
    they have in common.
    """
    if len(inside) > 1 and sch.sample_categorical([True, False], name=f"{name}.partials"):
        with sch.attempt():
            sch.rfactor(inside[0])
            sch.reverse_compute_at(name, along)
            sch.unroll(sch.get_loops(name)[-1])
    _, few = sch.split(
        rows,
        [
            None,
            sch.sample_categorical(
                [1, 2, 3, 4, JAMMED, 8, 12], default=JAMMED, name=f"{name}.rows"
            ),
        ],
    )
    sch.reorder(along, few)
    sch.unroll(few)


def _fetch_next_row(sch: Schedule, name: str, along: LoopHandle) -> None:
    """Memory would sit idle through all but one of the passes over a row."""
    loop, program = sch.get(along), sch.program
    rows = {
        load.buffer
        for block in find(loop, Block)
        for load in accesses(block)
        if runs_along(load, along.name) and len(load.indices) > 1
    }
    buffers = sorted(buffer for buffer in rows if not program.is_temporary(buffer))
    if (
        buffers
        and likely_work(sch.get(sch.get_loops(blocks_in(loop)[0])[0])) >= WORK_FOR_THREADS
        and likely_extent(sch, along) >= 4 * LINE
        and (
            line := sch.sample_categorical(
                [None, 16, LINE, 64, 128], default=LINE, name=f"{name}.prefetch_every"
            )
        )
    ):
        ahead = min(-(-likely_extent(sch, along) // line), 256)
        lines, _ = sch.split(along, [None, line])
        for buffer in buffers:
            sch.prefetch(lines, buffer, ahead)


def _transpose(
    sch: Schedule, name: str, own: list[LoopHandle], rows: LoopHandle, columns: LoopHandle
) -> None:
    """Tiles, so that both sides use each cache line whole."""
    (io, ii), (jo, ji) = (
        sch.split(
            loop,
            [
                None,
                sch.sample_tile(loop, most=256, multiple=8, default=TILE, name=f"{name}.{side}"),
            ],
        )
        for loop, side in ((rows, "rows"), (columns, "columns"))
    )
    sch.reorder(*({rows: io, columns: jo}.get(loop, loop) for loop in own), ii, ji)
    sch.vectorize(ji)


def _reduce(sch: Schedule, block: Block, own: list[LoopHandle], terms: LoopHandle) -> None:
    if terms != own[-1]:
        succeeds(sch, lambda: sch.reorder(*(loop for loop in own if loop != terms), terms))
    is_long = likely_extent(sch, terms) >= 4 * ACCUMULATORS * _lanes(block)
    counts = [
        count
        for count in (2, ACCUMULATORS, 8)
        if 2 * count * _lanes(block) <= likely_extent(sch, terms)
    ]
    count = sch.sample_categorical(
        [1, *counts], default=ACCUMULATORS if is_long else 1, name=f"{block.name}.accumulators"
    )

    def with_partials() -> None:
        around = [
            loop for loop in sch.get_loops(block.name) if loop.name in variables(accesses(block)[0])
        ]
        _, lanes = sch.split(terms, [None, count * _lanes(block)])
        sch.rfactor(lanes, -1)
        if around:
            sch.reverse_compute_at(block.name, around[-1])
        sch.vectorize(lanes)
        sch.vectorize(sch.get_loops(block.name)[-1])

    if count == 1 or not succeeds(sch, with_partials):
        sch.vectorize(terms)
