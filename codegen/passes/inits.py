"""Makes inits explicit, or folds them into the first update where they would cost a pass over
memory.
"""

from dataclasses import replace

from tir.analysis.facts import Facts
from tir.analysis.regions import writes_once
from tir.analysis.sites import site_of
from tir.analysis.unravel import visible_vars
from tir.ir.expr import Var, all_of, cast, negate, op, select
from tir.ir.inits import expand, init_name, init_of, reduction_vars
from tir.ir.operators import REDUCERS
from tir.ir.program import Program
from tir.ir.stmt import Axis, Block, Body, For
from tir.ir.traversal import find, variables
from tir.ir.tree import Path, block_named, nest, path_to, reads, substitute, swap, touched


def place_inits(program: Program) -> Program:
    for name in [block.name for block in find(program.body, Block) if block.over]:
        block = block_named(program, name)
        program = _folded(program, block, path_to(program, block)) or program
    return replace(program, body=expand(program.body))


def _folded(program: Program, block: Block, path: Path) -> Program | None:
    """The first update stores instead of adding.

    What is left of the init runs only if the reduction's range is empty.
    """
    assert block.reducer is not None
    names, (shared, own, init) = reduction_vars(block, path), init_of(block, path)
    reducing = [loop for loop in path if isinstance(loop, For) and loop.var in names]
    if (
        any(getattr(loop, "intrinsic", None) for loop in path)
        or block.when
        or len(reducing) != len(names)
        or not site_of(program, block.name).model.exact
    ):
        return None
    if repeating := [loop for loop in reducing if loop.extent != 1]:
        # With nothing but a tile inside the reduction, a test for the first update would sit in the
        # hottest loop.
        inside = path[[id(loop) for loop in path].index(id(repeating[-1])) + 1 :]
        if not any(
            isinstance(loop, For) and loop.kind in ("serial", "parallel") and loop.extent != 1
            for loop in inside
        ):
            return None
    if reducing:
        is_plain = all(
            loop.kind != "vectorized" and not variables((loop.start, loop.stop))
            for loop in reducing
        )
        others = [other for other in find(path[shared], Block) if other is not block]
        if not is_plain or block.target.buffer in touched((others, reads(block))):
            return None
        if not writes_once(program, init_name(block.name), len(visible_vars(path[:shared]))):
            return None
    elif block.target.buffer in touched(reads(block)):
        return None
    facts, starts = (
        Facts.of(program, path).given(init.where),
        {loop.var: loop.start for loop in reducing},
    )
    if not facts.proves(all_of(substitute(block.where, starts))):
        return None

    axes = tuple(Axis(f"{loop.var} (loop)", Var(loop.var)) for loop in reducing)
    is_first = all_of(
        op("==", Var(axis.name), loop.start) for axis, loop in zip(axes, reducing, strict=True)
    )
    term = cast(block.value, block.target.dtype)
    value = select(is_first, term, op(REDUCERS[block.reducer], block.target, term))
    anchor = (*path, block)[shared]
    body: Body = swap(
        (anchor,),
        block,
        Block(block.name, (*block.axes, *axes), block.target, value, where=block.where),
    )
    has_terms = all_of(op("<", loop.start, loop.stop) for loop in reducing)
    if not Facts.of(program).proves(has_terms):
        body = (*nest(own, (replace(init, where=(negate(has_terms), *init.where)),)), *body)
    return swap(program, anchor, body)
