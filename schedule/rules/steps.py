"""What rules share: trying steps, and reading a block's loops."""

from collections.abc import Iterator
from contextlib import contextmanager

from tir.errors import ScheduleError
from tir.expr import Var
from tir.schedule.handles import LoopHandle
from tir.schedule.schedule import Schedule

ASSUMED_EXTENT = 1024  # of a symbolic loop


@contextmanager
def attempt(sch: Schedule) -> Iterator[None]:
    """Takes back all the steps inside if one of them is refused."""
    before = dict(vars(sch))
    try:
        yield
    except ScheduleError:
        vars(sch).update(before)


def loops_by_axis(sch: Schedule, block: str) -> dict[str, LoopHandle]:
    """The loop of each axis that is just a loop."""
    loops = {Var(loop.name): loop for loop in sch.get_loops(block)}
    return {axis: loops[value] for axis, value in sch.get(block).bindings.items() if isinstance(value, Var)}


def likely_extent(sch: Schedule, loop: LoopHandle) -> int:
    extent = sch.get(loop).extent
    return max(extent, 1) if isinstance(extent, int) else ASSUMED_EXTENT


def rounded_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def even_part(extent: int, most: int, multiple: int = 1, groups: int = 1) -> int:
    """The size, a `multiple` and about `most` at most, that cuts an extent into equal parts, as many for each of `groups`."""
    parts = rounded_up(-(-extent // max(most, multiple)), groups)
    return rounded_up(-(-extent // parts), multiple)
