"""The kinds of step.

A primitive yields one of these, and the gate asks it for a `fault`, which is its proof.

Besides the new program, a proposal holds hints that spare the proof a search. No hint is trusted.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from tir.analysis.branches import with_branches_merged
from tir.analysis.copies import Meanings, copying_fault
from tir.analysis.dataflow import changed_dataflow
from tir.analysis.excerpts import differing_parts, spelled_out
from tir.analysis.extras import Real, harmful_extra, unsafe_extra, without_extras
from tir.analysis.inlining import Instances, inlining_fault
from tir.analysis.masks import MaskChange, mask_fault
from tir.analysis.online import OnlineSum, online_fault
from tir.analysis.origins import Origins, changed_span
from tir.analysis.rearrangement import recomputing_fault, reordering_fault
from tir.analysis.reassociation import scanned_in_blocks, written_out
from tir.analysis.sites import element_values, sites
from tir.analysis.skipping import skipping_fault
from tir.analysis.widening import stored_as
from tir.analysis.witness import WORST
from tir.ir.arith import is_affine, simplify
from tir.ir.expr import Expr, Load
from tir.ir.inits import init_name
from tir.ir.program import Program
from tir.ir.stmt import Block, For
from tir.ir.traversal import rewrite, with_fields
from tir.ir.tree import block_named, loop_with_id, rewrite_holding, substitute


@dataclass(frozen=True)
class Proposal(ABC):
    program: Program

    # Whether the proof shows that just the old accesses happen, in an order that keeps their
    # sources. If not, the gate checks that the new ones are in bounds and read nothing unwritten.
    keeps_accesses: ClassVar[bool] = False
    # Whether the step may assume that more arguments are finite.
    may_assume: ClassVar[bool] = False

    @abstractmethod
    def fault(self, before: Program) -> str | None:
        """Why `program` may give another result than `before`, or None if it is proved not to."""

    def resized(self) -> Collection[str]:
        """The temporaries whose shapes the proof allows to change."""
        return ()

    def retyped(self) -> Collection[str]:
        """The same for their types."""
        return ()


@dataclass(frozen=True)
class Annotated(Proposal):
    """The same loops and blocks, with other annotations or storage.

    The gate's check of all promises does the rest.
    """

    keeps_accesses = True

    def fault(self, before: Program) -> str | None:
        def bare(loop: For) -> For:
            return with_fields(loop, kind="serial", prefetches=(), stages=1, intrinsic=None)

        old, new = changed_span(before, self.program)
        old_nests = rewrite(before.body[old.start : old.stop], bare, For)
        new_nests = rewrite(self.program.body[new.start : new.stop], bare, For)
        return None if old_nests == new_nests else "more than annotations would change."


@dataclass(frozen=True)
class Reordered(Proposal):
    """The same executions, once each, in other loops."""

    origins: Origins = field(default_factory=dict)
    keeps_accesses = True

    def fault(self, before: Program) -> str | None:
        return reordering_fault(before, self.program, self.origins)


@dataclass(frozen=True)
class Recomputed(Proposal):
    """The same instances in other loops.

    One may run several times, or if nothing needs it, never.
    """

    def fault(self, before: Program) -> str | None:
        return recomputing_fault(before, self.program)


@dataclass(frozen=True)
class Rehoused(Proposal):
    """As `Recomputed`, and a temporary's elements have other places, which they may share in turn.

    `indices` are a place, written in `element_vars`. If there are `owners`, only those blocks move,
    into the buffer `home`. Each has one more index, written in its axes, which goes first.
    """

    buffer: str
    indices: tuple[Expr, ...]
    home: str
    owners: Mapping[str, Expr] = field(default_factory=dict)

    def fault(self, before: Program) -> str | None:
        name = self.buffer
        if not before.is_temporary(name) or not all(map(is_affine, self.indices)):
            return f"{name} must be a temporary, and its places affine."
        if self.home != name and self.home in before.buffers:
            return f"{self.home} is in use."
        # A read that may not happen is taken to, and so keeps its source all the same.
        accesses = [access for site in sites(before, name) for access in site.accesses(name)]
        reads = [access for access in accesses if access.kind == "read" and access.model.exact]
        if not all(
            one.exact or (one in reads and all(map(is_affine, one.indices))) for one in accesses
        ):
            return f"which elements of {name} are used is not known.{WORST}"
        if rewrite_holding(before, name, self.moved, Block).body == self.program.body:
            # All runs as before, so no other buffer's reads can get other sources.
            return changed_dataflow(before, self.program, {name, self.home})
        return recomputing_fault(before, self.program, self.moved)

    def resized(self) -> Collection[str]:
        return [self.home]

    def moved(self, block: Block) -> Block:
        """A block, or an init, with its accesses at the new places."""
        name = block.name.removesuffix(init_name(""))
        if self.owners and name not in self.owners:
            return block
        owner = (self.owners[name],) if self.owners else ()

        def rule(load: Load) -> Load | None:
            if load.buffer != self.buffer:
                return None
            place = simplify(substitute(self.indices, element_values(load.indices)))
            return replace(load, buffer=self.home, indices=(*owner, *place))

        return rewrite(block, rule, Load)


@dataclass(frozen=True)
class Copied(Proposal):
    """Copies come, into new buffers that have `meanings`.

    They may hold partial results, or padding for extra executions.
    """

    meanings: Meanings
    origins: Origins = field(default_factory=dict)

    def fault(self, before: Program) -> str | None:
        plain, copied = differing_parts(before, self.program)
        return copying_fault(plain, copied, self.meanings, self.origins, observed=before.buffers)


@dataclass(frozen=True)
class Uncopied(Proposal):
    """The reverse of `Copied`: a copy goes, and so does the buffer that has the `meanings`."""

    meanings: Meanings

    def fault(self, before: Program) -> str | None:
        copied, plain = differing_parts(before, self.program)
        observed = self.program.buffers
        return copying_fault(plain, copied, self.meanings, {}, observed=observed, is_new=False)


@dataclass(frozen=True)
class Padded(Proposal):
    """As `Copied`, for a whole program, whose temporaries may grow.

    Executions that are not `real` were extra already.
    """

    meanings: Meanings = field(default_factory=dict)
    real: Real = field(default_factory=dict)

    def fault(self, before: Program) -> str | None:
        old, new = spelled_out(before), spelled_out(self.program)
        if self.real:
            fault = harmful_extra(old, self.real) or harmful_extra(new, self.real)
            if fault := fault or unsafe_extra(new, self.real):
                return fault
        old, new = without_extras(old, self.real), without_extras(new, self.real)
        return copying_fault(old, new, self.meanings, {})

    def resized(self) -> Collection[str]:
        return [buffer.name for buffer in self.program.temporaries if buffer.real]


@dataclass(frozen=True)
class Inlined(Proposal):
    """A block is gone, and its readers compute what it stored."""

    producer: str
    instances: Instances

    def fault(self, before: Program) -> str | None:
        return inlining_fault(before, self.program, self.producer, self.instances)


@dataclass(frozen=True)
class WrittenOut(Proposal):
    """A short reduction becomes one store of all its terms."""

    block: str

    def fault(self, before: Program) -> str | None:
        expected = written_out(before, block_named(before, self.block))
        return reordering_fault(expected, self.program, {})


@dataclass(frozen=True)
class BranchesMerged(Proposal):
    """A block and the next, which are the arms of an `if`, become one store."""

    block: str

    def fault(self, before: Program) -> str | None:
        expected = with_branches_merged(before, block_named(before, self.block))
        return reordering_fault(expected, self.program, {})


@dataclass(frozen=True)
class Widened(Proposal):
    """A temporary of integers is stored in a wider type."""

    buffer: str

    def fault(self, before: Program) -> str | None:
        expected = stored_as(before, self.buffer, self.program.buffers[self.buffer].dtype)
        is_same = expected.body == self.program.body
        return None if is_same else f"more than the type of {self.buffer} would change."

    def retyped(self) -> Collection[str]:
        return [self.buffer]


@dataclass(frozen=True)
class ScannedInBlocks(Proposal):
    """A running sum is taken in parts, whose totals are found first."""

    loop_id: int
    size: int

    def fault(self, before: Program) -> str | None:
        expected = scanned_in_blocks(before, loop_with_id(before, self.loop_id), self.size)
        if expected.temporaries != self.program.temporaries:
            return "the totals of the parts need a temporary of their own."
        return reordering_fault(expected, self.program, {})


@dataclass(frozen=True)
class FusedOnline(Proposal):
    """A sum moves into the loop of a reduction that its terms use.

    The lemma of the online softmax gives its new terms.
    """

    fusion: OnlineSum

    def fault(self, before: Program) -> str | None:
        return online_fault(before, self.program, self.fusion)


@dataclass(frozen=True)
class Skipped(Proposal):
    """Iterations of a loop no longer run, as they would only combine identities.

    That rests on the `finite` buffers' holding no inf or NaN.
    """

    loop_id: int
    finite: tuple[str, ...]
    by_data: bool = False
    may_assume = True

    def fault(self, before: Program) -> str | None:
        return skipping_fault(before, self.program, self.loop_id, self.finite, self.by_data)


@dataclass(frozen=True)
class Remasked(Proposal):
    """A mask that selects a fill becomes one that adds it, or the reverse."""

    change: MaskChange
    may_assume = True

    def fault(self, before: Program) -> str | None:
        return mask_fault(before, self.program, self.change)
