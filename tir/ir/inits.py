"""Where the init of a reduction runs.

It runs just before the block's outermost reduction loop, in copies of the other loops inside that
one, and under the guards that mention no reduction loop. So it follows every split and reorder, and
runs even if no update does.
"""

from dataclasses import replace
from typing import TypeVar

from tir.errors import ProgramError
from tir.ir.expr import const
from tir.ir.nodes import Stmt
from tir.ir.operators import identity
from tir.ir.stmt import Block, Body, For, Unravel
from tir.ir.traversal import rebuild, variables, with_fields
from tir.ir.tree import Path, bound_by, copies, nest, paths

T = TypeVar("T")


def init_name(block: str) -> str:
    """Not an identifier, so that it can be no other block's name."""
    return f"{block} (init)"


def reduction_vars(block: Block, path: Path) -> set[str]:
    """The variables of the loops that feed the axes a block reduces over."""
    names = variables([axis.value for axis in block.axes if axis.name in block.over])
    for loop in path:
        if isinstance(loop, Unravel) and names & set(loop.vars):
            names |= {*loop.vars, *loop.pieces}
    return names


def init_of(block: Block, path: Path) -> tuple[int, Path, Block]:
    """How many loops the init shares with its block, the loops of its own, and the init itself."""
    assert block.reducer is not None
    reducing = reduction_vars(block, path)
    spatial = [not reducing & set(bound_by((loop,))) for loop in path]
    shared = spatial.index(False) if False in spatial else len(path)
    own = tuple(loop for loop, keep in zip(path[shared:], spatial[shared:], strict=True) if keep)
    axes = tuple(axis for axis in block.axes if axis.name not in block.over)
    bounds = [(loop.start, loop.stop) if isinstance(loop, For) else loop.extents for loop in own]
    if variables((axes, bounds)) & reducing or variables(block.target) & set(block.over):
        raise ProgramError(
            f"block {block.name} has no place for its init: the elements it writes depend on its"
            " reduction loops"
        )
    value = const(identity(block.reducer, block.target.dtype), block.target.dtype)
    where = tuple(test for test in block.where if not variables(test) & reducing)
    return shared, copies(own), Block(init_name(block.name), axes, block.target, value, where=where)


def expand(body: Body, names: dict[str, str] | None = None) -> Body:
    """The body with its inits as blocks of their own.

    `names` gives some blocks the names for their inits. With it, the other inits stay implicit.
    """
    inits_before: dict[int, Body] = {}  # by the identity of the statement that they precede
    expanded = set()
    for block, path in paths(body):
        if not isinstance(block, Block) or not block.over:
            continue
        if names is not None and block.name not in names:
            continue
        shared, loops, init = init_of(block, path)
        if names is not None:
            init = replace(init, name=names[block.name])
        anchor = id((*path, block)[shared])
        inits_before[anchor] = inits_before.get(anchor, ()) + nest(loops, (init,))
        expanded.add(block.name)

    def visit(stmt: Stmt) -> Body:
        new = stmt
        if isinstance(stmt, For | Unravel):
            new = with_fields(stmt, body=rebuild(stmt.body, visit))
        elif isinstance(stmt, Block) and stmt.name in expanded:
            new = replace(stmt, over=())
        return (*inits_before.get(id(stmt), ()), new)

    return rebuild(body, visit) if expanded else body
