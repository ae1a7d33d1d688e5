"""Finds statements and names in a program, and puts new ones in their place."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tir.ir.arith import extreme
from tir.ir.expr import Expr, Load, Var
from tir.ir.nodes import Node, Stmt, per_node
from tir.ir.program import Program
from tir.ir.stmt import Block, Body, For, Unravel, new_id
from tir.ir.traversal import find, rebuild, rewrite, size_names, variables

T = TypeVar("T")
Path: TypeAlias = tuple[For | Unravel, ...]  # the statements around one, outermost first


def substitute(root: T, values: Mapping[str, Expr]) -> T:
    """Replaces variables. In a block these are the loops' variables, so its own are left alone."""

    def visit(node: Any) -> Any:
        if isinstance(node, Var):
            return values.get(node.name, node)
        if isinstance(node, Block):
            return replace(node, axes=rebuild(node.axes, visit), where=rebuild(node.where, visit))
        return rebuild(node, visit)

    return visit(root)  # type: ignore[no-any-return]


def swap(root: T, old: Stmt, new: Stmt | Body) -> T:
    """Replaces one statement, found by identity, and drops the loops that this leaves empty."""

    def visit(node: Any) -> Any:
        if node is old:
            return new
        if isinstance(node, For | Unravel) and (body := rebuild(node.body, visit)) is not node.body:
            return replace(node, body=body) if body else ()
        return node

    if not isinstance(root, Program):
        return rebuild(root, visit)
    at = places(root, Identity(id(old)))[0]
    return replace(
        root, body=(*root.body[:at], *rebuild(root.body[at : at + 1], visit), *root.body[at + 1 :])
    )


class Identity(NamedTuple):
    """Stands for one statement among those that equal it."""

    address: int


@per_node
def contents(stmt: Stmt) -> frozenset[object]:
    """The identities of the statements in one, the ids of its loops, and the names of its blocks
    and of their buffers.
    """
    inside = list(find(stmt, Stmt))
    own = (one.name if isinstance(one, Block) else getattr(one, "id", None) for one in inside)
    prefetched = (name for one in inside for name, _ in getattr(one, "prefetches", ()))
    return frozenset((*(Identity(id(one)) for one in inside), *own, *touched(stmt), *prefetched))


@per_node
def _all_contents(program: Program) -> list[frozenset[object]]:
    return list(map(contents, program.body))


def places(program: Program, *keys: object) -> list[int]:
    """Where the outermost statements are whose `contents` have any of these.

    A step looks no further than it must.
    """
    return [at for at, found in enumerate(_all_contents(program)) if not found.isdisjoint(keys)]


def changed_nests(before: Program, after: Program) -> Body:
    """The outermost statements of `after` that are not `before`'s own."""
    old = set(map(id, before.body))
    return tuple(stmt for stmt in after.body if id(stmt) not in old)


def holding(program: Program, *keys: object) -> Body:
    return tuple(program.body[at] for at in places(program, *keys))


def rewrite_holding(
    program: Program, key: object, rule: Callable[[Any], Any], kind: type[Node]
) -> Program:
    """`rewrite`, in just the outermost statements that hold a loop, block or buffer."""
    body = list(program.body)
    for at in reversed(places(program, key)):
        body[at : at + 1] = rewrite((body[at],), rule, kind)
    return replace(program, body=tuple(body))


def paths(body: Body, path: Path = ()) -> Iterator[tuple[Stmt, Path]]:
    """Every statement, with the loops around it."""
    for stmt in body:
        yield stmt, path
        if isinstance(stmt, For | Unravel):
            yield from paths(stmt.body, (*path, stmt))


def path_to(program: Program, wanted: Stmt) -> Path:
    return next(
        path for stmt, path in paths(holding(program, Identity(id(wanted)))) if stmt is wanted
    )


def block_named(root: object, name: str) -> Block:
    return next(
        block
        for block in find(holding(root, name) if isinstance(root, Program) else root, Block)
        if block.name == name
    )


def bound_by(loops: Path) -> list[str]:
    return [
        name for loop in loops for name in ((loop.var,) if isinstance(loop, For) else loop.vars)
    ]


def hull(bound: Expr, loops: Sequence[For | Unravel], greatest: bool) -> Expr | None:
    """A bound on an index over all iterations of these loops."""
    found: Expr | None = bound
    for loop in reversed(loops):
        ranges = (
            [(loop.var, loop.start, loop.stop)]
            if isinstance(loop, For)
            else [(var, 0, n) for var, n in zip(loop.vars, loop.extents, strict=True)]
        )
        for var, start, stop in ranges:
            found = None if found is None else extreme(found, var, start, stop, greatest)
    return found


def nest(loops: Path | list[For], body: Body) -> Body:
    """These loops, one in the other, around another body."""
    for loop in reversed(loops):
        body = (replace(loop, body=body),)
    return body


def copies(loops: Path) -> Path:
    """Loops like these, which no handle refers to."""
    return tuple(
        replace(loop, id=new_id(), prefetches=(), stages=1, intrinsic=None)
        if isinstance(loop, For)
        else replace(loop, id=new_id())
        for loop in loops
    )


def reads(block: Block) -> list[Load]:
    """What a block reads, besides the target of its reducer."""
    return list(find((block.when, block.value, block.target.indices), Load))


def written(root: object) -> set[str]:
    return {block.target.buffer for block in find(root, Block)}


def touched(root: object) -> set[str]:
    return {load.buffer for load in find(root, Load)}


def entry_guards(loop: For) -> tuple[Expr, ...]:
    """The guards that all blocks in a loop share and that are known at its start.

    Its bounds are read only if they hold.
    """
    first, *others = find(loop, Block)
    inner = inner_names(loop)
    return tuple(
        test
        for test in first.where
        if not variables(test) & inner and all(test in other.where for other in others)
    )


def inner_names(root: object) -> set[str]:
    """The variables of the loops in a statement."""
    return {loop.var for loop in find(root, For)} | {
        name for unravel in find(root, Unravel) for name in unravel.vars
    }


def global_names(program: Program) -> set[str]:
    return {
        *program.buffers,
        *(param.name for param in program.params),
        *size_names((program.params, program.assumptions)),
    }


def all_names(program: Program) -> set[str]:
    """What a new buffer may not be called, nor its block."""
    return global_names(program).union(*map(_own_names, program.body))


@per_node
def _own_names(stmt: Stmt) -> set[str]:
    return inner_names(stmt) | {
        name for block in find(stmt, Block) for name in (block.name, *block.bindings)
    }


def fresh(name: str, taken: Collection[str]) -> str:
    """`name`, or if that is taken, `name_1`, `name_2`..."""
    return next(
        one
        for one in itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
        if one not in taken
    )


def claim(name: str, taken: set[str]) -> str:
    """A fresh name, which is then taken."""
    taken.add(name := fresh(name, taken))
    return name
