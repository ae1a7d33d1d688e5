"""What the padding of each temporary holds, carried through the blocks that compute it: `abs` keeps
0, `exp` makes it 1.
"""

from collections.abc import Iterator

from tir.analysis.facts import Facts
from tir.analysis.padding import fold
from tir.analysis.sites import guarded_loads
from tir.ir.expr import Expr, Load, cast, const, is_const, number, op
from tir.ir.operators import identity
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block
from tir.ir.traversal import find
from tir.ir.tree import holding, path_to, substitute


def padded_axes(buffer: Buffer) -> list[int]:
    return [
        axis
        for axis, (real, extent) in enumerate(zip(buffer.real, buffer.shape, strict=False))
        if real != extent
    ]


def in_padding(program: Program, load: Load) -> dict[int, Expr]:
    """For each padded axis, the test that an access lies beyond its real elements."""
    buffer = program.buffers[load.buffer]
    return {axis: op(">=", load.indices[axis], buffer.real[axis]) for axis in padded_axes(buffer)}


def writers(program: Program, buffer: str) -> list[Block]:
    return [
        block for block in find(holding(program, buffer), Block) if block.target.buffer == buffer
    ]


def block_facts(program: Program, block: Block) -> Facts:
    return Facts.of(program, path_to(program, block)).given(block.where)


def held(program: Program, buffer: str, axis: int, pending: tuple[str, ...] = ()) -> Expr | None:
    """The constant that is in all of a buffer's padding along one axis, if one surely is."""
    if len(found := writers(program, buffer)) != 1 or buffer in pending:
        return None
    if ((block := found[0]).reducer or block.when) and not block.over:
        return None
    beyond = in_padding(program, substitute(block.target, block.bindings))[axis]
    value = value_given(
        program, block, block_facts(program, block).given([beyond]), (*pending, buffer)
    )
    return value if not block.reducer or is_identity(block, value) else None


def value_given(
    program: Program, block: Block, facts: Facts, pending: tuple[str, ...] = ()
) -> Expr | None:
    """What a block stores, or its term, if the facts make that a constant."""
    value, known = facts.decide(substitute(block.value, block.bindings)), {}
    for load in find(value, Load):
        fills = (
            held(program, load.buffer, axis, pending)
            for axis, test in in_padding(program, load).items()
            if facts.proves(test)
        )
        if (fill := next((fill for fill in fills if fill is not None), None)) is not None:
            known[load] = fill
    return value if is_const(value := cast(fold(value, known), block.target.dtype)) else None


def is_identity(block: Block, value: Expr | None) -> bool:
    dtype = block.target.dtype
    return (
        value is not None
        and bool(block.reducer)
        and number(value) == number(const(identity(block.reducer or "", dtype), dtype))
    )


def leaks(program: Program) -> Iterator[tuple[Block, Load, int]]:
    """The reads of padding that may change a real element: the block, the load as the block spells
    it, and the axis.
    """
    for block in find(program.body, Block):
        target = substitute(block.target, block.bindings)
        facts = block_facts(program, block).given(
            op("not", test) for test in in_padding(program, target).values()
        )
        parts = enumerate((*block.when, block.value, *block.target.indices))
        for at, load, guards in (
            (n, *found) for n, part in parts for found in guarded_loads(part, block.when[:n])
        ):
            for axis, test in in_padding(program, substitute(load, block.bindings)).items():
                if facts.allow([test, *substitute(guards, block.bindings)]):
                    if at > len(block.when) or not is_identity(
                        block, value_given(program, block, facts.given([test]))
                    ):
                        yield block, load, axis
