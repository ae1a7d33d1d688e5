"""Rough figures that the rules decide by, and that `explain` judges by."""

from tir.ir.dtypes import DType
from tir.ir.nodes import Stmt
from tir.ir.stmt import For
from tir.targets.target import Target

ASSUMED_EXTENT = 1024  # of a loop whose extent is no constant
WORK_FOR_THREADS = 2**16  # executions of blocks; fewer do not repay waking a thread
MULTIPLY_ADDS_PER_THREAD = 2**18  # the same for a contraction, whose executions are the cheapest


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
