"""The primitive that takes loops that the user wrote."""

from dataclasses import replace

from tir.analysis.alignment import inferred_origins
from tir.analysis.statements import same_statement
from tir.errors import ScheduleError
from tir.ir.arith import is_affine
from tir.ir.program import Program
from tir.ir.stmt import Axis, Block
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
    is keeps its handles. What a block computes cannot change, and no temporary can be added.
    """
    # A program arrives here as its text, which is what the trace keeps.
    if not isinstance(program_or_text, str):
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
        has_xla_layout = old.layout is not None and old.layout.xla is not None
        if old.real != buffer.real or (has_xla_layout and old.layout != buffer.layout):
            raise ScheduleError(
                f"{name} must keep its real shape, and a layout that is one of XLA's."
            )


def _with_old_parts(program: Program, written: Program) -> Program:
    """The written program, spelled as the old one wherever they mean the same.

    A nest that has not changed stays the object that handles refer to.
    """
    old_blocks = {block.name: block for block in find(program.body, Block)}

    def rule(block: Block) -> Block | None:
        old = old_blocks.get(block.name)
        if old is None:
            return None
        return _with_loop_guards(_with_axes_ordered(block, old), old)

    nests = rewrite_nodes(written.body, rule, Block)
    body = tuple(next((old for old in program.body if old == nest), nest) for nest in nests)
    return replace(written, body=body)


def _with_axes_ordered(block: Block, old: Block) -> Block:
    """A block with its axes in their old order, if it has the same ones."""
    if old.bindings.keys() != block.bindings.keys() or set(old.over) != set(block.over):
        return block
    axes = tuple(Axis(name, block.bindings[name]) for name in old.bindings)
    return replace(block, axes=axes, over=old.over)


def _with_loop_guards(block: Block, old: Block) -> Block:
    """A block whose new conditions on its terms' indices are guards on its loops.

    The `if` of a generator that covers a split range is meant so, as `split` would have made it.
    """
    if same_statement(old, block):
        return block
    summed = set(block.over)
    on_terms = [test for test in block.when if is_affine(test) and variables(test) & summed]
    old_count = sum(map(is_affine, old.when))
    added = tuple(on_terms[old_count:])
    where = (*block.where, *substitute(added, block.bindings))
    return replace(block, where=where, when=tuple(test for test in block.when if test not in added))


def _has_same_blocks(program: Program, edited: Program) -> bool:
    old = {block.name: block for block in find(program.body, Block)}
    return all(
        block.name in old and same_statement(old[block.name], block)
        for block in find(edited.body, Block)
    )
