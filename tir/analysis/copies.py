"""The proof for a step that adds copies: with each new buffer read as what it stands for, nothing
has changed.

It has three parts. The old blocks run as before and store the same. Each new block only passes an
element on. And each read, followed back through those, gets its value from the same executions as
before.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from tir.analysis.dataflow import Sources, add_source, describe_source, differing_sources, party
from tir.analysis.extras import Real, harmful_extra, unsafe_extra, without_extras
from tir.analysis.facts import Facts
from tir.analysis.fills import is_identity
from tir.analysis.flows import Flow, flows
from tir.analysis.formula import Formula, Relation, holds, relation
from tir.analysis.origins import Origins, Pairing, changed_executions, paired
from tir.analysis.rearrangement import disturbed_buffers
from tir.analysis.sites import Site, element_vars, sites
from tir.analysis.statements import changed_statement, same_value
from tir.analysis.witness import WORST, caveat
from tir.ir.arith import is_affine, simplify
from tir.ir.expr import Expr, Load, Op, cast, dtype_of, is_const
from tir.ir.program import Program
from tir.ir.traversal import rewrite
from tir.ir.tree import substitute, touched

# For each new buffer, what its element at `element_vars` stands for, in terms of the old buffers.
Meanings: TypeAlias = Mapping[str, Expr]


def copying_fault(
    plain: Program,
    copied: Program,
    meanings: Meanings,
    origins: Origins,
    observed: Collection[str] = (),
    is_new: bool = True,
) -> str | None:
    """None if two programs, whose inits are blocks, leave the same values in the arguments and the
    `observed` buffers.

    The blocks of `copied` may have extra executions, if those are harmless. It `is_new` unless the
    step removes the copies.
    """
    for name, meaning in meanings.items():
        if (
            name in plain.buffers
            or dtype_of(meaning) is not copied.buffers[name].dtype
            or touched(meaning) & meanings.keys()
        ):
            return f"{name} cannot stand for `{meaning}`."
    real = _real_executions(paired(sites(plain), sites(copied), origins)[0])
    if real:
        if fault := (unsafe_extra(copied, real) if is_new else None) or harmful_extra(
            copied, real, observed
        ):
            return fault
        copied = without_extras(copied, real)

    pairings, strangers = paired(sites(plain), sites(copied), origins)
    copies = _Copies(copied, meanings, strangers, observed)
    if fault := changed_executions(sites(plain), pairings) or copies.fault(pairings):
        return fault
    for one in pairings:
        is_partial = one.new.model.block.target.buffer in copies.partial
        if fault := changed_statement(one, copies.in_old_buffers, is_partial):
            return fault

    written = {site.model.block.target.buffer for site in (*sites(plain), *sites(copied))}
    moved = disturbed_buffers(pairings) | {name for site in strangers for name in site.model.shapes}
    buffers = sorted(moved & (written | touched(list(meanings.values())) | meanings.keys()))
    expected: Sources = {}
    for buffer in filter(plain.buffers.__contains__, buffers):
        for flow in flows(plain, buffer, is_observed=buffer in observed):
            add_source(
                expected, (party(flow.reader, buffer), party(flow.writer, buffer)), flow.pairs
            )
    old = {site.name: site for site in sites(plain)}
    for is_lost, (reader, writer), wrong in differing_sources(
        expected, copies.sources(buffers, pairings)
    ):
        if writer in copies.blocks:
            return (
                f"{reader.strip('()')} would get a constant from block {writer} in place of a real"
                " element."
            )
        wrong = wrong.apply_range(old[writer].model.instances) if writer in old else wrong
        words = describe_source(wrong, old.get(reader), old.get(writer), (reader, writer), is_lost)
        return words + caveat(*(access for site in sites(copied) for access in site.model.accesses))
    return None


def _real_executions(pairings: Sequence[Pairing]) -> Real:
    real = {}
    for one in pairings:
        if one.is_unchanged:
            continue
        tests = [
            test
            for test in one.in_new_loops(one.old.model.conditions)
            if test not in one.new.model.conditions
        ]
        if tests := [
            test
            for test in tests
            if is_affine(test) and not Facts(one.new.model.domain).proves(test)
        ]:
            real[one.new.name] = tests
    return real


class _Copies:
    """The blocks that have no origin. Each must pass elements on, or store a constant."""

    def __init__(
        self,
        program: Program,
        meanings: Meanings,
        blocks: Sequence[Site],
        observed: Collection[str],
    ) -> None:
        self.program, self.meanings, self.observed = program, meanings, observed
        self.blocks = {site.name: site for site in blocks}
        self.fills: dict[
            str, Formula
        ] = {}  # the executions of a copy that store a constant in place of an element
        # A partial buffer starts at the identity, takes some of a reduction's terms, and is
        # combined into the real target.
        self.partial = {
            site.model.block.value.buffer: site
            for site in blocks
            if site.model.block.reducer and isinstance(site.model.block.value, Load)
        }

    def in_old_buffers(self, expr: Expr) -> Expr:
        def rule(load: Load) -> Expr | None:
            if load.buffer not in self.meanings:
                return None
            return substitute(
                self.meanings[load.buffer],
                dict(zip(element_vars(len(load.indices)), load.indices, strict=True)),
            )

        return rewrite(expr, rule, Load)

    def fault(self, pairings: Sequence[Pairing]) -> str | None:
        faults = [
            *map(self._copy_fault, self.blocks.values()),
            *(self._partial_fault(name, pairings) for name in self.partial),
        ]
        return next(filter(None, faults), None)

    def _copy_fault(self, site: Site) -> str | None:
        block, facts = site.model.block, Facts(site.model.domain)
        if not all(access.exact for access in site.model.accesses) or block.when:
            return f"which elements block {site.name} copies is not known.{WORST}"
        target, value = (
            simplify(substitute(self.in_old_buffers(one), block.bindings))
            for one in (block.target, block.value)
        )
        if block.target.buffer in self.partial:
            combining = self.partial[block.target.buffer].model.block
            is_start = (
                is_const(value)
                and not block.reducer
                and is_identity(combining, cast(value, block.target.dtype))
            )
            return (
                None if is_start else f"block {site.name} would start partial results at `{value}`."
            )
        if block.reducer and not (
            isinstance(block.value, Load) and self.partial.get(block.value.buffer) is site
        ):
            return f"block {site.name} would combine `{block.value}` into {block.target.buffer}."
        match value:
            case _ if same_value(facts, target, value):
                return None
            case _ if is_const(value):
                self.fills[site.name] = site.model.domain
                return None
            case Op("select", (test, inside, fill)) if is_affine(test) and is_const(fill):
                if same_value(facts.given([test]), target, inside):
                    self.fills[site.name] = site.model.domain.intersect(holds(test, False))
                    return None
        return (
            f"block {site.name} would put `{value}` in the place of `{target}`."
            if facts.allow(())
            else None
        )

    def _partial_fault(self, buffer: str, pairings: Sequence[Pairing]) -> str | None:
        combining = self.partial[buffer]
        if buffer not in self.meanings:
            return f"block {combining.name} would combine {buffer} into its target."
        for one in pairings:
            if (
                one.new.model.block.target.buffer == buffer
                and one.old.model.block.reducer != combining.model.block.reducer
            ):
                return (
                    f"block {combining.name} does not combine the results of block {one.new.name}"
                    " as that did its terms."
                )
        for flow in flows(self.program, buffer):
            if flow.reader is not combining:
                return f"only block {combining.name} may read the partial results in {buffer}."
            if not flow.pairs.is_injective():
                return (
                    f"block {combining.name} would take one of the partial results in {buffer}"
                    " twice."
                )
        return None

    def sources(self, buffers: Collection[str], pairings: Sequence[Pairing]) -> Sources:
        """For the old blocks' reads and the caller's, the old executions whose values arrive
        there.
        """
        by_reader: dict[str, list[Flow]] = {}
        for buffer in buffers:
            for flow in flows(self.program, buffer, is_observed=buffer in self.observed):
                by_reader.setdefault(party(flow.reader, buffer), []).append(flow)
        origin = {one.new.name: one for one in pairings}

        def traced(reader: str, through: frozenset[str]) -> Sources:
            found: Sources = {}
            for flow in by_reader.get(reader, ()):
                writer, pairs = party(flow.writer, flow.buffer), flow.pairs
                if writer in origin:
                    add_source(
                        found,
                        (reader, origin[writer].old.name),
                        _to_old_writer(pairs, origin[writer]),
                    )
                elif writer not in self.blocks or writer in through:
                    add_source(found, (reader, writer), pairs)
                else:
                    if writer in self.fills:
                        filled = relation(
                            self.fills[writer], [], self.blocks[writer].model.vars
                        ).range()
                        add_source(found, (reader, writer), pairs.intersect_range(filled))
                    for (_, source), further in traced(writer, through | {writer}).items():
                        add_source(found, (reader, source), pairs.apply_range(further))
            return found

        result: Sources = {}
        for reader in (name for name in by_reader if name not in self.blocks):
            for (_, writer), pairs in traced(reader, frozenset()).items():
                if reader in origin and not _has_same_vars(origin[reader]):
                    pairs = pairs.apply_domain(origin[reader].to_old)
                add_source(
                    result, (origin[reader].old.name if reader in origin else reader, writer), pairs
                )
        return result


def _has_same_vars(pairing: Pairing) -> bool:
    return not pairing.loops and pairing.old.model.vars == pairing.new.model.vars


def _to_old_writer(pairs: Relation, writer: Pairing) -> Relation:
    """A store of a partial result also runs where the origin's guard fails.

    It stores the identity there, which is no source.
    """
    old = writer.old.model
    found = pairs if _has_same_vars(writer) else pairs.apply_range(writer.to_old)
    if old.block.when and not writer.new.model.block.when:
        found = found.intersect_range(relation(old.accesses[-1].executions, [], old.vars).range())
    return found
