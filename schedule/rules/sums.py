"""Cuts a long sum of floats into parts, so that no accumulator takes enough terms to drift."""

import math

from tir.analysis.contraction import contraction_of
from tir.analysis.definitions import downstream
from tir.analysis.sums import LONG_PRODUCT, is_long_product, most_iterations
from tir.ir.dtypes import f64
from tir.ir.expr import dtype_of
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import reads, touched
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.nests import loops_by_axis
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses, runs_along
from tir.targets.target import Target

LONG_CHAIN = 2048  # terms for one accumulator, past which a sum is cut
CHAIN = 512  # terms that an accumulator then takes
# About as many lanes, or threads, share a sum that runs along memory.
CPU_ACCUMULATORS = 64
GPU_ACCUMULATORS = 256


def sum_in_parts(sch: Schedule, target: Target, block: Block) -> None:
    """The partial sums, and the sum of those, are left to later rules like any other reductions."""
    if _may_drift(block) and not _is_row_of_unknown_length(sch, block):
        _cut(sch, target, block.name)


def sums_long_columns(sch: Schedule, nest: For) -> bool:
    """Whether a nest is one sum down many rows.

    Joined to another, it could no longer run along the rows in vectors.
    """
    block, *others = find(nest, Block)
    if others or block.reducer != "sum" or contraction_of(block):
        return False
    summed = _summed_loops(sch, block)
    is_across_columns = bool(_along_memory(block, sch.get_loops(block.name)[:1]))
    is_long = _terms(sch, summed) > 2 * CHAIN
    return is_across_columns and is_long and not _along_memory(block, summed)


def _may_drift(block: Block) -> bool:
    if block.reducer != "sum" or not block.target.dtype.is_float:
        return False
    is_widened = block.target.dtype is f64 and dtype_of(block.value).strong.bytes < f64.bytes
    is_scatter = bool(touched(block.target.indices))
    return not is_widened and not is_scatter


def _summed_loops(sch: Schedule, block: Block) -> list[LoopHandle]:
    """Outermost first."""
    loops = sch.get_loops(block.name)
    if block.over:
        summed = variables([block.bindings[axis] for axis in block.over])
        return [loop for loop in loops if loop.name in summed]
    kept = variables(accesses(block)[0])
    return [loop for loop in loops if loop.name not in kept]


def _terms(sch: Schedule, loops: list[LoopHandle]) -> float:
    """A bound, which is infinite if the sizes decide."""
    return most_iterations(sch.get(loop).extent for loop in loops)


def _along_memory(block: Block, loops: list[LoopHandle]) -> list[LoopHandle]:
    """Those of the loops along which a block reads neighbouring elements."""
    _, *sources = accesses(block)
    return [loop for loop in loops if any(runs_along(load, loop.name) for load in sources)]


def _is_row_of_unknown_length(sch: Schedule, block: Block) -> bool:
    """Whether a sum normalises rows of symbolic length, as in a softmax.

    Those are taken to fit into a cache.
    """
    summed = _summed_loops(sch, block)
    rank = len(variables(block.target))
    if not rank or math.isfinite(_terms(sch, summed)) or not _along_memory(block, summed):
        return False
    results = downstream(sch.program, {block.target.buffer})
    return any(
        len(variables(other.target)) > rank and touched(reads(other)) & results
        for other in find(sch.program.body, Block)
    )


def _part_size(sch: Schedule, target: Target, block: Block) -> int | None:
    """How many terms a part should have, or None if the sum is short enough."""
    summed = _summed_loops(sch, block)
    terms = _terms(sch, summed)
    if terms <= LONG_CHAIN:
        return None

    roles, by_axis = contraction_of(block), loops_by_axis(sch, block.name)
    if roles and len(by_axis) == len(block.axes):
        extents = {axis: sch.get(loop).extent for axis, loop in by_axis.items()}
        if not is_long_product(roles, extents):
            return None
        # With a symbolic depth, the parts are so long that most calls have just one.
        return LONG_CHAIN if math.isfinite(terms) else LONG_PRODUCT

    row = _terms(sch, _along_memory(block, summed)[-1:])
    accumulators = int(min(row, GPU_ACCUMULATORS if target.is_gpu else CPU_ACCUMULATORS))
    if target.is_gpu and not variables(block.target):
        # The rule for a single result makes parts of its own, along the outermost loop.
        longest = max(_terms(sch, summed[:1]), _terms(sch, summed[1:]))
        if len(summed) == 1 or longest <= accumulators * LONG_CHAIN:
            return None
    return accumulators * CHAIN if terms > accumulators * LONG_CHAIN else None


def _cut(sch: Schedule, target: Target, name: str) -> None:
    """Gives a partial sum to each iteration, or run of iterations, of the outermost summed loop."""
    block = sch.get(name)
    if (size := _part_size(sch, target, block)) is None:
        return
    parts, *inner = _summed_loops(sch, block)
    run = int(size // _terms(sch, inner))  # 0 if even one iteration has too many terms
    if run > 1:
        extent = sch.get(parts).extent
        if target.is_gpu and contraction_of(block) and isinstance(extent, int) and extent % run:
            # Tensor cores take no guard, so the last, shorter run gets a loop of its own.
            parts, _ = sch.loop_partition(parts, [extent // run * run, None])
        parts, _ = sch.split(parts, [None, run])

    block = sch.get(name)
    if not _along_memory(block, _summed_loops(sch, block)):
        _move_outermost(sch, name, parts)
    partial = sch.rfactor(parts)
    if not run:
        with sch.attempt("parts of parts"):
            _cut(sch, target, partial.name)
    # A symbolic number of runs would be cut for ever.
    if run <= 1 or math.isfinite(_terms(sch, [parts])):
        with sch.attempt("sum of the parts"):
            _cut(sch, target, name)


def _move_outermost(sch: Schedule, name: str, parts: LoopHandle) -> None:
    """In a sum down columns, threads then share the parts, and vectors run along the rows."""
    loops = sch.get_loops(name)
    if around := loops[: loops.index(parts)]:
        with sch.attempt("parts outermost"):
            sch.reorder(parts, *around)
