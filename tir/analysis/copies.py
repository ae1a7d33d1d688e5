"""The proof for a step that adds copies.

With each new buffer read as what it stands for, nothing has changed. That has three parts:

1. The old blocks run as before, and store the same.
2. Each new block only passes an element on, or stores a constant.
3. Each read, followed back through those, gets its value from the same executions as before.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from tir.analysis.dataflow import Sources, add_source, describe_source, differing_sources, party
from tir.analysis.executions import changed_executions
from tir.analysis.extras import Real, harmful_extra, unsafe_extra, without_extras
from tir.analysis.facts import Facts
from tir.analysis.flows import Flow, flows
from tir.analysis.folding import is_identity
from tir.analysis.formula import Formula, Relation, holds, relation
from tir.analysis.origins import Origins, Pairing, paired
from tir.analysis.rearrangement import disturbed_buffers
from tir.analysis.sites import Site, conflicts, element_values, runs_before, sites
from tir.analysis.statements import changed_statement, same_value
from tir.analysis.witness import WORST, caveat
from tir.ir.arith import is_affine, simplify
from tir.ir.expr import Expr, Load, Op, cast, dtype_of, is_const
from tir.ir.program import Program
from tir.ir.traversal import rewrite, variables
from tir.ir.tree import substitute, touched

# For each new buffer, what its element at `element_vars` stands for, in terms of the old buffers
# and of the loops that are around all the changes.
Meanings: TypeAlias = Mapping[str, Expr]
COPY = " (copy)"  # marks a source that is a new block, as that may have taken an old one's name


def copying_fault(
    plain: Program,
    copied: Program,
    meanings: Meanings,
    origins: Origins,
    observed: Collection[str] = (),
    is_new: bool = True,
) -> str | None:
    """None if two programs leave the same values in the arguments and the `observed` buffers.

    Their inits must be blocks. The blocks of `copied` may have extra executions, if those are
    harmless. `is_new` says that `copied` is the program after the step, and not the one before.
    """
    inner_loops = {var for site in sites(copied) for var in site.model.vars}
    for name, meaning in meanings.items():
        if (
            name in plain.buffers
            or variables(meaning) & inner_loops
            or dtype_of(meaning) is not copied.buffers[name].dtype
            or touched(meaning) & meanings.keys()
        ):
            return f"{name} cannot stand for `{meaning}`."

    pairings, _ = paired(sites(plain), sites(copied), origins)
    if real := _real_executions(pairings):
        if is_new and (fault := unsafe_extra(copied, real)):
            return fault
        if fault := harmful_extra(copied, real, observed):
            return fault
        copied = without_extras(copied, real)

    pairings, new_blocks = paired(sites(plain), sites(copied), origins)
    copies = _Copies(copied, meanings, new_blocks, observed)
    if fault := changed_executions(sites(plain), pairings) or copies.fault(pairings):
        return fault
    for pairing in pairings:
        is_partial = pairing.new.model.block.target.buffer in copies.combiners
        if fault := changed_statement(pairing, copies.in_old_buffers, is_partial):
            return fault
    return _changed_source(plain, copies, pairings)


def _real_executions(pairings: Sequence[Pairing]) -> Real:
    """For each block, the old bounds and guards that its new executions may fail."""
    real = {}
    for pairing in pairings:
        if pairing.is_unchanged:
            continue
        new = pairing.new.model
        tests = [
            test
            for test in pairing.in_new_loops(pairing.old.model.conditions)
            if test not in new.conditions and is_affine(test) and not Facts(new.domain).proves(test)
        ]
        if tests:
            real[pairing.new.name] = tests
    return real


def _changed_source(plain: Program, copies: _Copies, pairings: Sequence[Pairing]) -> str | None:
    """A read that would get its value from another execution, in words."""
    old_sites, new_sites = sites(plain), sites(copies.program)
    written = {site.model.block.target.buffer for site in (*old_sites, *new_sites)}
    copied = touched(list(copies.meanings.values())) | copies.meanings.keys()
    used_by_copies = {name for site in copies.blocks.values() for name in site.model.shapes}
    buffers = sorted((disturbed_buffers(pairings) | used_by_copies) & (written | copied))

    expected: Sources = {}
    for buffer in buffers:
        if buffer in plain.buffers:
            for flow in flows(plain, buffer, is_observed=buffer in copies.observed):
                parties = party(flow.reader, buffer), party(flow.writer, buffer)
                add_source(expected, parties, flow.pairs)

    old = {site.name: site for site in old_sites}
    actual = copies.sources(buffers, pairings)
    for is_lost, (reader, writer), wrong in differing_sources(expected, actual):
        if writer.endswith(COPY):
            return (
                f"{reader.strip('()')} would get a constant from block {writer.removesuffix(COPY)}"
                " in place of a real element."
            )
        if writer in old:
            wrong = wrong.apply_range(old[writer].model.instances)
        words = describe_source(wrong, old.get(reader), old.get(writer), (reader, writer), is_lost)
        return words + caveat(*(access for site in new_sites for access in site.model.accesses))
    return None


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
        # For each copy, the executions that store a constant in place of an element. `fault` finds
        # them, and `sources` needs them.
        self.fills: dict[str, Formula] = {}
        # A buffer of partial results starts at the identity, and takes some of a reduction's terms.
        # For each, this has the block that combines it into the real target.
        self.combiners = {
            site.model.block.value.buffer: site
            for site in blocks
            if site.model.block.reducer and isinstance(site.model.block.value, Load)
        }

    def in_old_buffers(self, expr: Expr) -> Expr:
        """An expression with each element of a new buffer replaced by what it stands for."""

        def rule(load: Load) -> Expr | None:
            if load.buffer not in self.meanings:
                return None
            return substitute(self.meanings[load.buffer], element_values(load.indices))

        return rewrite(expr, rule, Load)

    def fault(self, pairings: Sequence[Pairing]) -> str | None:
        for site in self.blocks.values():
            if fault := self._copy_fault(site):
                return fault
        for buffer in self.combiners:
            if fault := self._partial_fault(buffer, pairings):
                return fault
        return None

    def _copy_fault(self, site: Site) -> str | None:
        block, facts = site.model.block, Facts(site.model.domain)
        if not all(access.exact for access in site.model.accesses) or block.when:
            return f"which elements block {site.name} copies is not known.{WORST}"
        target = simplify(self.in_old_buffers(substitute(block.target, block.bindings)))
        value = simplify(self.in_old_buffers(substitute(block.value, block.bindings)))

        if block.target.buffer in self.combiners:
            combiner = self.combiners[block.target.buffer].model.block
            if is_const(value) and not block.reducer:
                if is_identity(combiner, cast(value, block.target.dtype)):
                    return None
            return f"block {site.name} would start partial results at `{value}`."
        if block.reducer and site not in self.combiners.values():
            return f"block {site.name} would combine `{block.value}` into {block.target.buffer}."

        if same_value(facts, target, value):
            return None
        if is_const(value):
            self.fills[site.name] = site.model.domain
            return None
        match value:
            case Op("select", (test, inside, fill)) if is_affine(test) and is_const(fill):
                if same_value(facts.given([test]), target, inside):
                    self.fills[site.name] = site.model.domain.intersect(holds(test, False))
                    return None
        if site.model.domain.is_empty():
            return None
        return f"block {site.name} would put `{value}` in the place of `{target}`."

    def _partial_fault(self, buffer: str, pairings: Sequence[Pairing]) -> str | None:
        """Each partial result is combined once, by the reducer that made it."""
        combiner = self.combiners[buffer]
        if buffer not in self.meanings:
            return f"block {combiner.name} would combine {buffer} into its target."
        for pairing in pairings:
            old, new = pairing.old.model.block, pairing.new.model.block
            if new.target.buffer == buffer and old.reducer != combiner.model.block.reducer:
                return (
                    f"block {combiner.name} does not combine the results of block {new.name} as"
                    " that did its terms."
                )
        for flow in flows(self.program, buffer):
            if flow.reader is not combiner:
                return f"only block {combiner.name} may read the partial results in {buffer}."
            if _is_taken_twice(flow):
                return (
                    f"block {combiner.name} would take one of the partial results in {buffer}"
                    " twice."
                )
        return None

    def sources(self, buffers: Collection[str], pairings: Sequence[Pairing]) -> Sources:
        """The old executions whose values arrive at each read of an old block or of the caller."""
        by_reader: dict[str, list[Flow]] = {}
        for buffer in buffers:
            for flow in flows(self.program, buffer, is_observed=buffer in self.observed):
                by_reader.setdefault(party(flow.reader, buffer), []).append(flow)
        pairing_of = {pairing.new.name: pairing for pairing in pairings}

        def traced(reader: str, through: frozenset[str]) -> Sources:
            """Follows a block's reads back through the copies, but `through` none of them twice."""
            found: Sources = {}
            for flow in by_reader.get(reader, ()):
                writer, pairs = party(flow.writer, flow.buffer), flow.pairs
                if writer in pairing_of:
                    pairing = pairing_of[writer]
                    add_source(found, (reader, pairing.old.name), _to_old_writer(pairs, pairing))
                elif writer not in self.blocks:
                    add_source(found, (reader, writer), pairs)
                elif writer in through:
                    add_source(found, (reader, writer + COPY), pairs)
                else:
                    if writer in self.fills:
                        loops = self.blocks[writer].model.vars
                        filling = relation(self.fills[writer], [], loops).range()
                        add_source(found, (reader, writer + COPY), pairs.intersect_range(filling))
                    for (_, source), further in traced(writer, through | {writer}).items():
                        add_source(found, (reader, source), pairs.apply_range(further))
            return found

        result: Sources = {}
        for reader in by_reader:
            if reader in self.blocks:
                continue
            pairing = pairing_of.get(reader)
            old_reader = reader if pairing is None else pairing.old.name
            for (_, writer), pairs in traced(reader, frozenset()).items():
                if pairing is not None and not _has_same_vars(pairing):
                    pairs = pairs.apply_domain(pairing.to_old)
                add_source(result, (old_reader, writer), pairs)
        return result


def _is_taken_twice(flow: Flow) -> bool:
    """Whether two executions of a reader get one element from one execution of its writer.

    A write at an index from data may reach any element, and yet reaches just one.
    """
    if flow.pairs.is_injective():
        return False
    assert flow.reader is not None
    (read,) = flow.reader.accesses(flow.buffer)
    twins = flow.pairs.apply_range(flow.pairs.reverse()).intersect(conflicts(read, read))
    return not twins.intersect(runs_before(flow.reader, flow.reader)).is_empty()


def _has_same_vars(pairing: Pairing) -> bool:
    return not pairing.loops and pairing.old.model.vars == pairing.new.model.vars


def _to_old_writer(pairs: Relation, writer: Pairing) -> Relation:
    """Pairs of a read and a new block's execution, as pairs with its origin's execution."""
    old = writer.old.model
    found = pairs if _has_same_vars(writer) else pairs.apply_range(writer.to_old)
    if old.block.when and not writer.new.model.block.when:
        # A store of a partial result also runs where the origin's guard fails. It stores the
        # identity there, which is no source.
        storing = relation(old.accesses[-1].executions, [], old.vars).range()
        found = found.intersect_range(storing)
    return found
