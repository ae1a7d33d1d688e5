"""The proof for inlining: a read of a temporary gives way to the expression that computed it, at
the instance that it saw.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

from tir.analysis.flows import flows
from tir.analysis.formula import all_hold, equal, holds, named
from tir.analysis.origins import changed_span
from tir.analysis.rearrangement import reordering_fault
from tir.analysis.sites import conflicts, element_vars, runs_before, site_of, sites
from tir.analysis.witness import WORST, Witness, caveat
from tir.ir.arith import is_affine, simplify
from tir.ir.expr import Expr, Load, Var, all_of, as_stored
from tir.ir.program import Program
from tir.ir.stmt import Block
from tir.ir.traversal import rewrite
from tir.ir.tree import block_named, reads, rewrite_holding, substitute, swap, touched

# For each reader, the producer's axes at the instance that it sees, written in its own axes and in
# `element_vars`.
Instances: TypeAlias = Mapping[str, Mapping[str, Expr]]


def substituted(program: Program, producer: Block, instances: Instances) -> Program:
    """The program without a block, and with its value for each load of its result.

    The proof trusts this substitution.
    """
    buffer, stored = producer.target.buffer, as_stored(producer.value, producer.target.dtype)

    def rule(reader: Block) -> Block | None:
        def value_of(load: Load) -> Expr | None:
            if load.buffer != buffer:
                return None
            element = dict(zip(element_vars(len(load.indices)), load.indices, strict=True))
            return simplify(substitute(substitute(stored, instances[reader.name]), element))

        if reader.name not in instances:
            return None
        target, value = (
            rewrite(reader.target, value_of, Load),
            rewrite(reader.value, value_of, Load),
        )
        return replace(
            reader, target=target, value=value, when=rewrite(reader.when, value_of, Load)
        )

    return rewrite_holding(swap(program, producer, ()), buffer, rule, Block)


def inlining_fault(
    before: Program, after: Program, producer: str, instances: Instances
) -> str | None:
    """None if `after` is `before` with a block inlined, and each expression sees the values there
    that the block saw.
    """
    block, source = block_named(before, producer), site_of(before, producer)
    buffer = block.target.buffer
    if block.reducer or not before.is_temporary(buffer) or buffer in touched(reads(block)):
        return f"block {producer} is no plain store to a temporary."
    if not source.model.accesses[-1].exact:
        return f"which elements block {producer} writes is not known.{WORST}"
    expected = substituted(before, block, instances)
    if buffer in touched(tuple(expected.body[at] for at in changed_span(before, expected)[1])):
        return f"something else would still use {buffer}."
    return (
        _wrong_instance(before, producer, instances)
        or stale_input(before, producer)
        or reordering_fault(expected, after, {})
    )


def _wrong_instance(program: Program, producer: str, instances: Instances) -> str | None:
    source = site_of(program, producer)
    model, target = source.model, source.model.block.target
    at_axes = {
        axis: Var(var) for axis, var in zip(model.block.bindings, model.axis_vars, strict=True)
    }
    written = all_hold(
        equal(element_vars(len(target.indices)), substitute(target.indices, at_axes))
    )
    for flow in flows(program, target.buffer):
        if flow.reader is None or flow.writer is not source:
            continue
        reader, claimed = flow.reader.model, instances.get(flow.reader.block_name, {})
        if claimed.keys() != at_axes.keys() or not all(map(is_affine, claimed.values())):
            return f"block {flow.reader.name} reads {target.buffer} too."
        values = [substitute(claimed[axis], reader.block.bindings) for axis in at_axes]
        seen = named(
            flow.pairs.apply_range(model.instances), reader.vars, model.axis_vars
        ).intersect(written)
        wrong = seen.intersect(holds(all_of(equal(model.axis_vars, values)), False))
        for read in flow.reader.accesses(target.buffer):
            if not (found := wrong.intersect(read.formula)).is_empty():
                witness = Witness(found)
                return (
                    f"{witness.sizes()}{witness.execution(reader)} would compute another element"
                    f" for {witness.element(read)}."
                )
    return None


def stale_input(program: Program, producer: str) -> str | None:
    """A write to an input of `producer` that falls between one of its executions and a read of that
    result.
    """
    source = site_of(program, producer)
    for flow in flows(program, source.model.block.target.buffer):
        if flow.writer is not source or flow.reader is None:
            continue
        for other in sites(program, *source.model.shapes):
            write = other.model.accesses[-1]
            for read in source.accesses(write.buffer):
                later = conflicts(read, write).intersect(runs_before(source, other))
                between = later.intersect(
                    flow.pairs.reverse().apply_range(runs_before(other, flow.reader).reverse())
                )
                if read.kind == "read" and not between.is_empty():
                    words = Witness.of_pair(between, source.model, other.model).dependence(
                        read, write
                    )
                    return (
                        f"{words}, before block {flow.reader.name} would read"
                        f" it.{caveat(read, write)}"
                    )
    return None
