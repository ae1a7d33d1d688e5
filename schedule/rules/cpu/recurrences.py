"""For an innermost loop whose iterations depend on each other, and so cannot be a vector."""

from tir.errors import ScheduleError
from tir.ir.arith import is_affine, simplify
from tir.ir.expr import Expr, Load, Var
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import touched
from tir.schedule.estimates import chain_cycles, issue_cycles
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.nests import (
    as_function,
    crossing_buffers,
    is_innermost,
    is_parallel,
    likely_extent,
    privatize_in,
)
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses, runs_along
from tir.targets.target import Target

ROWS = 6  # that run side by side; more would share the sets of a cache, and run out of registers
LEAST_LENGTH = 32  # of a recurrence; the processor overlaps shorter ones by itself
LEAST_GAIN = 1.5  # that the model must promise


def overlap_recurrence(sch: Schedule, cpu: Target, name: str) -> None:
    *outer, steps = sch.get_loops(name)
    loop = sch.get(steps)
    if loop.kind != "serial" or not is_innermost(loop) or likely_extent(sch, steps) < LEAST_LENGTH:
        return
    if pivots := _pivots(sch, steps):
        with sch.attempt("around the pivot"):
            _vectorize_around(sch, steps, pivots[0])
    elif outer:
        with sch.attempt("interleaved rows"):
            _interleave(sch, name, outer[-1], steps)


def _pivots(sch: Schedule, steps: LoopHandle) -> list[Expr]:
    """Iterations that write an element which all the others read, as `j = k` does `D[i, k]`."""
    blocks = list(find(sch.get(steps), Block))
    loads = [load for block in blocks for load in accesses(block)[1:]]
    found = []
    for store in (accesses(block)[0] for block in blocks):
        for load in loads if runs_along(store, steps.name) else ():
            if load.buffer == store.buffer and steps.name not in variables(load):
                found.append(_iteration_that_writes(store, load, steps))
    return list(filter(is_affine, found))


def _iteration_that_writes(store: Load, load: Load, steps: LoopHandle) -> Expr:
    return simplify(load.indices[-1] - store.indices[-1] + Var(steps.name))


def _vectorize_around(sch: Schedule, steps: LoopHandle, pivot: Expr) -> None:
    size = simplify(pivot - sch.get(steps).start)
    before, _, after = sch.loop_partition(steps, [as_function(size), 1, None])
    sch.vectorize(before)
    sch.vectorize(after)


def _interleave(sch: Schedule, name: str, rows: LoopHandle, steps: LoopHandle) -> None:
    """Runs a few rows side by side, so that one's arithmetic fills another's waits.

    If a row needs the one before, it stays a step or two behind that.
    """
    loop = sch.get(steps)
    waiting, issuing = chain_cycles(loop), issue_cycles(loop)
    if waiting < LEAST_GAIN * issuing or any(block.when for block in find(loop, Block)):
        raise ScheduleError(
            f"an iteration of loop {steps.name} waits about {waiting:.0f} cycles for the one"
            f" before and has {issuing:.0f} of work, so there is little to gain"
        )
    few = rows
    if likely_extent(sch, rows) > 2 * ROWS:
        count = sch.sample_categorical(
            [2, 4, ROWS, 8], default=_chains(loop), name=f"{name}.chains"
        )
        _, few = sch.split(rows, [None, count])
    privatize_in(sch, few, crossing_buffers(sch.get(few)))
    for lag in (0,) if is_parallel(sch, few) else (1, 2, 0):
        with sch.attempt() as tried:
            if lag:
                sch.skew(steps, few, lag)
            sch.reorder(steps, few)
        if tried.refusal is None:
            sch.unroll(few)
            return
        refusal = tried.refusal
    raise refusal


def _chains(loop: For) -> int:
    """The fewer elements an iteration uses, the more rows keep theirs in registers."""
    loads = {load for block in find(loop, Block) for load in accesses(block)}
    if len(touched(list(loads))) > 1:
        return ROWS
    return 8 if len(loads) <= 5 else 4
