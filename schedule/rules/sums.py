"""Sums long ranges of floats in blocks, so that no accumulator takes so many terms that it
drifts.
"""

import math

from tir.analysis.contraction import contraction_of
from tir.analysis.definitions import downstream
from tir.analysis.sums import LONG_PRODUCT, is_long_product, most_iterations
from tir.ir.dtypes import f64
from tir.ir.expr import dtype_of
from tir.ir.nodes import Stmt
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import reads, touched
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.steps import accesses, blocks_in, loops_by_axis, runs_along, untouched_nests
from tir.schedule.schedule import Schedule

LONG_CHAIN, CHAIN = (
    2048,
    512,
)  # terms for one accumulator: past the first, a sum is cut into blocks that give it the second
CPU_ACCUMULATORS, GPU_ACCUMULATORS = (
    64,
    256,
)  # about as many lanes or threads share a sum that runs along memory


def sum_in_blocks(sch: Schedule, on_gpu: bool) -> None:
    """The partial sums, and the sum of those, are left to the other rules like any other
    reductions.
    """
    for name in blocks_in(untouched_nests(sch)):
        if _may_drift(sch.get(name)) and not _is_row_of_unknown_length(sch, name):
            _cut(sch, name, on_gpu)


def sums_long_columns(sch: Schedule, nest: Stmt) -> bool:
    """Whether a nest is one sum down many rows.

    Joined to another, it could no longer run along the rows in vectors.
    """
    block, *others = find(nest, Block)
    if not isinstance(nest, For) or others or block.reducer != "sum" or contraction_of(block):
        return False
    loops = _summed_loops(sch, block.name)
    is_across = any(runs_along(load, nest.var) for load in accesses(block)[1:])
    return is_across and _terms(sch, loops) > 2 * CHAIN and not _runs_along_memory(block, loops)


def _may_drift(block: Block) -> bool:
    is_widened = block.target.dtype is f64 and dtype_of(block.value).strong.bytes < f64.bytes
    return (
        block.reducer == "sum"
        and block.target.dtype.is_float
        and not is_widened
        and not touched(block.target.indices)
    )


def _summed_loops(sch: Schedule, name: str) -> list[LoopHandle]:
    """Outermost first."""
    block = sch.get(name)
    kept = variables(accesses(block)[0])
    summed = variables([block.bindings[axis] for axis in block.over])
    return [
        loop
        for loop in sch.get_loops(name)
        if (loop.name in summed if block.over else loop.name not in kept)
    ]


def _terms(sch: Schedule, loops: list[LoopHandle]) -> float:
    return most_iterations(sch.get(loop).extent for loop in loops)


def _is_row_of_unknown_length(sch: Schedule, name: str) -> bool:
    """Whether a sum normalises rows of symbolic length, as in a softmax.

    Those are taken to fit into a cache.
    """
    block, loops = sch.get(name), _summed_loops(sch, name)
    rank = len(variables(block.target))
    if not rank or math.isfinite(_terms(sch, loops)) or not _runs_along_memory(block, loops):
        return False
    results = downstream(sch.program, {block.target.buffer})
    return any(
        len(variables(other.target)) > rank and touched(reads(other)) & results
        for other in find(sch.program.body, Block)
    )


def _runs_along_memory(block: Block, loops: list[LoopHandle]) -> list[LoopHandle]:
    return [
        loop for loop in loops if any(runs_along(load, loop.name) for load in accesses(block)[1:])
    ]


def _block_size(sch: Schedule, name: str, on_gpu: bool) -> int | None:
    """How many terms a block should have, or None if the sum is short enough."""
    block, loops = sch.get(name), _summed_loops(sch, name)
    if _terms(sch, loops) <= LONG_CHAIN:
        return None
    by_axis = loops_by_axis(sch, name)
    if (roles := contraction_of(block)) and len(by_axis) == len(block.axes):
        extents = {axis: sch.get(loop).extent for axis, loop in by_axis.items()}
        if not is_long_product(roles, extents):
            return None
        return (
            LONG_CHAIN if math.isfinite(_terms(sch, loops)) else LONG_PRODUCT
        )  # most calls then have a single block
    along = _runs_along_memory(block, loops)[-1:]
    accumulators = int(min(_terms(sch, along), GPU_ACCUMULATORS if on_gpu else CPU_ACCUMULATORS))
    if on_gpu and not variables(
        block.target
    ):  # the rule for a single result has partial sums of its own
        longest = max(_terms(sch, loops[:1]), _terms(sch, loops[1:]))
        if len(loops) == 1 or longest <= accumulators * LONG_CHAIN:
            return None
    return accumulators * CHAIN if _terms(sch, loops) > accumulators * LONG_CHAIN else None


def _move_outermost(sch: Schedule, name: str, blocks: LoopHandle) -> None:
    """Down columns, threads then share the blocks of rows, and vectors run along the rows."""
    loops = sch.get_loops(name)
    if around := loops[: loops.index(blocks)]:
        with sch.attempt():
            sch.reorder(blocks, *around)


def _cut(sch: Schedule, name: str, on_gpu: bool) -> None:
    """Gives a partial sum to each iteration, or run of iterations, of the outermost summed loop."""
    if (size := _block_size(sch, name, on_gpu)) is None:
        return
    outermost, *inner = _summed_loops(sch, name)
    run = int(size // _terms(sch, inner))
    with sch.attempt():
        extent = sch.get(outermost).extent
        if (
            on_gpu
            and run > 1
            and contraction_of(sch.get(name))
            and isinstance(extent, int)
            and extent % run
        ):
            outermost, _ = sch.loop_partition(
                outermost, [extent // run * run, None]
            )  # tensor cores take no guard
        blocks = sch.split(outermost, [None, run])[0] if run > 1 else outermost
        if not _runs_along_memory(sch.get(name), _summed_loops(sch, name)):
            _move_outermost(sch, name, blocks)
        partial = sch.rfactor(blocks).name
        if not run:
            _cut(sch, partial, on_gpu)
        if run <= 1 or math.isfinite(
            _terms(sch, [blocks])
        ):  # a symbolic count of blocks would be cut for ever
            _cut(sch, name, on_gpu)
