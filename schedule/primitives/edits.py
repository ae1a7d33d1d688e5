"""Loops that the user wrote."""

from dataclasses import replace

from tir.analysis.alignment import inferred_origins
from tir.analysis.statements import same_statement
from tir.errors import ScheduleError
from tir.ir.arith import is_affine
from tir.ir.program import Program
from tir.ir.stmt import Block
from tir.ir.traversal import find, variables
from tir.ir.traversal import rewrite as rewrite_nodes
from tir.ir.tree import substitute
from tir.schedule.gate import Counterexample, Proposing, primitive, well_formed
from tir.schedule.proposals import Recomputed, Reordered
from tir.text.parser import parse


@primitive(Reordered, Recomputed)
def rewrite(program: Program, program_or_text: Program | str) -> Proposing[None]:
    """Takes a program with the same blocks, in loops, guards, bindings and annotations of your own.

    The usual way is to print the program, edit the text, and pass that. A nest that you leave as it
    is keeps its handles.
    """
    if not isinstance(
        program_or_text, str
    ):  # a program comes as its text, which is what the trace keeps
        raise ScheduleError(f"it takes a program or its text, not {program_or_text!r}")
    written = parse(program_or_text)
    _require_same_buffers(program, written)
    edited = well_formed(_with_old_parts(program, replace(written, name=program.name)))
    try:
        yield Reordered(edited, inferred_origins(program, edited))
    except Counterexample:
        if not _has_same_blocks(program, edited):
            raise
        yield Recomputed(edited)


def _require_same_buffers(program: Program, written: Program) -> None:
    if written.params != program.params:
        raise ScheduleError("the arguments must keep their names, types, shapes and layouts.")
    if new := written.buffers.keys() - program.buffers.keys():
        raise ScheduleError(
            f"{min(new)} is new; to add a temporary, use a step such as cache_read."
        )
    for name, buffer in written.buffers.items():
        old = program.buffers[name]
        if old.real != buffer.real or (
            old.layout and old.layout.xla and old.layout != buffer.layout
        ):
            raise ScheduleError(
                f"{name} must keep its real shape, and a layout that is one of XLA's."
            )


def _with_old_parts(program: Program, written: Program) -> Program:
    """Axes go by name, and keep their order.

    Nests that have not changed stay the objects that handles refer to.
    """
    blocks = {block.name: block for block in find(program.body, Block)}

    def ordered(block: Block) -> Block | None:
        old = blocks.get(block.name)
        if (
            old is None
            or old.bindings.keys() != block.bindings.keys()
            or set(old.over) != set(block.over)
        ):
            return None
        names = list(old.bindings)
        return replace(
            block,
            axes=tuple(sorted(block.axes, key=lambda axis: names.index(axis.name))),
            over=old.over,
        )

    def unguarded(block: Block) -> Block | None:
        """The `if` of a generator that covers a split range is meant as a guard on the loops, as
        `split` would have made it.
        """
        if block.name not in blocks or same_statement(blocks[block.name], block):
            return None
        own = [test for test in block.when if is_affine(test) and variables(test) & set(block.over)]
        moved = tuple(own[sum(map(is_affine, blocks[block.name].when)) :])
        rest = tuple(test for test in block.when if test not in moved)
        return replace(block, where=(*block.where, *substitute(moved, block.bindings)), when=rest)

    body = rewrite_nodes(rewrite_nodes(written.body, ordered, Block), unguarded, Block)
    return replace(
        written,
        body=tuple(next((old for old in program.body if old == nest), nest) for nest in body),
    )


def _has_same_blocks(program: Program, edited: Program) -> bool:
    old = {block.name: block for block in find(program.body, Block)}
    return all(
        block.name in old and same_statement(old[block.name], block)
        for block in find(edited.body, Block)
    )
