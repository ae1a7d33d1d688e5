"""What limits the speed of a nest. It is read from the loops, whoever scheduled them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from tir.analysis.contraction import contraction_of
from tir.analysis.limits import proof_budget
from tir.analysis.order import race
from tir.errors import ScheduleError
from tir.ir.arith import interval
from tir.ir.expr import Expr, Load
from tir.ir.intervals import Interval
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import BLOCK_AXES, THREAD_AXES, Block, For, Unravel
from tir.ir.traversal import find, variables
from tir.ir.tree import Path, holding, paths, touched
from tir.schedule.estimates import (
    ASSUMED_EXTENT,
    MULTIPLY_ADDS_PER_THREAD,
    WORK_FOR_THREADS,
    likely_work,
    vector_lanes,
)
from tir.schedule.strides import accesses, first_stride
from tir.targets.target import Target

MINOR_SHARE = 1 / 8  # a block that runs less often than this, beside the busiest, is no bottleneck


@dataclass(frozen=True)
class _Placed:
    """A block and the statements around it."""

    program: Program
    block: Block
    path: Path

    @property
    def loops(self) -> list[For]:
        return [loop for loop in self.path if isinstance(loop, For)]

    @cached_property
    def extents(self) -> dict[str, int]:
        """For each loop, a bound on its extent, or the assumed one if the sizes decide."""
        extents: dict[str, int] = {}
        ranges: dict[str, Interval] = {}
        for loop in self.loops:
            _, most = interval(loop.extent, ranges)
            extents[loop.var] = max(int(most), 0) if math.isfinite(most) else ASSUMED_EXTENT
            ranges[loop.var] = interval(loop.start, ranges)[0], interval(loop.stop - 1, ranges)[1]
        return extents

    def iterations(self, loops: Iterable[For]) -> int:
        return math.prod(self.extents[loop.var] for loop in loops)

    def repeating(self, loops: Iterable[For]) -> list[For]:
        return [loop for loop in loops if self.extents[loop.var] > 1]

    def loops_of_kind(self, *kinds: str) -> list[For]:
        return [loop for loop in self.loops if loop.kind in kinds]

    def loops_outside(self, loop: For) -> list[For]:
        return self.loops[: self.loops.index(loop)]

    @property
    def is_tensorized(self) -> bool:
        return any(loop.intrinsic for loop in self.loops)

    def moving_variable(self, loop: For) -> str:
        """The variable of the block's indices that goes up by one when a loop's does."""
        for unravel in self.path:
            if isinstance(unravel, Unravel) and unravel.pieces[-1] == loop.var:
                return unravel.vars[-1]
        return loop.var


def bottlenecks(program: Program, nest: Stmt, target: Target) -> list[str]:
    """A sentence for each thing that keeps a nest's busy blocks from the target's full speed."""
    blocks = [
        _Placed(program, stmt, path) for stmt, path in paths((nest,)) if isinstance(stmt, Block)
    ]
    most_runs = max(placed.iterations(placed.loops) for placed in blocks)
    judge = _on_gpu if target.is_gpu else _on_cpu
    found: list[str] = []
    for placed in blocks:
        if placed.iterations(placed.loops) > max(most_runs * MINOR_SHARE, 1):
            found += judge(placed, target)
    return list(dict.fromkeys(found))


def _on_cpu(placed: _Placed, cpu: Target) -> Iterator[str]:
    yield from _idle_cores(placed, cpu)
    if placed.is_tensorized:
        return
    name = placed.block.name
    vectorized = placed.loops_of_kind("vectorized")
    if not vectorized:
        yield f"no vectors for block {name}{_why_no_vectors(placed)}"
        rolled = [loop for loop in placed.repeating(placed.loops) if loop.kind != "unrolled"]
        if rolled:
            yield from _scattered_accesses(placed, rolled[-1])
        return

    loop, lanes = vectorized[-1], vector_lanes(cpu, placed.block.target.dtype)
    if placed.extents[loop.var] <= lanes // 2:
        yield f"short vectors: loop {loop.var} fills {placed.extents[loop.var]} of {lanes} lanes"
    yield from _scattered_accesses(placed, loop)
    roles = contraction_of(placed.block)
    if roles and roles.left and roles.right and not placed.loops_of_kind("unrolled"):
        yield f"no register tile: block {name} is a contraction, and no loop around it is unrolled"


def _idle_cores(placed: _Placed, cpu: Target) -> Iterator[str]:
    if cpu.threads == 1:
        return
    if parallel := placed.loops_of_kind("parallel"):
        if (count := placed.iterations(parallel)) < cpu.threads:
            yield f"few threads: it has work for {count} of the target's {cpu.threads}"
        if serial := placed.repeating(placed.loops_outside(parallel[0])):
            yield f"the threads wait for each other in every iteration of loop {serial[-1].var}"
        return
    enough = 2 * MULTIPLY_ADDS_PER_THREAD if contraction_of(placed.block) else WORK_FOR_THREADS
    large = [loop for loop in placed.repeating(placed.loops) if likely_work(loop) >= enough]
    if large:
        yield f"one thread{_why_serial(placed, large, 'parallel')}"
    else:
        yield "one thread: there is too little work to repay waking another"


def _why_no_vectors(placed: _Placed) -> str:
    """The end of a sentence. Vectors would run along the result, or along a reduction's terms."""
    result, *sources = accesses(placed.block)

    if touched(result.indices):
        return ": data decides which element it writes"

    def strides(loop: For, loads: list[Load]) -> list[Expr]:
        var, buffers = placed.moving_variable(loop), placed.program.buffers
        return [first_stride(buffers[load.buffer], load, var) for load in loads]

    def runs_along_memory(loop: For) -> bool:
        is_reduced = placed.block.reducer and placed.moving_variable(loop) not in variables(result)
        return 1 in strides(loop, sources if is_reduced else [result])

    def scattered_reads(loop: For) -> int:
        return sum(stride not in (0, 1) for stride in strides(loop, sources))

    along = list(filter(runs_along_memory, reversed(placed.repeating(placed.loops))))
    if not along:
        return f": none of its loops runs along a row of {result.buffer}"
    return _why_serial(placed, sorted(along, key=scattered_reads), "vectorized")


def _why_serial(placed: _Placed, loops: list[For], kind: str) -> str:
    """The end of a sentence: a loop that could be of this kind, or else why the first cannot."""
    reasons = []
    for loop in loops:
        try:
            with proof_budget(ScheduleError):
                reason = race(placed.program, loop, updates_commute=kind == "vectorized")
        except ScheduleError as too_hard:
            reason = str(too_hard)
        if reason is None:
            return f", though loop {loop.var} could be {kind}"
        reasons.append(reason)
    return f": {reasons[0]}"


def _on_gpu(placed: _Placed, gpu: Target) -> Iterator[str]:
    name = placed.block.name
    bound = [loop for loop in placed.loops if loop.axis]
    if not bound:
        yield f"one thread{_why_serial(placed, placed.repeating(placed.loops), 'bound')}"
        return

    if on_host := placed.repeating(placed.loops_outside(bound[0])):
        yield f"a launch for every iteration of loop {on_host[-1].var}"
    count = placed.iterations(placed.loops_of_kind(*BLOCK_AXES))
    if count <= gpu.multiprocessors // 2:
        yield f"a small grid: it has work for {count} of {gpu.multiprocessors} multiprocessors"
    if placed.is_tensorized:
        return
    if not any(loop.axis in THREAD_AXES for loop in bound):
        yield f"no loop around block {name} is bound to threads"
    for loop in placed.loops_of_kind("threadIdx.x"):
        # Neighbouring threads leave no gap if each takes a whole vector.
        yield from _scattered_accesses(
            placed, loop, placed.iterations(placed.loops_of_kind("vectorized"))
        )
    roles = contraction_of(placed.block)
    if roles and roles.left and roles.right:
        operands = (*roles.left_operands, *roles.right_operands)
        if all(load.dtype.is_half for load in operands):
            yield f"no tensor cores: block {name} is a contraction of 16-bit operands"


def _scattered_accesses(placed: _Placed, loop: For, dense_stride: int = 1) -> Iterator[str]:
    """The accesses that skip memory from one iteration of a loop to the next."""
    var, name = placed.moving_variable(loop), placed.block.name
    for position, load in enumerate(accesses(placed.block)):
        if _is_staged(placed.program, load.buffer):
            continue
        access = f"block {name} {'reads' if position else 'writes'} {load.buffer}"
        if var in variables(list(find(load.indices, Load))):
            yield f"indirect access: {access} at indices from data, along loop {loop.var}"
            continue
        stride = first_stride(placed.program.buffers[load.buffer], load, var)
        if not isinstance(stride, int) or abs(stride) > dense_stride:
            yield f"strided access: {access} with a stride of {stride} along loop {loop.var}"


def _is_staged(program: Program, buffer: str) -> bool:
    """Whether a buffer is one nest's own. Lowering shrinks it, so its shape says nothing."""
    return program.is_temporary(buffer) and len(holding(program, buffer)) == 1
