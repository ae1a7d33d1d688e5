"""Finds the loops of a nest that a CPU's threads can share."""

import math

from tir.ir.stmt import Block, For
from tir.ir.traversal import find
from tir.ir.tree import touched
from tir.schedule.estimates import WORK_FOR_THREADS, likely, likely_work
from tir.schedule.rules.nests import blocks_in, handle, is_innermost
from tir.schedule.rules.tile_sizes import even_part
from tir.schedule.schedule import Schedule
from tir.targets.target import Target

LEAST_WORK = 2**10  # executions; with fewer, not even `tune` tries threads
CHUNK = 2**13  # iterations of an innermost loop that a thread takes at once
WORK_PER_TABLE = 2**19  # updates that go into one private table of a histogram
LARGEST_TABLE = WORK_PER_TABLE // 32  # so that clearing and adding the tables costs little


def share_among_threads(sch: Schedule, cpu: Target, loop: For, depth: float = math.inf) -> None:
    """The outermost loops that can, and that hold enough work, go to the threads.

    They are looked for down to this `depth`.
    """
    name = blocks_in(loop)[0]
    if not depth or not _repays_threads(sch, loop, name):
        return
    if _is_histogram(sch, loop):
        with sch.attempt("private tables") as tried:
            _with_private_tables(sch, cpu, loop)
        if tried.refusal is None:
            return
    if is_innermost(loop):
        with sch.attempt("threads"):
            sizes = [2**9, 2**11, CHUNK, 2**15, 2**17]
            size = sch.sample_categorical(sizes, default=CHUNK, name=f"{name}.chunk")
            chunks, _ = sch.split(handle(loop), [None, size])
            sch.parallel(chunks)
        return
    if likely(loop.extent) >= cpu.threads:
        with sch.attempt("threads") as tried:
            sch.parallel(handle(loop))
        if tried.refusal is None:
            return
    for inner in loop.body:
        if isinstance(inner, For) and likely_work(inner) >= WORK_FOR_THREADS:
            share_among_threads(sch, cpu, inner, depth - 1)


def _repays_threads(sch: Schedule, loop: For, name: str) -> bool:
    """Near the threshold, it is a choice."""
    work = likely_work(loop)
    if work < LEAST_WORK:
        return False
    if work >= 8 * WORK_FOR_THREADS:
        return True
    default = work >= WORK_FOR_THREADS or not isinstance(loop.extent, int)
    return bool(sch.sample_categorical([False, True], default=default, name=f"{name}.threads"))


def _is_histogram(sch: Schedule, loop: For) -> bool:
    """Whether a loop holds just many updates of a small table, at places that data picks."""
    block, *others = find(loop, Block)
    if others or not block.reducer or not touched(block.target.indices):
        return False
    size = math.prod(map(likely, sch.program.buffers[block.target.buffer].shape))
    is_long = likely_work(loop) >= 2 * WORK_PER_TABLE or not isinstance(loop.extent, int)
    return size <= LARGEST_TABLE and is_long


def _with_private_tables(sch: Schedule, cpu: Target, loop: For) -> None:
    most = max(WORK_PER_TABLE * likely(loop.extent) // likely_work(loop), 1)
    size = even_part(loop.extent, most, 1, cpu.threads) if isinstance(loop.extent, int) else most
    parts, _ = sch.split(handle(loop), [None, size])
    sch.rfactor(parts)
    sch.parallel(parts)
