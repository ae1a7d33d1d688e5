"""The gate: primitives only propose programs, and a schedule takes none until it is proved here."""

import inspect
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from tir.analysis.bounds import out_of_bounds
from tir.analysis.dataflow import unsteady_instance
from tir.analysis.groups import Group
from tir.analysis.initial_values import newly_unwritten_read
from tir.analysis.origins import changed_sites
from tir.analysis.promises import broken_promise
from tir.analysis.regrouping import regrouping_fault
from tir.analysis.storage import layout_fault
from tir.analysis.structure import malformation, too_many_blocks
from tir.errors import ScheduleError
from tir.ir.expr import Scalar
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block
from tir.ir.traversal import find
from tir.ir.tree import changed_nests, holding, touched
from tir.schedule.proposals import Proposal

T = TypeVar("T")
# A primitive is a generator. It yields each proposal, gets that program back once it is proved, and
# in the end returns the loops or blocks that it made.
Proposing: TypeAlias = Generator[Proposal, Program, T]


class Counterexample(ScheduleError):
    """The step would change the result."""


@dataclass(frozen=True)
class Primitive:
    """A function that proposes programs, and the kinds of proposal that it may make."""

    propose: Callable[..., Proposing[Any]]
    kinds: tuple[type[Proposal], ...]

    def apply(self, program: Program, /, *args: Any, **keywords: Any) -> tuple[Program, Any]:
        """The last program proposed, and what the primitive made.

        A refused proposal raises its error at the `yield`.
        """
        proposals, proved = self.propose(program, *args, **keywords), program
        try:
            proposal = next(proposals)
            while True:
                if type(proposal) not in self.kinds:
                    raise TypeError(
                        f"{self.propose.__name__} has not declared that it proposes a"
                        f" {type(proposal).__name__}"
                    )
                try:
                    prove(proved, proposal)
                except Counterexample as refusal:
                    proposal = proposals.throw(refusal)
                else:
                    proved = proposal.program
                    proposal = proposals.send(proved)
        except StopIteration as finished:
            made = finished.value
        if fault := broken_promise(proved, program):
            raise Counterexample(fault)
        return proved, made


def primitive(*kinds: type[Proposal]) -> Callable[[Callable[..., Proposing[Any]]], Primitive]:
    """Declares a primitive: a generator that takes a program and yields these kinds of proposal."""

    def declared(propose: Callable[..., Proposing[Any]]) -> Primitive:
        has_kinds = kinds and all(issubclass(kind, Proposal) for kind in kinds)
        if not has_kinds or not inspect.isgeneratorfunction(propose):
            name = propose.__name__
            raise TypeError(f"{name} must declare its kinds of proposal, and yield them")
        return Primitive(propose, kinds)

    return declared


def prove(before: Program, proposal: Proposal) -> None:
    """Raises a ScheduleError unless the proposed program is valid, and has the old one's result."""
    after = proposal.program
    if fault := _declaration_fault(before, proposal) or _naming_fault(before, after):
        raise ScheduleError(fault)
    well_formed(after)
    if fault := proposal.fault(before):
        raise Counterexample(fault)
    if not proposal.keeps_accesses:
        if fault := _access_fault(before, after, list(proposal.resized())):
            raise ScheduleError(fault)


def prove_regrouped(after: Program, groups: Sequence[Group], result: Program) -> None:
    """As `prove`, for copies of what proved steps made of the first of some equal groups.

    The copies are valid because `result` is, so none of them is proved on its own.
    """
    before = groups[0].whole
    if len(after.buffers) != _buffer_count(after):
        raise ScheduleError("two buffers would have one name.")
    if fault := too_many_blocks(after) or _naming_fault(before, after):
        raise ScheduleError(fault)
    if fault := regrouping_fault(after, groups, result):
        raise ScheduleError(fault)


def well_formed(program: Program) -> Program:
    """For a primitive that asks about a program before it proposes it."""
    if fault := malformation(program):
        raise ScheduleError(fault)
    return program


def _declaration_fault(before: Program, proposal: Proposal) -> str | None:
    """The proofs read loops and blocks, and take all else to be as it was.

    Only a buffer's storage is free to change.
    """
    after = proposal.program
    for field in ("name", "assumptions", "constants"):
        if getattr(before, field) != getattr(after, field):
            return "the program's name, asserts and constants must stay as they are."
    assumes_more = proposal.may_assume and set(before.finite) <= set(after.finite)
    if before.finite != after.finite and not assumes_more:
        return "the arguments that are assumed to be finite must stay as they are."
    if before.params is after.params and before.temporaries is after.temporaries:
        return None
    if list(map(_logical, before.params)) != list(map(_logical, after.params)):
        return "the arguments must keep their names, types and shapes."
    if len(after.buffers) != _buffer_count(after):
        return "two buffers would have one name."
    for name, new in after.buffers.items():
        old = before.buffers.get(name, new)
        is_resized = old.shape != new.shape and name not in proposal.resized()
        is_retyped = old.dtype is not new.dtype and name not in proposal.retyped()
        if is_retyped or is_resized:
            return f"{name} must keep its type and its shape."
        if new is not before.buffers.get(name) and (fault := layout_fault(after, new)):
            return fault
    for name in before.buffers.keys() - after.buffers.keys():
        if name in touched(holding(after, name)):
            return f"{name} is gone, but still in use."
    return None


def _buffer_count(program: Program) -> int:
    declared = (*program.params, *program.constants, *program.temporaries)
    return sum(isinstance(one, Buffer) for one in declared)


def _logical(param: Buffer | Scalar) -> Buffer | Scalar:
    return replace(param, layout=None) if isinstance(param, Buffer) else param


def _naming_fault(before: Program, after: Program) -> str | None:
    """Proofs tell blocks apart by their names."""
    names = [block.name for block in find(changed_nests(before, after), Block)]
    if len(set(names)) < len(names):
        return "two blocks would have one name."
    old = {block.name for block in find(changed_nests(after, before), Block)}
    for name in set(names) - old:
        if any(block.name == name for block in find(holding(before, name), Block)):
            return f"two blocks would have the name {name}."
    return None


def _access_fault(before: Program, after: Program, resized: list[str]) -> str | None:
    """An access of the new blocks that leaves its buffer, or reads what is not there to read."""
    old = list(find(changed_nests(after, before), Block))
    new = list(find(changed_nests(before, after), Block))
    added = [block for block in new if block not in old]
    removed = [block for block in old if block not in new]
    keys = [*(block.name for block in added), *resized]
    if keys and (fault := out_of_bounds(after, *keys)):
        return f"after it, {fault}"

    # An update whose result nothing reads is in no flow, but its element must still be written
    # before it. So the targets of moved updates are checked too.
    moved = [site.model.block for site in changed_sites(before, after)[1]]
    used = touched(added + removed) | {block.target.buffer for block in moved if block.reducer}
    if resized:  # loops may have grown around blocks that are as they were
        used |= touched(moved)
    for name in sorted(filter(after.is_temporary, used)):
        if fault := newly_unwritten_read(before, after, name):
            return fault
    if keys and (fault := unsteady_instance(after, *keys)):
        advice = "a block here is computed more than once, so take this step before compute_at"
        return f"{advice}: {fault}"
    return None
