"""Joins two nests, so that values pass from one to the other while they are in a cache."""

from tir.errors import ScheduleError
from tir.ir.expr import Load
from tir.ir.stmt import Block, For
from tir.ir.traversal import find
from tir.schedule.rules.nests import handle, is_innermost, is_parallel
from tir.schedule.rules.sums import sums_long_columns
from tir.schedule.schedule import Schedule
from tir.targets.target import Target

STRIP = 64  # rows over which a window rolls before it starts again, so that threads can share them


def join_on_cpu(sch: Schedule, target: Target, pair: tuple[For, For]) -> None:
    """Merges the outer loops, or else lets a stencil's producer roll along."""
    first, second = pair
    if sums_long_columns(sch, first):
        return
    with sch.attempt("merged loops") as merging:
        merge_loops(sch, target, pair)
    if merging.refusal and _is_stencil_of(first, second):
        with sch.attempt("rolling window"):
            _roll(sch, first, second)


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


def _window(producer: Block, consumer: For) -> set[Load]:
    return {load for load in find(consumer, Load) if load.buffer == producer.target.buffer}


def _is_stencil_of(first: For, second: For) -> bool:
    """Whether the second nest has rows, and reads several values of the first's only block."""
    producer, *others = find(first, Block)
    return not others and len(_window(producer, second)) > 1 and not is_innermost(second)


def _roll(sch: Schedule, first: For, second: For) -> None:
    (producer,) = find(first, Block)
    if not is_parallel(sch, handle(second)):
        raise ScheduleError(f"loop {second.var} is not parallel")
    strips = [16, 32, STRIP, 128, 256]
    strip = sch.sample_categorical(strips, default=STRIP, name=f"{producer.name}.strip")
    _, rows = sch.split(handle(second), [None, strip])
    sch.compute_at(producer.name, rows)
    rows_read = {load.indices[0] for load in _window(producer, second)}
    if len(rows_read) > 1:
        sch.rolling_buffer(producer.target.buffer)
