"""The gate. A primitive only proposes programs, and a schedule takes none that has not been proved
here.
"""

import inspect
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from tir.analysis.bounds import out_of_bounds
from tir.analysis.dataflow import may_read_unwritten, unsteady_instance, unwritten_read
from tir.analysis.origins import changed_sites
from tir.analysis.promises import broken_promise, layout_fault, malformation
from tir.errors import ScheduleError
from tir.ir.expr import Scalar
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block
from tir.ir.traversal import find
from tir.ir.tree import changed_nests, places, touched
from tir.schedule.proposals import Proposal

T = TypeVar("T")
# What a primitive is: it yields each proposal and gets its program back once that is proved, and
# returns what it made.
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
    """Declares a primitive: a generator that takes a program, and yields proposals of these
    kinds.
    """

    def declared(propose: Callable[..., Proposing[Any]]) -> Primitive:
        if (
            not inspect.isgeneratorfunction(propose)
            or not kinds
            or not all(issubclass(kind, Proposal) for kind in kinds)
        ):
            raise TypeError(
                f"{propose.__name__} must declare its kinds of proposal, and yield them"
            )
        return Primitive(propose, kinds)

    return declared


def prove(before: Program, proposal: Proposal) -> None:
    """Raises a ScheduleError unless the proposed program is valid, and gives the result that
    `before` does.
    """
    after = proposal.program
    if (
        fault := _declaration_fault(before, proposal)
        or _naming_fault(before, after)
        or malformation(after)
    ):
        raise ScheduleError(fault)
    if fault := proposal.fault(before):
        raise Counterexample(fault)
    if not proposal.keeps_accesses and (
        fault := _access_fault(before, after, list(proposal.resized()))
    ):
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
    if (before.name, before.assumptions, before.constants) != (
        after.name,
        after.assumptions,
        after.constants,
    ):
        return "the program's name, asserts and constants must stay as they are."
    if before.finite != after.finite and not (
        proposal.may_assume and set(before.finite) <= set(after.finite)
    ):
        return "the arguments that are assumed to be finite must stay as they are."
    if before.params is after.params and before.temporaries is after.temporaries:
        return None
    if list(map(_logical, before.params)) != list(map(_logical, after.params)):
        return "the arguments must keep their names, types and shapes."
    if len(after.buffers) != sum(
        isinstance(one, Buffer) for one in (*after.params, *after.constants, *after.temporaries)
    ):
        return "two buffers would have one name."
    for name, new in after.buffers.items():
        if new is (old := before.buffers.get(name)):
            continue
        if old is not None and (
            old.dtype is not new.dtype
            or (old.shape != new.shape and name not in proposal.resized())
        ):
            return f"{name} must keep its type and its shape."
        if fault := layout_fault(after, new):
            return fault
    return next((f"{name} is gone, but still in use." for name in before.buffers.keys() - after.buffers.keys()
                 if name in touched(tuple(after.body[at] for at in places(after, name)))), None)  # fmt: skip


def _logical(param: Buffer | Scalar) -> Buffer | Scalar:
    return replace(param, layout=None) if isinstance(param, Buffer) else param


def _naming_fault(before: Program, after: Program) -> str | None:
    """Proofs tell blocks apart by their names."""
    names = [block.name for block in find(changed_nests(before, after), Block)]
    if len(set(names)) < len(names):
        return "two blocks would have one name."
    old = {block.name for block in find(changed_nests(after, before), Block)}
    for name in set(names) - old:
        if any(
            block.name == name
            for at in places(before, name)
            for block in find(before.body[at], Block)
        ):
            return f"two blocks would have the name {name}."
    return None


def _access_fault(before: Program, after: Program, resized: list[str]) -> str | None:
    old, new = (
        list(find(changed_nests(*two), Block)) for two in ((after, before), (before, after))
    )
    changed = [block for block in new if block not in old]
    keys = [*(block.name for block in changed), *resized]
    if keys and (fault := out_of_bounds(after, *keys)):
        return f"after it, {fault}"
    used = touched([*changed, *(block for block in old if block not in new)])
    # An update whose result nothing reads is in no flow, but it must still have something to
    # update.
    used |= {
        site.model.block.target.buffer
        for site in changed_sites(before, after)[1]
        if site.model.block.reducer
    }
    for name in sorted(filter(after.is_temporary, used)):
        if fault := unwritten_read(after, name):
            return f"after it, {fault}"
        if may_read_unwritten(after, name) and not (
            name in before.buffers and may_read_unwritten(before, name)
        ):
            return f"data would decide whether an element of {name} is read before it is written."
    if keys and (fault := unsteady_instance(after, *keys)):
        return (
            f"a block here is computed more than once, so take this step before compute_at: {fault}"
        )
    return None
