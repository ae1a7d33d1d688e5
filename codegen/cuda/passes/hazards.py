"""Which statements of a kernel touch one element from different threads."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tir.analysis.facts import Facts
from tir.analysis.sites import guarded_loads
from tir.codegen.cuda.nodes import AXES, Across, leaves
from tir.codegen.nodes import Call, If, Let, Store, allocated
from tir.ir.arith import is_affine
from tir.ir.expr import Expr, Load, Var, op
from tir.ir.nodes import Stmt
from tir.ir.stmt import BLOCK_AXES, Body, For
from tir.ir.traversal import variables
from tir.ir.tree import substitute, touched


@dataclass(frozen=True)
class Access:
    stmt: Stmt
    path: tuple[Stmt, ...]
    position: tuple[int, ...]
    load: Load
    is_write: bool
    tests: tuple[Expr, ...]  # what holds when it happens


def accesses(kernel: Body) -> Iterator[Access]:
    """Those of memory that threads share."""
    own = set(allocated(kernel))
    for stmt, path, position in leaves(kernel):
        known = tuple(test for one in path for test in _inside(one))
        found: list[tuple[Load, bool, tuple[Expr, ...]]] = []
        if isinstance(stmt, Let):
            found = [(load, False, tests) for load, tests in guarded_loads(stmt.value)]
        elif isinstance(stmt, Call):
            tile = tuple(
                test
                for name, extent in stmt.tile
                for test in (op(">=", Var(name), 0), op("<", Var(name), extent))
            )
            found = [
                (load, load is stmt.target, (*stmt.guards, *tile))
                for load in (stmt.target, *stmt.sources)
            ]
        elif isinstance(stmt, Store):
            parts = enumerate((*stmt.guards, stmt.value, *stmt.target.indices))
            found = [
                (load, False, tests)
                for at, part in parts
                for load, tests in guarded_loads(part, stmt.guards[:at])
            ]
            found.append(
                (stmt.target, True, stmt.writers if isinstance(stmt, Across) else stmt.guards)
            )
        yield from (
            Access(stmt, path, position, load, is_write, known + tests)
            for load, is_write, tests in found
            if load.buffer not in own
        )


def _inside(stmt: Stmt) -> list[Expr]:
    match stmt:
        case For(var, start, stop):
            return [op(">=", Var(var), start), op("<", Var(var), stop)]
        case Let(var, value):
            return [op("==", Var(var), value)]
    return [stmt.test] if isinstance(stmt, If) else []


def shared_depth(first: Access, second: Access) -> int:
    """How many statements are around both."""
    most = min(len(first.path), len(second.path))
    return next(
        (depth for depth in range(most) if first.position[depth] != second.position[depth]), most
    )


class Hazards:
    def __init__(
        self, facts: Facts, extents: dict[str, Expr], independent: Collection[str]
    ) -> None:
        """`independent` are the variables of bound loops whose iterations are known never to touch
        one element.
        """
        self.facts, self.extents, self.independent = facts, extents, independent

    def exists(
        self,
        first: Access,
        second: Access,
        carrier: int | None,
        differing: Collection[str],
        equal: Collection[str],
    ) -> bool:
        """Whether two threads that differ along one of some axes, and are equal along others, may
        touch one element.

        The second is in a later iteration of the loop at depth `carrier`, or if that is None, in
        the same iteration of all.
        """
        differing = [axis for axis in differing if self.extents[axis] != 1]
        if (
            not differing
            or first.load.buffer != second.load.buffer
            or not (first.is_write or second.is_write)
        ):
            return False
        depth = shared_depth(first, second) if carrier is None else carrier
        own = {axis for axis in AXES if axis not in equal and self.extents[axis] != 1}
        tests: list[Expr] = []
        for stmt in second.path[:depth]:
            if isinstance(stmt, Let) and stmt.var in self.independent and is_affine(stmt.value):
                tests += [
                    op("==", Var(axis), Var(f"{axis}'")) for axis in variables(stmt.value) & own
                ]
                own -= variables(stmt.value) & set(AXES)
            elif isinstance(stmt, Let) and (variables(stmt.value) & own or touched(stmt.value)):
                own.add(stmt.var)
        own |= {stmt.var for stmt in second.path[depth:] if isinstance(stmt, For | Let)} | set(
            dict(getattr(second.stmt, "tile", ()))
        )
        primed: dict[str, Expr] = {name: Var(f"{name}'") for name in own}
        ranges = [
            test
            for axis in AXES
            for test in (op(">=", Var(axis), 0), op("<", Var(axis), self.extents[axis]))
        ]
        tests += [*ranges, *first.tests, *substitute((*ranges, *second.tests), primed)]
        tests += [
            op("==", a, b)
            for a, b in zip(
                first.load.indices, substitute(second.load.indices, primed), strict=True
            )
        ]
        if carrier is not None and isinstance(loop := second.path[carrier], For):
            tests.append(op("<", Var(loop.var), primed[loop.var]))
        facts = self.facts.given(tests)
        return any(
            facts.allow([op("!=", Var(axis), primed[axis])]) for axis in differing if axis in primed
        )

    def across_blocks(self, first: Access, second: Access) -> bool:
        carriers = [
            depth
            for depth in range(shared_depth(first, second))
            if isinstance(first.path[depth], For)
        ]
        return any(
            self.exists(first, second, carrier, BLOCK_AXES, ()) for carrier in (None, *carriers)
        )
