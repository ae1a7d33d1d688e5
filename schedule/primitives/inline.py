"""Primitives that remove a temporary by joining the blocks on its two sides."""

from dataclasses import replace

from tir.analysis.bounds import unproved_accesses
from tir.analysis.fills import block_facts
from tir.analysis.inlining import substituted
from tir.analysis.origins import Origin
from tir.analysis.regions import inverse, source_instance
from tir.analysis.sites import element_vars, site_of
from tir.errors import ScheduleError
from tir.ir.arith import simplify
from tir.ir.expr import Expr, Load
from tir.ir.program import Program
from tir.ir.stmt import Axis, Block, For
from tir.ir.traversal import find
from tir.ir.tree import block_named, holding, reads, substitute, swap, touched
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.nests import without_buffer
from tir.schedule.proposals import Inlined, Recomputed, Reordered, Uncopied


@primitive(Inlined)
def compute_inline(program: Program, block: Block) -> Proposing[None]:
    """Replaces each read of a temporary by the expression that computed it, the store's cast and
    rounding included.

    The block must be the only writer of a temporary, and no reduction. Refused if one of its inputs
    changes in between.

        T[i] = A[i] * 2; B[i] = T[i] + 1    =>    B[i] = tir.rounded(A[i] * 2) + 1
    """
    yield from _inlined(program, block)


def _inlined(program: Program, block: Block) -> Proposing[Program]:
    name = _sole_result(program, block)
    if block.reducer or name in touched(reads(block)):
        raise ScheduleError(
            f"block {block.name} builds on earlier values of {name}, so no one expression gives an"
            " element"
        )
    if not site_of(program, block.name).model.accesses[-1].exact or any(
        load.buffer == name for loads in unproved_accesses(program, name).values() for load in loads
    ):
        raise ScheduleError(
            f"which elements of {name} are used depends on data, so this assumes the worst"
        )
    if name in touched([(loop.start, loop.stop) for loop in find(holding(program, name), For)]):
        raise ScheduleError(f"the bounds of a loop read {name}")
    instances = {}
    for reader in find(holding(program, name), Block):
        if reader is block or name not in touched(reader):
            continue
        if (axes := source_instance(program, block, reader)) is None or name in touched(
            reader.where
        ):
            raise ScheduleError(
                f"which instance of block {block.name} a read in block {reader.name} sees is not a"
                " function of its axes"
            )
        instances[reader.name] = axes
    return (
        yield Inlined(
            without_buffer(substituted(program, block, instances), name), block.name, instances
        )
    )


@primitive(Recomputed, Inlined, Reordered, Uncopied)
def reverse_compute_inline(program: Program, block: Block) -> Proposing[None]:
    """Folds a block into the one that produces its input, which keeps its name and loops and now
    writes the block's buffer.

    The block must be the only reader of that temporary, at one index. Into a reduction, only a
    plain copy can be folded.
    """
    blocks = list(find(holding(program, *touched(block)), Block))
    inputs = {load.buffer for load in reads(block)} - {block.target.buffer}
    earlier = [other for other in blocks[: blocks.index(block)] if other.target.buffer in inputs]
    if not earlier or block.over:
        raise ScheduleError(
            f"block {block.name} is a reduction"
            if block.over
            else f"no earlier block writes what block {block.name} reads"
        )
    producer = next(
        (other for other in reversed(earlier) if program.is_temporary(other.target.buffer)),
        earlier[-1],
    )
    name = _sole_result(program, producer)
    if other := next(
        (one for one in blocks if one is not block and name in touched(reads(one))), None
    ):
        raise ScheduleError(f"block {other.name} reads {name} too")
    load, *more = dict.fromkeys(load for load in reads(block) if load.buffer == name)
    found = None if more else inverse(program, block, load.indices)
    if (
        found is None
        or not site_of(program, producer.name).model.accesses[-1].exact
        and not producer.over
    ):
        raise ScheduleError(
            f"block {block.name} does not read each element of {name} in just one instance; try"
            f" compute_inline({producer.name!r})"
        )
    axes, tests = (
        {axis: substitute(value, _at(producer.target)) for axis, value in found[0].items()},
        substitute(found[1], _at(producer.target)),
    )
    where = (
        *producer.where,
        *simplify(
            substitute((*tests, *(() if producer.reducer else producer.when)), producer.bindings)
        ),
    )

    if not producer.reducer:
        facts = block_facts(program, producer)
        where = (*producer.where, *(test for test in where if not facts.proves(test)))
        moved = replace(
            block,
            axes=tuple(
                Axis(axis, simplify(substitute(axes[axis], producer.bindings)))
                for axis in block.bindings
            ),
            where=where,
        )
        adjacent = yield Recomputed(swap(swap(program, producer, (producer, moved)), block, ()))
        joined = yield from _inlined(adjacent, producer)
        merged = block_named(joined, block.name)
        yield Reordered(
            swap(joined, merged, replace(merged, name=producer.name)),
            {producer.name: Origin(block.name)},
        )
        return

    is_copy = (
        block.value == load
        and block.target.dtype is load.dtype
        and not block.when
        and not touched(block.target.indices)
    )
    if not producer.over or not is_copy or block.reducer not in (None, producer.reducer):
        raise ScheduleError(
            f"block {producer.name} is a reduction, so only a plain copy of its result can join it;"
            " try reverse_compute_at"
        )
    for other in (
        blocks
    ):  # updates with two reducers count as ordered, and the proof would compare unlike things
        if other.target.buffer == block.target.buffer and other.reducer not in (
            None,
            producer.reducer,
        ):
            raise ScheduleError(
                f"block {other.name} updates {other.target.buffer} with another reducer; try"
                " reverse_compute_at"
            )
    merged = replace(
        producer,
        target=simplify(substitute(block.target, axes)),
        where=where,
        over=() if block.reducer else producer.over,
    )
    after = without_buffer(swap(swap(program, block, ()), producer, merged), name)
    yield Uncopied(after, {name: substitute(block.target, found[0])})


def _sole_result(program: Program, block: Block) -> str:
    name = block.target.buffer
    if not program.is_temporary(name):
        raise ScheduleError(f"{name} is an argument, so it must still be written")
    if (layout := program.buffers[name].layout) and layout.xla:
        raise ScheduleError(
            f"{name} has the layout {layout.xla}, which is a constraint, so it must still be stored"
        )
    if other := next(
        (
            one
            for one in find(holding(program, name), Block)
            if one is not block and one.target.buffer == name
        ),
        None,
    ):
        raise ScheduleError(f"block {other.name} writes {name} too")
    return name


def _at(load: Load) -> dict[str, Expr]:
    return dict(zip(element_vars(len(load.indices)), load.indices, strict=True))
