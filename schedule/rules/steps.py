"""What rules share: trying steps, and reading loops."""

import math
from collections.abc import Callable

from tir.ir.arith import stride
from tir.ir.expr import Load, Var
from tir.ir.stmt import Block, For, Unravel
from tir.ir.traversal import find, variables
from tir.ir.tree import substitute
from tir.schedule.handles import LoopHandle
from tir.schedule.schedule import Schedule

ASSUMED_EXTENT = 1024  # of a symbolic loop


def succeeds(sch: Schedule, steps: Callable[[], object]) -> bool:
    with sch.attempt():
        steps()
        return True
    return False


def is_parallel(sch: Schedule, loop: LoopHandle) -> bool:
    return succeeds(trial := sch.copy(), lambda: trial.parallel(loop))


def handle(loop: For) -> LoopHandle:
    return LoopHandle(loop.var, loop.id)


def blocks_in(root: object) -> list[str]:
    return [block.name for block in find(root, Block)]


def untouched_nests(sch: Schedule) -> list[For]:
    """The outermost loops in which no loop has been told how to run."""
    nests = [
        stmt for stmt in sch.program.body if isinstance(stmt, For) and not any(find(stmt, Unravel))
    ]
    return [
        nest
        for nest in nests
        if all(
            loop.kind == "serial" and loop.stages == 1 and not loop.intrinsic
            for loop in find(nest, For)
        )
    ]


def loops_by_axis(sch: Schedule, block: str) -> dict[str, LoopHandle]:
    """The loop of each axis that is just a loop."""
    loops = {Var(loop.name): loop for loop in sch.get_loops(block)}
    return {
        axis: loops[value]
        for axis, value in sch.get(block).bindings.items()
        if isinstance(value, Var) and value in loops
    }


def inner_loops(sch: Schedule, block: str, count: int) -> list[LoopHandle]:
    return sch.get_loops(block)[-count:]


def isolate(sch: Schedule, block: str) -> None:
    """Gives a block a nest of its own."""
    if not sch.get_loops(block):
        return
    names = blocks_in(sch.get(sch.get_loops(block)[0]))
    at = names.index(block)
    for after in (*names[at - 1 : at], *names[at:-1][:1]):
        sch.fission(sch.get_loops(block)[0], after=after)


def runs_along(load: Load, name: str | None) -> bool:
    """Whether successive values of a variable give neighbouring elements."""
    return (
        bool(name and load.indices)
        and name not in variables(load.indices[:-1])
        and stride(load.indices[-1], name or "") == 1
    )


def accesses(block: Block) -> list[Load]:
    """In terms of the loops, the target first."""
    return list(find(substitute((block.target, block.value, block.when), block.bindings), Load))


def likely(extent: object) -> int:
    return max(extent, 1) if isinstance(extent, int) else ASSUMED_EXTENT


def likely_extent(sch: Schedule, *loops: LoopHandle) -> int:
    """The iterations of some loops together."""
    return math.prod(likely(sch.get(loop).extent) for loop in loops)


def likely_work(stmt: object) -> int:
    """How many times blocks run in a statement."""
    return likely(stmt.extent) * sum(map(likely_work, stmt.body)) if isinstance(stmt, For) else 1


def rounded_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def even_part(extent: int, most: int, multiple: int = 1, groups: int = 1) -> int:
    """The size, a `multiple` and about `most` at most, that cuts an extent into equal parts, as
    many for each of `groups`.
    """
    parts = rounded_up(-(-extent // max(most, multiple)), groups)
    return rounded_up(-(-extent // parts), multiple)
