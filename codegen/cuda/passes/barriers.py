"""Places a barrier wherever one thread depends on another, and makes every thread reach each."""

import itertools
from collections.abc import Collection
from dataclasses import replace

from tir.codegen.cuda.nodes import Across, Atomic, Barrier, leaves
from tir.codegen.cuda.passes.hazards import Access, Hazards, accesses, shared_depth
from tir.codegen.nodes import Let, Store
from tir.errors import TargetLimit
from tir.ir.arith import extreme, is_affine
from tir.ir.expr import Expr, Var, all_of, op, select
from tir.ir.nodes import Stmt
from tir.ir.stmt import BLOCK_AXES, THREAD_AXES, Body, For
from tir.ir.traversal import find, rebuild, rewrite, variables
from tir.ir.tree import substitute, touched

Position = tuple[int, ...]


def place_barriers(kernel: Body, hazards: Hazards, shared: Collection[str]) -> Body:
    pairs = [
        (a, b)
        for a, b in itertools.product(list(accesses(kernel)), repeat=2)
        if a.load.buffer == b.load.buffer and (a.is_write or b.is_write)
    ]
    wanted: list[
        tuple[int, int | None, Access, Access]
    ] = []  # the depth of the body for the barrier, and the carrier
    for a, b in pairs:
        if a.load.buffer not in shared and hazards.across_blocks(a, b):
            raise TargetLimit(
                f"two blocks of one launch would use the same element of {a.load.buffer}, and"
                " blocks cannot wait for each other. The loops that order them must stand outside"
                " every bound loop; see fission and reorder."
            )
        depth = shared_depth(a, b)
        wanted += [(depth, None, a, b)] * (a.position < b.position)
        if not (a.stmt is b.stmt and isinstance(a.stmt, Atomic) and a.is_write and b.is_write):
            wanted += [(at + 1, at, a, b) for at in range(depth) if isinstance(a.path[at], For)]

    barriers: dict[
        Position, set[float]
    ] = {}  # by body: at a child's number, or half way between two
    for stmt, _, position in leaves(kernel):
        barriers.setdefault(position[:-1], set()).update(position[-1:] * isinstance(stmt, Barrier))
    for depth, carrier, a, b in sorted(
        wanted, key=lambda one: (-one[0], one[1] is not None, one[3].position)
    ):
        after, before = (
            [
                (one.position[:at], one.position[at])
                for at in range(depth + (carrier is None), len(one.position))
            ]
            for one in (a, b)
        )
        is_covered = any(place > at for body, at in after for place in barriers[body])
        is_covered |= any(place < at for body, at in before for place in barriers[body])
        own = barriers[a.position[:depth]]
        is_covered |= carrier is None and any(
            a.position[depth] < place < b.position[depth] for place in own
        )
        if not is_covered and hazards.exists(a, b, carrier, THREAD_AXES, BLOCK_AXES):
            own.add(
                b.position[depth] - 0.5
                if carrier is None
                else len(getattr(a.path[carrier], "body", ())) - 0.5
            )

    def inserted(body: Body, position: Position) -> Body:
        result: list[Stmt] = []
        for at, stmt in enumerate(body):
            if inner := getattr(stmt, "body", ()):
                with_barriers = inserted(inner, (*position, at))
                stmt = replace(stmt, body=with_barriers)  # type: ignore[type-var]
            result.append(stmt)
            if at + 0.5 in barriers[position]:
                result.append(Barrier())
        return tuple(result)

    return _in_lockstep(inserted(kernel, ()), hazards.extents, {})


def _in_lockstep(body: Body, extents: dict[str, Expr], varying: dict[str, Expr | None]) -> Body:
    """Gives each loop with a barrier in it the same range in all threads.

    `varying` has the variables that differ among them.
    """

    def spelled(expr: Expr) -> Expr | None:
        """In terms of the hardware's axes."""
        known = {name: value for name, value in varying.items() if value is not None}
        return (
            substitute(expr, known)
            if is_affine(expr) and not variables(expr) & (varying.keys() - known)
            else None
        )

    def widest(bound: Expr, greatest: bool) -> Expr:
        found = spelled(bound)
        for axis in THREAD_AXES:
            found = None if found is None else extreme(found, axis, 0, extents[axis], greatest)
        if found is None:
            raise TargetLimit(
                f"threads must wait for each other inside a loop whose bound, {bound}, each"
                " computes from its own data"
            )
        return found

    def visit(stmt: Stmt) -> Stmt:
        inner = {
            name: value for name, value in varying.items() if name != getattr(stmt, "var", None)
        }
        if not any(
            isinstance(one, Barrier | Across) for one in find(getattr(stmt, "body", ()), Stmt)
        ):
            return stmt
        if isinstance(stmt, Let) and variables(stmt.value) & {*varying, *THREAD_AXES}:
            inner[stmt.var] = spelled(stmt.value)
        elif isinstance(stmt, For) and variables((stmt.start, stmt.stop)) & {
            *varying,
            *THREAD_AXES,
        }:
            tests = op(">=", Var(stmt.var), stmt.start), op("<", Var(stmt.var), stmt.stop)
            guarded = _only_where(stmt.body, tests)
            stmt = replace(
                stmt, start=widest(stmt.start, False), stop=widest(stmt.stop, True), body=guarded
            )
        return replace(stmt, body=_in_lockstep(stmt.body, extents, inner))  # type: ignore[type-var, attr-defined]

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
