"""The proof for inlining.

A read of a temporary gives way to the expression that computed it, at the instance that it saw.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

from tir.analysis.flows import flows
from tir.analysis.formula import all_hold, equal, holds, named
from tir.analysis.origins import changed_span
from tir.analysis.rearrangement import reordering_fault
from tir.analysis.sites import conflicts, element_values, element_vars, runs_before, site_of, sites
from tir.analysis.witness import WORST, Witness, caveat
from tir.ir.arith import is_affine, simplify
from tir.ir.expr import Expr, Load, Var, all_of
from tir.ir.program import Program
from tir.ir.rounding import as_stored
from tir.ir.stmt import Block
from tir.ir.traversal import rewrite
from tir.ir.tree import block_named, reads, rewrite_holding, substitute, swap, touched

# For each reader, the producer's axes at the instance that it sees. They are written in the
# reader's own axes and in `element_vars`.
Instances: TypeAlias = Mapping[str, Mapping[str, Expr]]


def substituted(program: Program, producer: Block, instances: Instances) -> Program:
    """The program without a block, and with its value for each load of its result.

    The proof trusts this substitution.
    """
    buffer = producer.target.buffer
    stored = as_stored(producer.value, producer.target.dtype)

    def rule(reader: Block) -> Block | None:
        if reader.name not in instances:
            return None

        def value_of(load: Load) -> Expr | None:
            if load.buffer != buffer:
                return None
            at_instance = substitute(stored, instances[reader.name])
            return simplify(substitute(at_instance, element_values(load.indices)))

        return replace(
            reader,
            target=rewrite(reader.target, value_of, Load),
            value=rewrite(reader.value, value_of, Load),
            when=rewrite(reader.when, value_of, Load),
        )

    return rewrite_holding(swap(program, producer, ()), buffer, rule, Block)


def inlining_fault(
    before: Program, after: Program, producer: str, instances: Instances
) -> str | None:
    """None if `after` is `before` with a block inlined, and its inputs still have their values."""
    block, source = block_named(before, producer), site_of(before, producer)
    buffer = block.target.buffer
    if block.reducer or not before.is_temporary(buffer) or buffer in touched(reads(block)):
        return f"block {producer} is no plain store to a temporary."
    if not source.model.accesses[-1].exact:
        return f"which elements block {producer} writes is not known.{WORST}"
    expected = substituted(before, block, instances)
    _, changed = changed_span(before, expected)
    if buffer in touched([expected.body[at] for at in changed]):
        return f"something else would still use {buffer}."
    return (
        _wrong_instance(before, producer, instances)
        or stale_input(before, producer)
        or reordering_fault(expected, after, {})
    )


def _wrong_instance(program: Program, producer: str, instances: Instances) -> str | None:
    """A read that sees another instance of the producer than `instances` claims, in words."""
    source = site_of(program, producer)
    model, target = source.model, source.model.block.target
    axis_vars = dict(zip(model.block.bindings, map(Var, model.axis_vars), strict=True))
    indices = substitute(target.indices, axis_vars)
    writes_element = all_hold(equal(element_vars(len(indices)), indices))
    for flow in flows(program, target.buffer):
        if flow.reader is None or flow.writer is not source:
            continue
        reader, claimed = flow.reader.model, instances.get(flow.reader.block_name, {})
        if claimed.keys() != axis_vars.keys() or not all(map(is_affine, claimed.values())):
            return f"block {flow.reader.name} reads {target.buffer} too."
        values = [substitute(claimed[axis], reader.block.bindings) for axis in axis_vars]
        is_as_claimed = all_of(equal(model.axis_vars, values))
        seen = named(flow.pairs.apply_range(model.instances), reader.vars, model.axis_vars)
        wrong = seen.intersect(writes_element).intersect(holds(is_as_claimed, False))
        for read in flow.reader.accesses(target.buffer):
            wrong_reads = wrong.intersect(read.formula)
            if not wrong_reads.is_empty():
                witness = Witness(wrong_reads)
                return (
                    f"{witness.sizes()}{witness.execution(reader)} would compute another element"
                    f" for {witness.element(read)}."
                )
    return None


def stale_input(program: Program, producer: str) -> str | None:
    """A write to an input of `producer` between its execution and a read of that, in words."""
    source = site_of(program, producer)
    for flow in flows(program, source.model.block.target.buffer):
        if flow.writer is not source or flow.reader is None:
            continue
        for other in sites(program, *source.model.shapes):
            write = other.model.accesses[-1]
            for read in source.accesses(write.buffer):
                if read.kind != "read":
                    continue
                # Each of these relates the producer's executions to the other block's.
                overwrites = conflicts(read, write).intersect(runs_before(source, other))
                reader_follows = runs_before(other, flow.reader).reverse()
                precedes_use = flow.pairs.reverse().apply_range(reader_follows)
                between = overwrites.intersect(precedes_use)
                if not between.is_empty():
                    witness = Witness.of_pair(between, source.model, other.model)
                    return (
                        f"{witness.dependence(read, write)}, before block {flow.reader.name} would"
                        f" read it.{caveat(read, write)}"
                    )
    return None
