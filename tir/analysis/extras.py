"""The lemma of padding: an extra execution is harmless if no real one sees its result, or if its
term is the identity.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tir.analysis.bounds import outside
from tir.analysis.fills import is_identity
from tir.analysis.flows import Flow, flows
from tir.analysis.formula import Formula, all_hold, holds, isl, named, relation
from tir.analysis.padding import fold
from tir.analysis.sites import Access, Model, Site, conflicts, sites
from tir.analysis.witness import Witness, caveat
from tir.ir.arith import is_affine
from tir.ir.expr import FALSE, TRUE, Expr, Load, Op, cast, is_const, select
from tir.ir.program import Program
from tir.ir.stmt import Block
from tir.ir.traversal import find, rewrite
from tir.ir.tree import substitute

Points = Any  # an isl.Set of one block's executions
Real = Mapping[
    str, Sequence[Expr]
]  # for each block that has extra executions, the tests on its loops that the real ones pass


def without_extras(program: Program, real: Real) -> Program:
    """The program's inits must be blocks."""

    def rule(block: Block) -> Block | None:
        return (
            replace(block, where=(*block.where, *real[block.name]))
            if real.get(block.name)
            else None
        )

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
        for flow in flows(
            program, write.buffer, is_observed=write.buffer in observed, updates_commute=True
        ):
            if flow.writer is not site:
                continue
            pairs = flow.pairs.intersect_range(extra)
            if flow.reader:
                pairs = pairs.intersect_domain(
                    _points(all_hold(real.get(flow.reader.name, ())), flow.reader.model)
                )
            if not (harmful := _changing(program, site, pairs.range(), frozenset())).is_empty():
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
        for access in site.model.accesses if real.get(site.name) else ():
            if not (unsafe := outside(access).subtract(all_hold(real[site.name]))).is_empty():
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
        for where, value in _constants(program, site, executions, pending):
            if is_identity(site.model.block, value):
                executions = executions.subtract(where)
    return executions


def _constants(
    program: Program, site: Site, executions: Points, pending: frozenset[str]
) -> list[tuple[Points, Expr]]:
    """The executions in which a block's value is one constant for all data.

    The `pending` blocks wait for this answer.
    """
    model, block = site.model, site.model.block
    if site.name in pending:
        return []

    def cases(value: Expr, where: Points, loads: Sequence[Access]) -> Iterator[tuple[Points, Expr]]:
        if where.is_empty():
            return
        tests = (
            node.args[0]
            for node in find(value, Op)
            if node.name == "select" and is_affine(node.args[0])
        )
        if is_const(value):
            yield where, value
        elif (test := next(tests, None)) is not None:
            for outcome in (TRUE, FALSE):
                part = where.intersect(_points(holds(test, outcome.value), model))
                yield from cases(_chosen(value, test, outcome), part, loads)
        elif loads:
            load = substitute(loads[0].load, block.bindings)
            if load in find(value, Load):
                for part, held in _contents(program, site, loads[0], where, pending | {site.name}):
                    yield from cases(fold(value, {load: held}), part, loads[1:])
                    where = where.subtract(part)
            yield from cases(value, where, loads[1:])

    value = fold(cast(substitute(block.value, block.bindings), block.target.dtype), {})
    reads = [access for access in model.accesses[:-1] if all(map(is_affine, access.indices))]
    return list(cases(value, executions, reads))


def _chosen(value: Expr, test: Expr, outcome: Expr) -> Expr:
    def rule(node: Op) -> Expr | None:
        return (
            select(outcome, *node.args[1:])
            if node.name == "select" and node.args[0] == test
            else None
        )

    return fold(rewrite(value, rule, Op), {})


def _contents(
    program: Program, site: Site, read: Access, where: Points, pending: frozenset[str]
) -> list[tuple[Points, Expr]]:
    """The executions in which a load gives a constant: the last write stored one, and no update
    since has changed it.
    """

    def sources(flow: Flow) -> Any:
        assert flow.writer is not None
        return flow.pairs.intersect(
            conflicts(read, flow.writer.model.accesses[-1])
        ).intersect_domain(where)

    found: list[tuple[Points, Expr]] = []
    written = [
        flow
        for flow in flows(program, read.buffer, updates_commute=True)
        if flow.reader is site and flow.writer
    ]
    for flow in written:
        assert flow.writer is not None
        if not flow.writer.model.block.reducer and flow.writer.model.accesses[-1].exact:
            pairs = sources(flow)
            for part, value in _constants(program, flow.writer, pairs.range(), pending):
                found.append((pairs.intersect_range(part).domain(), value))
    for flow in written if found else ():
        assert flow.writer is not None
        if flow.writer.model.block.reducer:
            pairs = sources(flow)
            changed = pairs.intersect_range(
                _changing(program, flow.writer, pairs.range(), pending)
            ).domain()
            found = [(part.subtract(changed), value) for part, value in found]
    return found
