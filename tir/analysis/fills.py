"""What the padding of each temporary holds.

A fill is carried through the blocks that compute from it: `abs` keeps 0, and `exp` makes it 1.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tir.analysis.facts import Facts
from tir.analysis.folding import fold, is_identity
from tir.analysis.sites import guarded_loads
from tir.ir.expr import Expr, Load, cast, is_const, op
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block
from tir.ir.traversal import find
from tir.ir.tree import holding, path_to, substitute


def padded_axes(buffer: Buffer) -> list[int]:
    extents = zip(buffer.real, buffer.shape, strict=False)  # `real` is empty if nothing is padded
    return [axis for axis, (real, extent) in enumerate(extents) if real != extent]


def in_padding(program: Program, load: Load) -> dict[int, Expr]:
    """For each padded axis, the test that an access lies beyond its real elements."""
    buffer = program.buffers[load.buffer]
    return {axis: op(">=", load.indices[axis], buffer.real[axis]) for axis in padded_axes(buffer)}


def writers(program: Program, buffer: str) -> list[Block]:
    users = find(holding(program, buffer), Block)
    return [block for block in users if block.target.buffer == buffer]


def block_facts(program: Program, block: Block) -> Facts:
    """What holds in each execution of a block."""
    return Facts.of(program, path_to(program, block)).given(block.where)


def fill_of(program: Program, buffer: str, axis: int, pending: tuple[str, ...] = ()) -> Expr | None:
    """The constant that is in all of a buffer's padding along one axis, if one surely is.

    The fills of the `pending` buffers wait for this answer, so they count as unknown.
    """
    blocks = writers(program, buffer)
    if len(blocks) != 1 or buffer in pending:
        return None
    (block,) = blocks
    keeps_old_values = (block.reducer or block.when) and not block.over
    if keeps_old_values:
        return None
    beyond = in_padding(program, substitute(block.target, block.bindings))[axis]
    facts = block_facts(program, block).given([beyond])
    value = constant_value(program, block, facts, (*pending, buffer))
    return value if not block.reducer or is_identity(block, value) else None


def constant_value(
    program: Program, block: Block, facts: Facts, pending: tuple[str, ...] = ()
) -> Expr | None:
    """What a block stores, or its term, if the facts make that a constant."""
    value = facts.decide(substitute(block.value, block.bindings))
    known = {}
    for load in find(value, Load):
        for axis, beyond in in_padding(program, load).items():
            fill = fill_of(program, load.buffer, axis, pending) if facts.proves(beyond) else None
            if fill is not None:
                known[load] = fill
                break
    stored = cast(fold(value, known), block.target.dtype)
    return stored if is_const(stored) else None


class Leak(NamedTuple):
    """A read of padding that may change a real element."""

    block: Block
    load: Load  # as the block spells it
    axis: int  # along which it is in the padding


def leaks(program: Program) -> Iterator[Leak]:
    for block in find(program.body, Block):
        target = substitute(block.target, block.bindings)
        writes_real = [op("not", beyond) for beyond in in_padding(program, target).values()]
        facts = block_facts(program, block).given(writes_real)
        for load, guards, is_in_index in _reads(block):
            for axis, beyond in in_padding(program, substitute(load, block.bindings)).items():
                if not facts.allow([beyond, *substitute(guards, block.bindings)]):
                    continue
                if is_in_index or not is_identity(
                    block, constant_value(program, block, facts.given([beyond]))
                ):
                    yield Leak(block, load, axis)


def _reads(block: Block) -> Iterator[tuple[Load, tuple[Expr, ...], bool]]:
    """Each load, the conditions for evaluating it, and whether it indexes the target."""
    for at, part in enumerate((*block.when, block.value, *block.target.indices)):
        for load, guards in guarded_loads(part, block.when[:at]):
            yield load, guards, at > len(block.when)
