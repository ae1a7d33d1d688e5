"""Keeps values near where they are used: inlines elementwise blocks, and joins the nests that are
left.
"""

import itertools

from tir.analysis.contraction import contraction_of
from tir.ir.expr import Load, Op
from tir.ir.operators import MATH
from tir.ir.stmt import Block, For
from tir.ir.traversal import find
from tir.ir.tree import reads, touched, written
from tir.schedule.rules.steps import (
    blocks_in,
    handle,
    is_parallel,
    likely_extent,
    succeeds,
    untouched_nests,
)
from tir.schedule.rules.sums import sums_long_columns
from tir.schedule.schedule import Schedule

MOST_OPERATIONS = 200  # in a block that inlining makes
STRIP = (
    64  # rows over which a window rolls before it starts again, so that threads can share the rows
)


def inline_elementwise(sch: Schedule, recompute: bool) -> None:
    """With `recompute`, as suits a GPU, even a costly value is computed twice rather than
    stored.
    """
    free = set(
        blocks_in(
            [*untouched_nests(sch), *(stmt for stmt in sch.program.body if isinstance(stmt, Block))]
        )
    )
    for name in [name for name in blocks_in(sch.program.body) if name in free]:
        block = sch.get(name)
        if block.reducer or not sch.program.is_temporary(block.target.buffer):
            continue
        readers = [
            other
            for other in find(sch.program.body, Block)
            if block.target.buffer in touched(reads(other))
        ]
        uses = sum(
            len({load for load in reads(other) if load.buffer == block.target.buffer})
            for other in readers
        )
        operations = [
            node.name
            for node in find(block.value, Op)
            if not node.dtype.weak and node.name not in ("cast", "rounded")
        ]
        runs = likely_extent(sch, *sch.get_loops(name))
        is_repeated = any(
            likely_extent(sch, *sch.get_loops(other.name)) > 1.5 * runs or contraction_of(other)
            for other in readers
        )
        is_costly = any(one in (*MATH, "/", "//", "%", "**") for one in operations)
        is_worth_it = not is_repeated and uses <= (2 if recompute else 1) + 2 * (not is_costly)
        if operations and not is_repeated and uses > 1:
            is_worth_it = sch.sample_categorical(
                [False, True], default=is_worth_it, name=f"{name}.inline"
            )
        size = max((len(list(find(other.value, Op))) for other in readers), default=0) + uses * len(
            list(find(block.value, Op))
        )
        if (
            (is_worth_it or not operations)
            and size <= MOST_OPERATIONS
            and free >= {other.name for other in readers}
        ):
            with sch.attempt():
                sch.compute_inline(name)


def join_nests(sch: Schedule, windows: bool) -> None:
    """Merges the outer loops of nests that pass values on row by row.

    With `windows`, a stencil's producer rolls along.
    """
    at = 1
    while at < len(body := sch.program.body):
        first, second, free = body[at - 1], body[at], [id(nest) for nest in untouched_nests(sch)]
        is_pair = (
            id(first) in free and id(second) in free and bool(written(first) & touched(second))
        )
        assert not is_pair or (isinstance(first, For) and isinstance(second, For))
        is_pair = is_pair and not (windows and sums_long_columns(sch, first))
        if not (
            is_pair and (_merged(sch, first, second) or (windows and _rolled(sch, first, second)))
        ):  # type: ignore[arg-type]
            at += 1


def _merged(sch: Schedule, first: For, second: For) -> bool:
    if (first.start, first.stop) != (second.start, second.stop):
        return False
    trial, boundary = sch.copy(), len(first.body)
    with trial.attempt():
        merged = trial.merge(handle(first), handle(second))
        if is_parallel(trial, merged):
            vars(sch).update(vars(trial))
            for one, other in itertools.pairwise(sch.get(merged).body[boundary - 1 : boundary + 1]):
                if (
                    isinstance(one, For)
                    and isinstance(other, For)
                    and any(any(find(loop.body, For)) for loop in (one, other))
                ):
                    _merged(sch, one, other)
            return True
    return False


def _rolled(sch: Schedule, first: For, second: For) -> bool:
    producer, *others = find(first, Block)
    loads = {load for load in find(second, Load) if load.buffer == producer.target.buffer}
    if (
        others
        or len(loads) < 2
        or not any(find(second.body, For))
        or not is_parallel(sch, handle(second))
    ):
        return False

    def steps() -> None:
        strip = sch.sample_categorical(
            [16, 32, STRIP, 128, 256], default=STRIP, name=f"{producer.name}.strip"
        )
        _, rows = sch.split(handle(second), [None, strip])
        sch.compute_at(producer.name, rows)
        if len({load.indices[0] for load in loads}) > 1:
            sch.rolling_buffer(producer.target.buffer)

    return succeeds(sch, steps)
