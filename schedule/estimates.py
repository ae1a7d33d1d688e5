"""Rough figures that the rules decide by, and that `explain` judges by."""

import math

from tir.ir.arith import simplify
from tir.ir.dtypes import DType
from tir.ir.expr import Expr, Load, Op, Var
from tir.ir.nodes import Stmt
from tir.ir.operators import MATH
from tir.ir.stack import recursive
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import substitute, touched
from tir.schedule.strides import accesses, is_scattered, runs_along
from tir.targets.target import Target

ASSUMED_EXTENT = 1024  # of a loop whose extent is no constant
WORK_FOR_THREADS = 2**16  # executions of blocks; fewer do not repay waking a thread
MULTIPLY_ADDS_PER_THREAD = 2**18  # the same for a contraction, whose executions are the cheapest
OPERATIONS_PER_CYCLE = 3
SLOW_OPERATIONS = ("/", "//", "%", "sqrt")
SLOW_INTERVAL, SLOW_LATENCY = 4, 14  # cycles from one of those to the next, and to its result
GATHER_CYCLES = 2.5  # for each lane of a load or a store whose elements lie apart
VECTOR_LOOP_CYCLES = 40  # for a masked tail, and to combine the lanes
SPARSE_ROW = 24  # the likely iterations of a loop whose bounds come from data


def likely(extent: object) -> int:
    return max(extent, 1) if isinstance(extent, int) else ASSUMED_EXTENT


def likely_work(stmt: Stmt) -> int:
    """How many times blocks run in a statement."""
    if not isinstance(stmt, For):
        return 1
    return likely(stmt.extent) * sum(map(likely_work, stmt.body))


def lane_bytes(dtype: DType) -> int:
    """A CPU computes on narrow types in lanes of 32 bits."""
    return max(dtype.bytes, 4)


def vector_lanes(cpu: Target, dtype: DType) -> int:
    return cpu.vector_bytes // lane_bytes(dtype)


def issue_cycles(loop: For) -> float:
    """What a CPU needs to start the operations of one iteration of an innermost loop."""
    values = [(block.target, block.value, block.when) for block in find(loop, Block)]
    operations = {node for node in find(values, Op) if not node.dtype.weak}
    slow = sum(node.name in SLOW_OPERATIONS or 3 * (node.name in MATH) for node in operations)
    count = len(operations) + len(set(find(values, Load))) + len(values)
    return max(count / OPERATIONS_PER_CYCLE, slow * SLOW_INTERVAL)


def vector_cycles(cpu: Target, loop: For, lanes: int) -> float:
    """For each iteration of a loop, if it ran in vectors. Inner loops count as running once."""
    length = SPARSE_ROW if touched((loop.start, loop.stop)) else likely(loop.extent)
    by_lanes = lane_by_lane(cpu, loop, lanes) * GATHER_CYCLES
    return issue_cycles(loop) / lanes + by_lanes + VECTOR_LOOP_CYCLES / length


def lane_by_lane(cpu: Target, loop: For, lanes: int) -> float:
    """How many accesses of an iteration would not be part of a whole load or store.

    Those are gathers, and without AVX-512, masked stores and masked loads of fewer than 32 bits.
    Runs that inner loops read in each lane are transposed in registers, unless they are guarded.
    """
    is_short = isinstance(loop.extent, int) and loop.extent < 4 * lanes
    in_tail = likely(loop.extent) % lanes / likely(loop.extent) if is_short else 0
    inner = {one.var for one in find(loop.body, For)}
    shares: dict[Load, float] = {}
    for block in find(loop, Block):
        guards = substitute(block.when, block.bindings)
        varying = [one for one in (*block.where, *guards) if loop.var in variables(one)]
        has_gaps = any(map(_has_gaps, varying))
        target, *_ = loads = accesses(block)
        for load in loads:
            is_narrow = load.dtype.bytes < 4
            if is_scattered(load, loop.var):
                is_run = any(runs_along(load, var) for var in inner) and not (guards or has_gaps)
                shares[load] = 0 if is_run else 1
            elif cpu.vector_bytes < 64 and loop.var in variables(load):
                is_masked = has_gaps and (is_narrow or load == target)
                shares[load] = 1 if is_masked else in_tail * is_narrow
    return sum(shares.values())


def _has_gaps(test: Expr) -> bool:
    """Whether a test on indices fails here and there, and not just past some border."""
    return not touched(test) and any(node.name == "%" for node in find(test, Op))


def scalar_cycles(loop: For) -> float:
    return max(issue_cycles(loop), chain_cycles(loop))


def chain_cycles(loop: For) -> float:
    """How long an iteration of an innermost loop takes from the last one's results to its own."""
    stores = {block.name: accesses(block)[0] for block in find(loop, Block)}
    behind = {loop.var: Var(loop.var) - 1}
    ready: dict[Expr, float] = {
        simplify(substitute(store, behind)): 0.0 for store in stores.values()
    }

    @recursive
    def latency(expr: Expr) -> float:
        if not isinstance(expr, Op):
            return ready.get(expr, -math.inf)
        return max(map(latency, expr.args)) + _latency(expr.name, expr.dtype)

    for block in find(loop, Block):
        store, value = stores[block.name], simplify(substitute(block.value, block.bindings))
        time = latency(value)
        if block.reducer:
            time = max(time, latency(store)) + _latency("+", store.dtype)
        ready[simplify(store)] = time
    return max(ready.values())


def _latency(operator: str, dtype: DType) -> int:
    if operator in ("rounded", "neg"):
        return 0
    return SLOW_LATENCY if operator in SLOW_OPERATIONS else 4 if dtype.is_float else 1
