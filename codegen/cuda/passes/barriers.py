"""Places a barrier wherever one thread depends on another, and makes every thread reach each."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from tir.codegen.cuda.nodes import Across, Atomic, Barrier, Position, located
from tir.codegen.cuda.passes.hazards import Access, Hazards, accesses, shared_depth
from tir.codegen.nodes import Let, Store
from tir.errors import TargetLimit
from tir.ir.arith import extreme, in_range, is_affine
from tir.ir.expr import Expr, Var, all_of, select
from tir.ir.nodes import Stmt
from tir.ir.stmt import BLOCK_AXES, THREAD_AXES, Body, For
from tir.ir.traversal import find, rebuild, rewrite, variables
from tir.ir.tree import substitute, touched

# Where the barriers are, by the position of the statement whose body holds them. One that was there
# already has its own number in that body, and a new one is half way between two numbers.
Places = dict[Position, set[float]]


class _Conflict(NamedTuple):
    """Two accesses that need a barrier between them, if two threads can touch one element."""

    first: Access
    second: Access
    depth: int  # of the body in which the barrier would stand
    carrier: int | None  # the depth of the loop in whose later iteration `second` runs, if it does


def place_barriers(kernel: Body, hazards: Hazards, shared: Collection[str]) -> Body:
    """`shared` names the buffers in shared memory."""
    places: Places = {}
    for stmt, _, position in located(kernel):
        in_body = places.setdefault(position[:-1], set())
        if isinstance(stmt, Barrier):
            in_body.add(position[-1])

    # The deepest come first, as their barriers may serve the others too.
    def urgency(conflict: _Conflict) -> tuple[int, bool, Position]:
        return -conflict.depth, conflict.carrier is not None, conflict.second.position

    for conflict in sorted(_conflicts(kernel, hazards, shared), key=urgency):
        first, second, depth, carrier = conflict
        if _is_separated(conflict, places):
            continue
        if hazards.exists(first, second, carrier, THREAD_AXES, BLOCK_AXES):
            if carrier is None:
                following = second.position[depth]
            else:  # at the end of the loop's body
                following = len(getattr(first.path[carrier], "body", ()))
            places[first.position[:depth]].add(following - 0.5)

    return _in_lockstep(_with_barriers(kernel, (), places), hazards.extents, {})


def _conflicts(kernel: Body, hazards: Hazards, shared: Collection[str]) -> Iterator[_Conflict]:
    for first, second in itertools.product(list(accesses(kernel)), repeat=2):
        buffer = first.load.buffer
        if buffer != second.load.buffer or not (first.is_write or second.is_write):
            continue
        if buffer not in shared and hazards.across_blocks(first, second):
            raise TargetLimit(
                f"two blocks of one launch would use the same element of {buffer}, and"
                " blocks cannot wait for each other. The loops that order them must stand outside"
                " every bound loop; see fission and reorder."
            )
        depth = shared_depth(first, second)
        if first.position < second.position:
            yield _Conflict(first, second, depth, carrier=None)
        is_one_atomic = first.stmt is second.stmt and isinstance(first.stmt, Atomic)
        if is_one_atomic and first.is_write and second.is_write:
            continue
        for at in range(depth):
            if isinstance(first.path[at], For):
                yield _Conflict(first, second, at + 1, carrier=at)


def _is_separated(conflict: _Conflict, places: Places) -> bool:
    """Whether every way from the first access to the second passes a barrier already."""
    first, second, depth, carrier = conflict
    if carrier is None:
        start, stop = first.position[depth], second.position[depth]
        if any(start < place < stop for place in places[first.position[:depth]]):
            return True
        depth += 1

    def distances(access: Access) -> Iterator[float]:
        """From an access to each barrier in the bodies around it. One after it is positive."""
        for at in range(depth, len(access.position)):
            for place in places[access.position[:at]]:
                yield place - access.position[at]

    follows_first = any(distance > 0 for distance in distances(first))
    return follows_first or any(distance < 0 for distance in distances(second))


def _with_barriers(body: Body, position: Position, places: Places) -> Body:
    result: list[Stmt] = []
    for at, stmt in enumerate(body):
        if inner := getattr(stmt, "body", ()):
            inner = _with_barriers(inner, (*position, at), places)
            stmt = replace(stmt, body=inner)  # type: ignore[type-var]
        result.append(stmt)
        if at + 0.5 in places[position]:
            result.append(Barrier())
    return tuple(result)


def _in_lockstep(body: Body, extents: dict[str, Expr], varying: dict[str, Expr | None]) -> Body:
    """Gives each loop with a barrier in it the same range in all threads.

    `varying` has the variables that differ among the threads, each with its value in terms of the
    hardware's axes, or None if it has no affine one.
    """

    def varies(root: object) -> bool:
        return bool(variables(root) & {*varying, *THREAD_AXES})

    def in_axes(expr: Expr) -> Expr | None:
        known = {name: value for name, value in varying.items() if value is not None}
        if not is_affine(expr) or variables(expr) & (varying.keys() - known):
            return None
        return substitute(expr, known)

    def widest(bound: Expr, greatest: bool) -> Expr:
        found = in_axes(bound)
        for axis in THREAD_AXES:
            found = None if found is None else extreme(found, axis, 0, extents[axis], greatest)
        if found is None:
            raise TargetLimit(
                f"threads must wait for each other inside a loop whose bound, {bound}, each"
                " computes from its own data"
            )
        return found

    def visit(stmt: Stmt) -> Stmt:
        inside: Body = getattr(stmt, "body", ())
        if not any(isinstance(one, Barrier | Across) for one in find(inside, Stmt)):
            return stmt
        varying_inside = dict(varying)
        if isinstance(stmt, For | Let):
            varying_inside.pop(stmt.var, None)
        if isinstance(stmt, Let) and varies(stmt.value):
            varying_inside[stmt.var] = in_axes(stmt.value)
        elif isinstance(stmt, For) and varies((stmt.start, stmt.stop)):
            inside = _only_where(inside, in_range(Var(stmt.var), stmt.start, stmt.stop))
            start, stop = widest(stmt.start, greatest=False), widest(stmt.stop, greatest=True)
            stmt = replace(stmt, start=start, stop=stop)
        inside = _in_lockstep(inside, extents, varying_inside)
        return replace(stmt, body=inside)  # type: ignore[type-var]

    return rebuild(body, visit)


def _only_where(body: Body, tests: tuple[Expr, ...]) -> Body:
    """Threads that fail the tests still reach every barrier, but touch no memory.

    A bound from data is 0 for them.
    """

    def guarded(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, Let) and touched(stmt.value):
            return replace(stmt, value=select(all_of(tests), stmt.value, 0))
        if isinstance(stmt, Store) and not isinstance(stmt, Across):
            return replace(stmt, guards=(*tests, *stmt.guards))
        return None

    return rewrite(body, guarded, Stmt)
