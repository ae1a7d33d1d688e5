"""Gives statements other names, and moves their accesses by constant offsets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tir.ir.expr import Load, Op, Scalar, Value, Var
from tir.ir.forms import Corners, shifted, uses_data
from tir.ir.nodes import Node
from tir.ir.stack import recursive
from tir.ir.stmt import Axis, Block, Body, For, Unravel, new_id
from tir.ir.traversal import rebuild, rewrite


def moved(body: Body, corners: Corners, sign: int) -> Body:
    """The statements with the corners added to the indices of their buffers, or subtracted."""

    def rule(load: Load) -> Load | None:
        if load.buffer not in corners:
            return None
        return replace(load, indices=shifted(load.indices, corners[load.buffer], sign))

    return rewrite(body, rule, Load) if corners else body


def renamed(body: Body, data: Mapping[str, str], blocks: Mapping[str, str]) -> Body:
    """A copy, to whose loops no handle refers. `data` has a name for each buffer and scalar."""

    @recursive
    def visit(node: Any) -> Any:
        if isinstance(node, Value) and not uses_data(node):
            return node
        match node:
            case Op(name, args, dtype):
                return Op(name, tuple(map(visit, args)), dtype)
            case Load(buffer, indices, dtype):
                return Load(data[buffer], tuple(map(visit, indices)), dtype)
            case Scalar(name, dtype):
                return Scalar(data[name], dtype)
            case Block(name):
                return replace(rebuild(node, visit), name=blocks[name])
            case For(prefetches=prefetches):
                fetched = tuple((data[name], ahead) for name, ahead in prefetches)
                return replace(rebuild(node, visit), prefetches=fetched, id=new_id())
            case Unravel():
                return replace(rebuild(node, visit), id=new_id())
        return rebuild(node, visit) if isinstance(node, Node) else node

    return rebuild(body, visit)


def with_variables_renamed(body: Body, names: Mapping[str, str]) -> Body:
    """Renames the variables of loops and blocks, where they are bound and where they are used."""

    def new(*old: str) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in old)

    def rule(node: Node) -> Node | None:
        match node:
            case Var(name) | Axis(name) if name in names:
                return replace(node, name=names[name])
            case For(var) if var in names:
                return replace(node, var=names[var])
            case Unravel(pieces, own):
                return replace(node, pieces=new(*pieces), vars=new(*own))
            case Block(over=over):
                return replace(node, over=new(*over))
        return None

    return rewrite(body, rule) if names else body
