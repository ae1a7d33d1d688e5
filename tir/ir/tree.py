"""Finds statements and names in a program, and puts new ones in their place."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tir.ir.arith import extreme
from tir.ir.expr import Expr, Load, Value, Var
from tir.ir.nodes import Node, Stmt, per_node
from tir.ir.program import Program
from tir.ir.stmt import Block, Body, For, Unravel, new_id
from tir.ir.traversal import find, rebuild, rewrite, size_names, variables, variables_of

T = TypeVar("T")
Path: TypeAlias = tuple[For | Unravel, ...]  # the statements around one, outermost first


def substitute(root: T, values: Mapping[str, Expr]) -> T:
    """Replaces variables. In a block these are the loops' variables, so its own are left alone."""
    if all(type(value) is Var and value.name == name for name, value in values.items()):
        return root  # as for a block whose axes are still its loops
    return _substituted(values, root)  # type: ignore[no-any-return]


def _substituted(values: Mapping[str, Expr], node: Any) -> Any:
    if isinstance(node, Var):
        return values.get(node.name, node)
    if isinstance(node, Value) and variables_of(node).isdisjoint(values):
        return node
    visit = functools.partial(_substituted, values)
    if isinstance(node, Block):
        return replace(node, axes=rebuild(node.axes, visit), where=rebuild(node.where, visit))
    return rebuild(node, visit)


def swap(root: T, old: Stmt, new: Stmt | Body) -> T:
    """Replaces one statement, found by identity, and drops the loops that this leaves empty."""

    def visit(node: Any) -> Any:
        if node is old:
            return new
        if not isinstance(node, For | Unravel):
            return node
        body = rebuild(node.body, visit)
        if body is node.body:
            return node
        return replace(node, body=body) if body else ()

    if not isinstance(root, Program):
        return rebuild(root, visit)
    at = places(root, Identity(id(old)))[0]
    changed = rebuild((root.body[at],), visit)
    return replace(root, body=(*root.body[:at], *changed, *root.body[at + 1 :]))


class Identity(NamedTuple):
    """Stands for one statement among those that equal it."""

    address: int


@per_node
def buffers_in(stmt: Stmt) -> tuple[str, ...]:
    """The buffers that a statement accesses or prefetches, in the order written."""
    accessed = [load.buffer for load in find(stmt, Load)]
    prefetched = [name for loop in find(stmt, For) for name, _ in loop.prefetches]
    return tuple(dict.fromkeys(accessed + prefetched))


@per_node
def contents(stmt: Stmt) -> frozenset[object]:
    """The keys by which `places` finds a statement.

    They are the `Identity` of each statement in it, the ids of its loops, and the names of its
    blocks and buffers.
    """
    keys: set[object] = set(buffers_in(stmt))
    for inner in find(stmt, Stmt):
        keys.add(Identity(id(inner)))
        if isinstance(inner, Block):
            keys.add(inner.name)
        elif isinstance(inner, For | Unravel):
            keys.add(inner.id)
    return frozenset(keys)


class _Index:
    """Finds outermost statements by their `contents`.

    A step makes a program and asks it a few questions, for which a scan is cheaper than a table.
    Parsing and lowering ask one program about every block, for which scans would be quadratic.
    """

    SCANS_BEFORE_TABLE = 32

    def __init__(self, body: Body) -> None:
        self.contents = list(map(contents, body))
        self.scans = 0

    def places(self, keys: tuple[object, ...]) -> list[int]:
        if self.scans < self.SCANS_BEFORE_TABLE:
            self.scans += 1
            wanted = frozenset(keys)
            return [at for at, found in enumerate(self.contents) if not found.isdisjoint(wanted)]
        return sorted({at for key in keys for at in self.table.get(key, ())})

    @functools.cached_property
    def table(self) -> dict[object, list[int]]:
        table: dict[object, list[int]] = {}
        for at, keys in enumerate(self.contents):
            for key in keys:
                table.setdefault(key, []).append(at)
        return table


@per_node
def _index(program: Program) -> _Index:
    return _Index(program.body)


def places(program: Program, *keys: object) -> list[int]:
    """The positions of the outermost statements whose `contents` have any of these keys."""
    return _index(program).places(keys)


def changed_nests(before: Program, after: Program) -> Body:
    """The outermost statements of `after` that are not `before`'s own."""
    old = set(map(id, before.body))
    return tuple(stmt for stmt in after.body if id(stmt) not in old)


def holding(program: Program, *keys: object) -> Body:
    """The outermost statements at the `places` of these keys."""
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
    nests = holding(program, Identity(id(wanted)))
    return next(path for stmt, path in paths(nests) if stmt is wanted)


def block_named(root: object, name: str) -> Block:
    searched = holding(root, name) if isinstance(root, Program) else root
    return next(block for block in find(searched, Block) if block.name == name)


def bound_by(loops: Path) -> list[str]:
    """The variables to which these loops give values."""
    return [var for loop in loops for var, _, _ in ranges_of(loop)]


def ranges_of(loop: For | Unravel) -> list[tuple[str, Expr, Expr]]:
    """Each variable of a loop, with its start and its stop."""
    if isinstance(loop, For):
        return [(loop.var, loop.start, loop.stop)]
    return [(var, 0, extent) for var, extent in zip(loop.vars, loop.extents, strict=True)]


def hull(bound: Expr, loops: Sequence[For | Unravel], greatest: bool) -> Expr | None:
    """A bound on an index over all iterations of these loops."""
    for loop in reversed(loops):
        for var, start, stop in ranges_of(loop):
            found = extreme(bound, var, start, stop, greatest)
            if found is None:
                return None
            bound = found
    return bound


def nest(loops: Path | list[For], body: Body) -> Body:
    """These loops, one in the other, around another body."""
    for loop in reversed(loops):
        body = (replace(loop, body=body),)
    return body


def copies(loops: Path) -> Path:
    """Loops like these, which no handle refers to."""

    def copy(loop: For | Unravel) -> For | Unravel:
        if isinstance(loop, Unravel):
            return replace(loop, id=new_id())
        return replace(loop, id=new_id(), prefetches=(), stages=1, intrinsic=None)

    return tuple(map(copy, loops))


def reads(block: Block) -> list[Load]:
    """What a block reads, besides the target of its reducer."""
    return list(find((block.when, block.value, block.target.indices), Load))


def written(root: object) -> set[str]:
    return {block.target.buffer for block in find(root, Block)}


def touched(root: object) -> set[str]:
    return {load.buffer for load in find(root, Load)}


def loop_with_id(program: Program, loop_id: int) -> For:
    """A loop as it is in this program. Steps rebuild loops, but keep their ids."""
    return next(loop for loop in find(holding(program, loop_id), For) if loop.id == loop_id)


def axis_loops(block: Block, path: Path) -> dict[str, For]:
    """For each axis of a block that is just the variable of one of these loops, that loop."""
    loops: dict[Expr, For] = {Var(loop.var): loop for loop in path if isinstance(loop, For)}
    return {axis.name: loops[axis.value] for axis in block.axes if axis.value in loops}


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
    return set(bound_by((*find(root, For), *find(root, Unravel))))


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
    return variable_names(stmt) | {block.name for block in find(stmt, Block)}


def variable_names(root: object) -> set[str]:
    """The variables of the loops in a statement, and the axes of its blocks."""
    return inner_names(root) | {axis.name for block in find(root, Block) for axis in block.axes}


def fresh(name: str, taken: Collection[str]) -> str:
    """`name`, or if that is taken, `name_1`, `name_2`..."""
    numbered = (f"{name}_{number}" for number in itertools.count(1))
    return next(one for one in itertools.chain([name], numbered) if one not in taken)


def claim(name: str, taken: set[str]) -> str:
    """A fresh name, which is then taken."""
    name = fresh(name, taken)
    taken.add(name)
    return name
