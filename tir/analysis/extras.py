"""The lemma of padding.

An extra execution is harmless if no real one sees its result, or if its term is the identity.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from tir.analysis.bounds import outside
from tir.analysis.flows import flows
from tir.analysis.folding import fold, is_identity, selection_tests, with_outcome
from tir.analysis.formula import Formula, Relation, all_hold, holds, isl, named, relation
from tir.analysis.sites import Access, Model, Site, conflicts, sites
from tir.analysis.witness import Witness, caveat
from tir.ir.arith import is_affine
from tir.ir.expr import FALSE, TRUE, Expr, Load, cast, is_const
from tir.ir.program import Program
from tir.ir.stmt import Block
from tir.ir.traversal import find, rewrite
from tir.ir.tree import substitute

# For each block that has extra executions, the tests on its loops that the real ones pass.
Real: TypeAlias = Mapping[str, Sequence[Expr]]
Points: TypeAlias = Any  # an isl.Set of one block's executions
Constants: TypeAlias = list[tuple[Points, Expr]]  # executions, and the constant that they all give


def without_extras(program: Program, real: Real) -> Program:
    """The program with guards that leave only the real executions. Its inits must be blocks."""

    def rule(block: Block) -> Block | None:
        tests = real.get(block.name)
        return replace(block, where=(*block.where, *tests)) if tests else None

    return rewrite(program, rule, Block)


def harmful_extra(program: Program, real: Real, observed: Collection[str] = ()) -> str | None:
    """An extra execution that changes what a real one reads, in words.

    The caller reads the `observed` temporaries too.
    """
    for site in sites(program):
        if not real.get(site.name):
            continue
        model, write = site.model, site.model.accesses[-1]
        extra = _points(write.executions.subtract(all_hold(real[site.name])), model)
        is_observed = write.buffer in observed
        for flow in flows(program, write.buffer, is_observed=is_observed, updates_commute=True):
            if flow.writer is not site:
                continue
            pairs = flow.pairs.intersect_range(extra)
            if flow.reader:
                real_reads = _points(all_hold(real.get(flow.reader.name, ())), flow.reader.model)
                pairs = pairs.intersect_domain(real_reads)
            harmful = _changing(program, site, pairs.range(), frozenset())
            if not harmful.is_empty():
                witness = Witness(_formula(harmful, model))
                execution = f"{witness.sizes()}{witness.execution(model)}"
                return (
                    f"{execution} is extra, and may change {witness.element(write)}, which is"
                    f" real.{caveat(write)}"
                )
    return None


def unsafe_extra(program: Program, real: Real) -> str | None:
    """An access of an extra execution that is not surely in bounds, in words.

    A check at run time would fail the call.
    """
    for site in sites(program):
        if not real.get(site.name):
            continue
        for access in site.model.accesses:
            unsafe = outside(access).subtract(all_hold(real[site.name]))
            if not unsafe.is_empty():
                witness = Witness(unsafe)
                execution = f"{witness.sizes()}{witness.execution(site.model)}"
                return (
                    f"{execution} is extra, and `{access.load}` may be out of bounds"
                    f" there.{caveat(access)}"
                )
    return None


def _points(formula: Formula, model: Model) -> Points:
    return relation(formula, [], model.vars).range()


def _formula(points: Points, model: Model) -> Formula:
    return named(isl.Map.from_range(points), [], model.vars)


def _changing(program: Program, site: Site, executions: Points, pending: frozenset[str]) -> Points:
    """The executions, less those that are updates by the reducer's identity."""
    if site.model.block.reducer and not executions.is_empty():
        for where, value in _constant_values(program, site, executions, pending):
            if is_identity(site.model.block, value):
                executions = executions.subtract(where)
    return executions


def _constant_values(
    program: Program, site: Site, executions: Points, pending: frozenset[str]
) -> Constants:
    """The executions in which a block's value is one constant for all data.

    The values of the `pending` blocks wait for this answer, so they count as unknown.
    """
    model, block = site.model, site.model.block
    if site.name in pending:
        return []

    def cases(value: Expr, where: Points, reads: Sequence[Access]) -> Iterator[tuple[Points, Expr]]:
        """Splits first on each selection by indices, and then on what each of `reads` gets."""
        if where.is_empty():
            return
        test = next(filter(is_affine, selection_tests(value)), None)
        if is_const(value):
            yield where, value
        elif test is not None:
            for outcome in (TRUE, FALSE):
                part = where.intersect(_points(holds(test, outcome.value), model))
                yield from cases(fold(with_outcome(value, test, outcome), {}), part, reads)
        elif reads:
            read, *others = reads
            load = substitute(read.load, block.bindings)
            if load in find(value, Load):
                known = _constant_reads(program, site, read, where, pending | {site.name})
                for part, constant in known:
                    yield from cases(fold(value, {load: constant}), part, others)
                    where = where.subtract(part)
            yield from cases(value, where, others)

    stored = cast(substitute(block.value, block.bindings), block.target.dtype)
    affine_reads = [read for read in model.accesses[:-1] if all(map(is_affine, read.indices))]
    return list(cases(fold(stored, {}), executions, affine_reads))


def _constant_reads(
    program: Program, site: Site, read: Access, where: Points, pending: frozenset[str]
) -> Constants:
    """The executions in which a load gives a constant.

    The last write stored that constant, and no update since has changed it.
    """
    incoming = [
        (flow.writer, flow.pairs)
        for flow in flows(program, read.buffer, updates_commute=True)
        if flow.reader is site and flow.writer
    ]

    def of_this_read(writer: Site, pairs: Relation) -> Relation:
        same_element = conflicts(read, writer.model.accesses[-1])
        return pairs.intersect(same_element).intersect_domain(where)

    found: Constants = []
    for writer, pairs in incoming:
        if not writer.model.block.reducer and writer.model.accesses[-1].exact:
            stores = of_this_read(writer, pairs)
            for part, value in _constant_values(program, writer, stores.range(), pending):
                found.append((stores.intersect_range(part).domain(), value))
    if not found:
        return []
    for writer, pairs in incoming:
        if writer.model.block.reducer:
            updates = of_this_read(writer, pairs)
            changing = _changing(program, writer, updates.range(), pending)
            changed = updates.intersect_range(changing).domain()
            found = [(part.subtract(changed), value) for part, value in found]
    return found
