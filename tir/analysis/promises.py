"""What a program's annotations promise. Parsing proves it, and so does every schedule step."""

from tir.analysis.bounds import out_of_bounds
from tir.analysis.dataflow import is_private, unsteady_instance
from tir.analysis.initial_values import unwritten_read
from tir.analysis.matching import matches
from tir.analysis.order import race
from tir.analysis.sites import sites
from tir.analysis.storage import layout_fault
from tir.analysis.structure import malformation
from tir.analysis.unravel import is_piece
from tir.errors import ProgramError
from tir.ir.program import Program
from tir.ir.stmt import THREAD_AXES, Body, For
from tir.ir.traversal import find
from tir.ir.tree import Identity, changed_nests, holding, touched, written


def broken_promise(program: Program, before: Program | None = None) -> str | None:
    """An annotation on a loop that does not hold, in words.

    Those of the program `before` a step are known to.

    A pipeline that cannot be, or a nest that differs from its intrinsic, raises a ProgramError
    instead: no execution shows that.
    """
    if fault := malformation(program):
        return fault
    nests = program.body if before is None else _affected_nests(program, before)
    for loop in find(nests, For):
        if loop.stages > 1 and (fault := _pipeline_fault(program, loop)):
            raise ProgramError(fault)
    matches(program, nests)

    # The loops of sites are those that proofs see, in which a symbolic fusion is undone.
    inside = sites(program, (), *(Identity(id(nest)) for nest in nests))
    loops = {loop.id: loop for site in inside for loop in site.loops}
    for loop in loops.values():
        if loop.kind not in ("serial", "unrolled"):
            # Lanes and the threads of a block can combine their updates of one element.
            updates_commute = loop.kind in ("vectorized", *THREAD_AXES)
            if fault := race(program, loop, updates_commute):
                return fault
    return None


def _affected_nests(program: Program, before: Program) -> Body:
    """The nests that a step changed, and all that share a temporary with those.

    Whether a temporary is private to a loop depends on all its uses.
    """
    changed = changed_nests(before, program) + changed_nests(program, before)
    temporaries = set(filter(program.is_temporary, touched(changed)))
    if program.temporaries is not before.temporaries:
        for buffer in program.temporaries:
            if buffer is not before.buffers.get(buffer.name):
                temporaries.add(buffer.name)
    return holding(program, *temporaries, *(Identity(id(nest)) for nest in changed))


def is_valid_alone(group: Program) -> bool:
    """Whether the promises of some nests of a valid program hold in a program of their own."""
    loops = find(group.body, For)
    if all(loop.kind in ("serial", "unrolled") and loop.stages == 1 for loop in loops):
        return True
    try:
        return broken_promise(group) is None
    except ProgramError:
        return False


def _pipeline_fault(program: Program, loop: For) -> str | None:
    """Why the first statement of a loop may not run some iterations ahead of the rest."""
    if loop.kind not in ("serial", "unrolled") or is_piece(loop):
        return (
            f"loop {loop.var} has a pipeline, so it must be serial or unrolled, and no part of a"
            " symbolic fusion."
        )
    first, rest = loop.body[0], loop.body[1:]
    filled = written(first) & touched(rest)
    if not filled or any(program.buffers[name].scope != "shared" for name in filled):
        return (
            f"loop {loop.var} has a pipeline, but does not start with a copy to shared memory that"
            " the rest of it reads."
        )
    if changed := touched(first) & written(rest):
        return (
            f"the copy cannot run ahead: it uses {min(changed)}, which the rest of loop {loop.var}"
            " writes."
        )
    for name in sorted(written(first)):
        if not is_private(program, name, loop.id):
            return (
                f"{name} carries values into, out of or between the iterations of loop"
                f" {loop.var}, which has a pipeline."
            )
    return None


def verify(program: Program) -> Program:
    """Raises a ProgramError unless a program is valid. One that proved steps made always is."""
    if fault := broken_promise(program) or out_of_bounds(program):
        raise ProgramError(fault)
    for buffer in program.buffers.values():
        if fault := layout_fault(program, buffer):
            raise ProgramError(fault)
        if program.is_temporary(buffer.name) and (fault := unwritten_read(program, buffer.name)):
            raise ProgramError(fault)
    if fault := unsteady_instance(program):
        raise ProgramError(
            f"a block runs more than once with the same axes, but not on the same values: {fault}"
        )
    return program
