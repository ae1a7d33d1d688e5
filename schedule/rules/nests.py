"""The loops around a block, and the blocks in a loop, as rules ask for them."""

import itertools
import math
from collections.abc import Iterable
from contextlib import AbstractContextManager

from tir.analysis.dataflow import is_private
from tir.analysis.limits import proof_budget
from tir.errors import ScheduleError
from tir.ir.expr import Expr, Var
from tir.ir.nodes import Stmt, per_node
from tir.ir.program import IndexMap
from tir.ir.stmt import Block, For, Unravel
from tir.ir.traversal import find, variables
from tir.ir.tree import holding, touched, written
from tir.schedule.estimates import likely
from tir.schedule.handles import LoopHandle
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses


def handle(loop: For) -> LoopHandle:
    return LoopHandle(loop.var, loop.id)


def as_function(size: Expr) -> IndexMap:
    """An expression of loops, as `loop_partition` takes it."""
    return IndexMap(tuple(sorted(variables(size))), (size,))


def blocks_in(root: object) -> list[str]:
    return [block.name for block in find(root, Block)]


@per_node
def is_unscheduled_nest(nest: Stmt) -> bool:
    """Whether no loop in an outermost statement has been told how to run."""
    are_serial = all(
        loop.kind == "serial" and loop.stages == 1 and not loop.intrinsic
        for loop in find(nest, For)
    )
    return are_serial and not any(find(nest, Unravel))


def is_unscheduled(sch: Schedule, block: str) -> bool:
    """Whether a block is still there, in an unscheduled nest."""
    nests = holding(sch.program, block)  # also those that use a buffer of that name
    return any(is_unscheduled_nest(nest) and block in blocks_in(nest) for nest in nests)


def is_innermost(loop: For) -> bool:
    return not any(find(loop.body, For))


def is_parallel(sch: Schedule, loop: LoopHandle) -> bool:
    """Whether a loop's iterations may run at the same time. The schedule stays as it is."""
    trial = sch.copy()
    with trial.attempt() as tried:
        trial.parallel(loop)
    return tried.refusal is None


def is_fixed(sch: Schedule, *loops: LoopHandle) -> bool:
    """Whether the extents of some loops are constants."""
    return all(isinstance(sch.get(loop).extent, int) for loop in loops)


def likely_extent(sch: Schedule, *loops: LoopHandle) -> int:
    """The iterations of some loops together."""
    return math.prod(likely(sch.get(loop).extent) for loop in loops)


def loops_by_axis(sch: Schedule, block: str) -> dict[str, LoopHandle]:
    """The loop of each axis that is just a loop."""
    loops = {Var(loop.name): loop for loop in sch.get_loops(block)}
    return {
        axis: loops[value]
        for axis, value in sch.get(block).bindings.items()
        if isinstance(value, Var) and value in loops
    }


def require_plain_loops(sch: Schedule, block: str) -> None:
    """Refuses a block unless each of its axes is a loop, and each of its loops an axis."""
    count = len(sch.get(block).axes)
    if len(loops_by_axis(sch, block)) != count or len(sch.get_loops(block)) != count:
        raise ScheduleError(f"the axes of block {block} are not plain loops")


def inner_loops(sch: Schedule, block: str, count: int) -> list[LoopHandle]:
    return sch.get_loops(block)[-count:]


def loops_inside(sch: Schedule, block: str, loop: LoopHandle) -> list[LoopHandle]:
    """The loops between one loop and a block."""
    loops = sch.get_loops(block)
    return loops[loops.index(loop) + 1 :]


def loops_outside(sch: Schedule, block: str, loop: LoopHandle) -> list[LoopHandle]:
    loops = sch.get_loops(block)
    return loops[: loops.index(loop)]


def own_loops(sch: Schedule, block: str) -> list[LoopHandle]:
    """The loops around a block that hold no other."""
    return [loop for loop in sch.get_loops(block) if blocks_in(sch.get(loop)) == [block]]


def loops_by_name(sch: Schedule, block: str) -> dict[str, LoopHandle]:
    return {loop.name: loop for loop in sch.get_loops(block)}


def isolate(sch: Schedule, block: str, outermost: LoopHandle | None = None) -> None:
    """Gives a block a nest of its own, or else loops of its own from `outermost` on."""
    if not (loops := sch.get_loops(block)):
        return
    depth = loops.index(outermost) if outermost else 0
    names = blocks_in(sch.get(loops[depth]))
    at = names.index(block)
    if at > 0:
        sch.fission(loops[depth], after=names[at - 1])
    if at < len(names) - 1:
        sch.fission(sch.get_loops(block)[depth], after=block)


def crossing_buffers(loop: For) -> set[str]:
    """Those that one statement of a loop writes and another uses."""
    pairs = itertools.permutations(loop.body, 2)
    return {name for one, other in pairs for name in written(one) & touched(other)}


def privatize_in(sch: Schedule, loop: LoopHandle, buffers: Iterable[str]) -> None:
    """Gives each iteration its own copy of those buffers that all of them use afresh."""
    for name in sorted(buffers):
        inside = sch.get(loop)
        stores = [block for block in find(inside, Block) if block.target.buffer == name]
        is_shared = any(loop.name not in variables(accesses(block)[0]) for block in stores)
        if is_shared and is_private(sch.program, name, inside.id):
            with sch.attempt():
                sch.privatize(name, loop)


def one_proof_budget(nest: For) -> AbstractContextManager[None]:
    """For all the steps on a nest, so that one too hard for isl costs its limit only once."""
    return proof_budget(ScheduleError, len(list(find(nest, For))), (nest,))
