"""Joins two nests, so that values pass from one to the other while they are in a cache."""

from tir.errors import ScheduleError
from tir.ir.stmt import For
from tir.schedule.rules.nests import handle, is_innermost, is_parallel
from tir.schedule.rules.sums import sums_long_columns
from tir.schedule.schedule import Schedule
from tir.targets.target import Target


def join_on_cpu(sch: Schedule, target: Target, pair: tuple[For, For]) -> None:
    if not sums_long_columns(sch, pair[0]):
        merge_loops(sch, target, pair)


def merge_loops(sch: Schedule, target: Target, pair: tuple[For, For]) -> None:
    """Merges two loops if the result can be parallel, and so on with those that then meet."""
    first, second = pair
    if (first.start, first.stop) != (second.start, second.stop):
        ranges = " and ".join(f"range({loop.start}, {loop.stop})" for loop in pair)
        raise ScheduleError(f"the two loops run over {ranges}")
    merged = sch.merge(handle(first), handle(second))
    if not is_parallel(sch, merged):
        raise ScheduleError(f"the merged loop {merged.name} would not be parallel")

    boundary = len(first.body)
    match sch.get(merged).body[boundary - 1 : boundary + 1]:
        case (For() as one, For() as other) if not (is_innermost(one) and is_innermost(other)):
            with sch.attempt("inner loops"):
                merge_loops(sch, target, (one, other))
