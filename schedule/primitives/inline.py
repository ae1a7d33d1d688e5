"""Primitives that remove a temporary by joining the blocks on its two sides."""

from dataclasses import replace
from typing import NamedTuple

from tir.analysis.bounds import unproved_accesses
from tir.analysis.branches import with_branches_merged
from tir.analysis.fills import block_facts, writers
from tir.analysis.inlining import substituted
from tir.analysis.origins import Origin
from tir.analysis.reassociation import written_out
from tir.analysis.regions import inverse, source_instance
from tir.analysis.sites import element_values, site_of
from tir.errors import ScheduleError
from tir.ir.arith import simplify
from tir.ir.expr import Expr, Load
from tir.ir.program import Program
from tir.ir.stmt import Axis, Block
from tir.ir.traversal import find
from tir.ir.tree import block_named, holding, reads, substitute, swap, touched
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.nests import read_by_bounds, without_buffer
from tir.schedule.primitives.stages import reads_own_target
from tir.schedule.proposals import (
    BranchesMerged,
    Inlined,
    Recomputed,
    Reordered,
    Uncopied,
    WrittenOut,
)


@primitive(Inlined, WrittenOut)
def compute_inline(program: Program, block: Block) -> Proposing[None]:
    """Replaces each read of a temporary by the expression that computed it.

    The store's cast and rounding are kept. The block must be the only writer of a temporary. A
    reduction may have 64 terms at most, in innermost loops of its own. Refused if one of its
    inputs changes in between.

        T[i] = A[i] * 2; B[i] = T[i] + 1    =>    B[i] = tir.rounded(A[i] * 2) + 1
    """
    if block.over:
        _removable_result(program, block)
        program = yield WrittenOut(written_out(program, block), block.name)
    yield _inlining(program, block_named(program, block.name))


@primitive(BranchesMerged)
def merge_branches(program: Program, block: Block) -> Proposing[None]:
    """Makes one store of a block and the next, if they store to one element under opposite tests.

    The tests may not read that element. It is then known which elements the block writes.

        if A[i] > 0: B[i] = 1
        else: B[i] = 2           =>    B[i] = 1 if A[i] > 0 else 2
    """
    yield BranchesMerged(with_branches_merged(program, block), block.name)


def _inlining(program: Program, block: Block) -> Inlined:
    name = _removable_result(program, block)
    if block.reducer or reads_own_target(block):
        raise ScheduleError(
            f"block {block.name} builds on earlier values of {name}, so no one expression gives an"
            " element"
        )
    if not _has_exact_write(program, block) or _has_unproved_access(program, name):
        raise ScheduleError(
            f"which elements of {name} are used depends on data, so this assumes the worst"
        )
    if name in read_by_bounds(holding(program, name)):
        raise ScheduleError(f"the bounds of a loop read {name}")
    instances = {}
    for reader in find(holding(program, name), Block):
        if reader is block or name not in touched(reader):
            continue
        instance = source_instance(program, block, reader)
        if instance is None or name in touched(reader.where):
            raise ScheduleError(
                f"which instance of block {block.name} a read in block {reader.name} sees is not a"
                " function of its axes"
            )
        instances[reader.name] = instance
    inlined = without_buffer(substituted(program, block, instances), name)
    return Inlined(inlined, block.name, instances)


def _removable_result(program: Program, block: Block) -> str:
    """The buffer that a block writes, which must be a temporary that no other block writes."""
    name = block.target.buffer
    if not program.is_temporary(name):
        raise ScheduleError(f"{name} is an argument, so it must still be written")
    layout = program.buffers[name].layout
    if layout and layout.xla:
        raise ScheduleError(
            f"{name} has the layout {layout.xla}, which is a constraint, so it must still be stored"
        )
    for other in writers(program, name):
        if other is not block:
            raise ScheduleError(f"block {other.name} writes {name} too")
    return name


def _has_exact_write(program: Program, block: Block) -> bool:
    return site_of(program, block.name).model.accesses[-1].exact


def _has_unproved_access(program: Program, buffer: str) -> bool:
    by_block = unproved_accesses(program, buffer)
    return any(load.buffer == buffer for loads in by_block.values() for load in loads)


class _SoleRead(NamedTuple):
    """A consumer's one read of a temporary, which sees each element in at most one instance."""

    load: Load
    instance: dict[str, Expr]  # the consumer's axes there, in terms of `element_vars`
    tests: tuple[Expr, ...]  # under which there is such an instance, in the same terms


@primitive(Recomputed, Inlined, Reordered, Uncopied)
def reverse_compute_inline(program: Program, block: Block) -> Proposing[None]:
    """Folds a block into the one that produces its input.

    The producer keeps its name and its loops, and now writes the block's buffer. The block must be
    the only reader of that temporary, at one index. Only a plain copy folds into a reduction.

        for i in range(8): T[i] = A[i] * 2
        for j in range(8): B[j] = T[j] + 1
            =>  for i in range(8): B[i] = tir.rounded(A[i] * 2) + 1
    """
    nearby = list(find(holding(program, *touched(block)), Block))
    producer = _producer_of(program, block, nearby)
    name = _removable_result(program, producer)
    for other in nearby:
        if other is not block and name in touched(reads(other)):
            raise ScheduleError(f"block {other.name} reads {name} too")
    read = _sole_read(program, block, producer)
    if producer.reducer:
        _require_plain_copy(block, producer, read.load, nearby)
        yield _folded_into_reduction(program, block, producer, read)
    else:
        yield from _folded_into_store(program, block, producer, read)


def _producer_of(program: Program, consumer: Block, nearby: list[Block]) -> Block:
    """The last earlier block that writes one of a block's inputs, of a temporary if any does."""
    if consumer.over:
        raise ScheduleError(f"block {consumer.name} is a reduction")
    inputs = touched(reads(consumer)) - {consumer.target.buffer}
    earlier = [other for other in nearby[: nearby.index(consumer)] if other.target.buffer in inputs]
    if not earlier:
        raise ScheduleError(f"no earlier block writes what block {consumer.name} reads")
    of_temporaries = [other for other in earlier if program.is_temporary(other.target.buffer)]
    return (of_temporaries or earlier)[-1]


def _sole_read(program: Program, consumer: Block, producer: Block) -> _SoleRead:
    name = producer.target.buffer
    load, *others = dict.fromkeys(load for load in reads(consumer) if load.buffer == name)
    solved = None if others else inverse(program, consumer, load.indices)
    if solved is None or not (producer.over or _has_exact_write(program, producer)):
        raise ScheduleError(
            f"block {consumer.name} does not read each element of {name} in just one instance; try"
            f" compute_inline({producer.name!r})"
        )
    return _SoleRead(load, *solved)


def _folded_into_store(
    program: Program, consumer: Block, producer: Block, read: _SoleRead
) -> Proposing[None]:
    """The consumer moves next to the producer, which is inlined into it and gives it its name."""
    element = element_values(producer.target.indices)

    def in_loops(of_element: Expr) -> Expr:
        return simplify(substitute(substitute(of_element, element), producer.bindings))

    axes = tuple(Axis(axis, in_loops(read.instance[axis])) for axis in consumer.bindings)
    facts = block_facts(program, producer)
    tests = [*producer.where, *map(in_loops, (*read.tests, *producer.when))]
    where = (*producer.where, *(test for test in tests if not facts.proves(test)))
    moved = replace(consumer, axes=axes, where=where)
    program = yield Recomputed(swap(swap(program, producer, (producer, moved)), consumer, ()))

    program = yield _inlining(program, producer)
    joined = block_named(program, consumer.name)
    renamed = swap(program, joined, replace(joined, name=producer.name))
    yield Reordered(renamed, {producer.name: Origin(consumer.name)})


def _require_plain_copy(consumer: Block, reduction: Block, load: Load, nearby: list[Block]) -> None:
    keeps_value = consumer.value == load and consumer.target.dtype is load.dtype
    is_copy = keeps_value and not consumer.when and not touched(consumer.target.indices)
    if not reduction.over or not is_copy or consumer.reducer not in (None, reduction.reducer):
        raise ScheduleError(
            f"block {reduction.name} is a reduction, so only a plain copy of its result can join"
            " it; try reverse_compute_at"
        )
    # Updates with two reducers do not commute, and the proof compares the updates as sets.
    for other in nearby:
        shares_target = other.target.buffer == consumer.target.buffer
        if shares_target and other.reducer not in (None, reduction.reducer):
            raise ScheduleError(
                f"block {other.name} updates {other.target.buffer} with another reducer; try"
                " reverse_compute_at"
            )


def _folded_into_reduction(
    program: Program, copy: Block, reduction: Block, read: _SoleRead
) -> Uncopied:
    """The reduction accumulates in the copy's target. If the copy is an update, it has no init."""
    element = element_values(reduction.target.indices)
    meaning = substitute(copy.target, read.instance)
    tests = simplify(substitute(substitute(read.tests, element), reduction.bindings))
    joined = replace(
        reduction,
        target=simplify(substitute(meaning, element)),
        where=(*reduction.where, *tests),
        over=() if copy.reducer else reduction.over,
    )
    program = swap(swap(program, copy, ()), reduction, joined)
    name = reduction.target.buffer
    return Uncopied(without_buffer(program, name), {name: meaning})
