"""Threads and vectors for the nests on a CPU that no other rule has taken."""

from tir.ir.stmt import For
from tir.schedule.estimates import WORK_FOR_THREADS, likely, likely_work
from tir.schedule.rules.cpu.vectors import vectorize_block
from tir.schedule.rules.nests import blocks_in, handle, is_innermost, one_proof_budget
from tir.schedule.schedule import Schedule
from tir.targets.target import Target

LEAST_WORK = 2**10  # executions; with fewer, not even `tune` tries threads
CHUNK = 2**13  # iterations of an innermost loop that a thread takes at once


def schedule(sch: Schedule, cpu: Target, nest: For) -> None:
    with one_proof_budget(nest):
        if cpu.threads > 1:
            _share_among_threads(sch, cpu, nest)
        for name in blocks_in(nest):
            with sch.attempt("vectors"):
                vectorize_block(sch, cpu, name)


def _share_among_threads(sch: Schedule, cpu: Target, loop: For) -> None:
    """The outermost loops that can, and that hold enough work, go to the threads."""
    name = blocks_in(loop)[0]
    if not _repays_threads(sch, loop, name):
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
            _share_among_threads(sch, cpu, inner)


def _repays_threads(sch: Schedule, loop: For, name: str) -> bool:
    """Near the threshold, it is a choice."""
    work = likely_work(loop)
    if work < LEAST_WORK:
        return False
    if work >= 8 * WORK_FOR_THREADS:
        return True
    default = work >= WORK_FOR_THREADS or not isinstance(loop.extent, int)
    return bool(sch.sample_categorical([False, True], default=default, name=f"{name}.threads"))
