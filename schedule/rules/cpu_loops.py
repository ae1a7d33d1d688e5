"""Threads and vectors for the nests on a CPU that are no contraction."""

from tir.codegen.c.host import host
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.steps import accesses, attempt, blocks_in, handle, likely_extent, likely_work, runs_along, succeeds
from tir.schedule.schedule import Schedule
from tir.stmt import Block, For
from tir.tree import find, variables

WORK_FOR_THREADS = 2**16  # executions; fewer do not repay waking a thread
CHUNK, TILE = 2**13, 32  # of a long loop for one thread, and of a transpose
FEW_TERMS = 32  # up to here, a reduction is written out
ACCUMULATORS = 4  # vectors, so that each addition need not wait for the one before


def schedule(sch: Schedule, nest: For) -> None:
    names = blocks_in(nest)
    if host().threads > 1:
        _share(sch, nest)
    for name in names:
        with attempt(sch):
            _vectorize(sch, name)


def _share(sch: Schedule, loop: For) -> None:
    """The outermost loops that can, and that hold enough work, go to the threads."""
    if likely_work(loop) < WORK_FOR_THREADS * (1 if isinstance(loop.extent, int) else 0) or likely_work(loop) < 2**10:
        return
    if not any(find(loop.body, For)):
        succeeds(sch, lambda: sch.parallel(sch.split(handle(loop), [None, CHUNK])[0]))
    elif likely_extent(sch, handle(loop)) < host().threads or not succeeds(sch, lambda: sch.parallel(handle(loop))):
        for inner in loop.body:
            if isinstance(inner, For) and likely_work(inner) >= WORK_FOR_THREADS:
                _share(sch, inner)


def _vectorize(sch: Schedule, name: str) -> None:
    block, loops = sch.get(name), sch.get_loops(name)
    if any(sch.get(loop).kind == "vectorized" for loop in loops):
        return
    own = [loop for loop in loops if blocks_in(sch.get(loop)) == blocks_in(sch.get(loops[-1]))]
    own = [loop for at, loop in enumerate(own) if all(len(sch.get(one).body) == 1 for one in own[at:-1])]
    target, *sources = accesses(block)
    reducing = [loop for loop in own if block.reducer and loop.name not in variables(target)]
    along = next((loop for loop in reversed(own) if runs_along(target, loop.name)), None)
    terms = next((loop for loop in reversed(reducing) if any(runs_along(load, loop.name) for load in sources)), None)
    few = all(isinstance(sch.get(loop).extent, int) for loop in reducing) and likely_extent(sch, *reducing) <= FEW_TERMS
    if terms and not (few and along and likely_extent(sch, terms) < 16):
        _reduce(sch, block, own, terms)
    elif along and reducing and few:
        with attempt(sch):
            sch.reorder(*(loop for loop in own if loop not in (*reducing, along)), along, *reducing)
        for loop in reducing:
            sch.unroll(loop)
        sch.vectorize(along)
    elif along:
        crossing = [
            loop
            for loop in own
            if loop != along and any(runs_along(load, loop.name) and along.name in variables(load) for load in sources)
        ]
        if not (crossing and succeeds(sch, lambda: _transpose(sch, own, crossing[-1], along))):
            succeeds(sch, lambda: sch.reorder(*(loop for loop in own if loop != along), along))
            sch.vectorize(along)


def _transpose(sch: Schedule, own: list[LoopHandle], rows: LoopHandle, columns: LoopHandle) -> None:
    """Tiles, so that both sides use each cache line whole."""
    (io, ii), (jo, ji) = (sch.split(loop, [None, TILE]) for loop in (rows, columns))
    sch.reorder(*({rows: io, columns: jo}.get(loop, loop) for loop in own), ii, ji)
    sch.vectorize(ji)


def _reduce(sch: Schedule, block: Block, own: list[LoopHandle], terms: LoopHandle) -> None:
    succeeds(sch, lambda: sch.reorder(*(loop for loop in own if loop != terms), terms))
    width = ACCUMULATORS * host().vector_bytes // max(block.target.dtype.bytes, 4)

    def with_partials() -> None:
        around = [loop for loop in sch.get_loops(block.name) if loop.name in variables(accesses(block)[0])]
        _, lanes = sch.split(terms, [None, width])
        sch.rfactor(lanes, -1)
        if around:
            sch.reverse_compute_at(block.name, around[-1])
        sch.vectorize(lanes)
        sch.vectorize(sch.get_loops(block.name)[-1])

    if likely_extent(sch, terms) < 4 * width or not succeeds(sch, with_partials):
        sch.vectorize(terms)
