"""Makes inits explicit. One that would cost a pass over memory is folded into the first update."""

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


def _costs_a_pass(reducing: list[For], path: Path) -> bool:
    """Whether more than a tile lies inside the reduction's loops, or they run just once.

    With nothing but a tile in there, a test for the first update would sit in the hottest loop.
    """
    repeating = [loop for loop in reducing if loop.extent != 1]
    if not repeating:
        return True
    inside = path[[id(loop) for loop in path].index(id(repeating[-1])) + 1 :]
    loops = [loop for loop in inside if isinstance(loop, For)]
    return any(loop.kind in ("serial", "parallel") and loop.extent != 1 for loop in loops)


def _can_fold(program: Program, block: Block, path: Path, reducing: list[For]) -> bool:
    """Whether each element's first update is the one at the start of all the reduction's loops,
    and nothing sees the element before that.
    """
    shared, _, init = init_of(block, path)
    if block.target.buffer in touched(reads(block)):
        return False
    for loop in reducing:
        if loop.kind == "vectorized" or variables((loop.start, loop.stop)):
            return False
    if reducing:
        others = [other for other in find(path[shared], Block) if other is not block]
        if block.target.buffer in touched(others):
            return False
        if not writes_once(program, init_name(block.name), len(visible_vars(path[:shared]))):
            return False
    first_runs = all_of(substitute(block.where, {loop.var: loop.start for loop in reducing}))
    return Facts.of(program, path).given(init.where).proves(first_runs)


def _folded(program: Program, block: Block, path: Path) -> Program | None:
    """The program in which the first update stores instead of adding, if that is worth it.

    What is left of the init runs only if the reduction's range is empty.
    """
    assert block.reducer is not None
    names = reduction_vars(block, path)
    reducing = [loop for loop in path if isinstance(loop, For) and loop.var in names]
    is_tensorized = any(isinstance(loop, For) and loop.intrinsic for loop in path)
    is_unravelled = len(reducing) != len(names)
    if is_tensorized or is_unravelled or block.when or not site_of(program, block.name).model.exact:
        return None
    if not _costs_a_pass(reducing, path) or not _can_fold(program, block, path, reducing):
        return None

    shared, own, init = init_of(block, path)
    axes = tuple(Axis(f"{loop.var} (loop)", Var(loop.var)) for loop in reducing)
    pairs = zip(axes, reducing, strict=True)
    starts = [op("==", Var(axis.name), loop.start) for axis, loop in pairs]
    term = cast(block.value, block.target.dtype)
    value = select(all_of(starts), term, op(REDUCERS[block.reducer], block.target, term))
    folded = Block(block.name, (*block.axes, *axes), block.target, value, where=block.where)
    anchor = (*path, block)[shared]
    body: Body = swap((anchor,), block, folded)
    has_terms = all_of(op("<", loop.start, loop.stop) for loop in reducing)
    if not Facts.of(program).proves(has_terms):
        body = (*nest(own, (replace(init, where=(negate(has_terms), *init.where)),)), *body)
    return swap(program, anchor, body)
