"""Which statements of a kernel touch one element from different threads."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tir.analysis.facts import Facts
from tir.analysis.sites import guarded_loads
from tir.codegen.cuda.nodes import AXES, Across, Position, located
from tir.codegen.nodes import Call, If, Let, Store, allocated
from tir.ir.arith import in_range, is_affine
from tir.ir.expr import Expr, Load, Var, all_of, op
from tir.ir.nodes import Stmt
from tir.ir.stmt import BLOCK_AXES, Body, For
from tir.ir.traversal import variables
from tir.ir.tree import substitute, touched


@dataclass(frozen=True)
class Access:
    stmt: Stmt
    path: Body  # the statements around it
    position: Position
    load: Load
    is_write: bool
    tests: tuple[Expr, ...]  # what holds when it happens


def accesses(kernel: Body) -> Iterator[Access]:
    """The accesses of memory that threads share."""
    private = set(allocated(kernel))
    for stmt, path, position in located(kernel):
        known = tuple(test for one in path for test in _known_inside(one))
        for load, is_write, tests in _own_accesses(stmt):
            if load.buffer not in private:
                yield Access(stmt, path, position, load, is_write, known + tests)


def _own_accesses(stmt: Stmt) -> Iterator[tuple[Load, bool, tuple[Expr, ...]]]:
    """Each element that it touches outside its body, whether it writes that, and on what tests."""
    if isinstance(stmt, Let):
        for load, tests in guarded_loads(stmt.value):
            yield load, False, tests
    elif isinstance(stmt, Call):
        in_tile = [test for name, extent in stmt.tile for test in in_range(Var(name), 0, extent)]
        for load in (stmt.target, *stmt.sources):
            yield load, load is stmt.target, (*stmt.guards, *in_tile)
    elif isinstance(stmt, Store):
        # A guard is evaluated only if those before it hold, and the rest only if all do.
        for at, part in enumerate((*stmt.guards, stmt.value, *stmt.target.indices)):
            for load, tests in guarded_loads(part, stmt.guards[:at]):
                yield load, False, tests
        yield stmt.target, True, stmt.writers if isinstance(stmt, Across) else stmt.guards


def _known_inside(stmt: Stmt) -> list[Expr]:
    match stmt:
        case For(var, start, stop):
            return [*in_range(Var(var), start, stop)]
        case Let(var, value):
            return [op("==", Var(var), value)]
        case If(test):
            return [test]
    return []


def shared_depth(first: Access, second: Access) -> int:
    """How many statements are around both."""
    most = min(len(first.path), len(second.path))
    for depth in range(most):
        if first.position[depth] != second.position[depth]:
            return depth
    return most


@dataclass(frozen=True)
class Hazards:
    """Asks isl about two threads of one kernel. The second one's variables have primed names."""

    facts: Facts
    extents: dict[str, Expr]  # of each hardware axis
    # The variables of bound loops whose iterations are known never to touch one element.
    independent: Collection[str]

    def exists(
        self,
        first: Access,
        second: Access,
        carrier: int | None,
        differing: Collection[str],
        equal: Collection[str],
    ) -> bool:
        """Whether two threads may touch one element, one of them writing.

        They differ along one of the `differing` axes, and agree along the `equal` ones. The second
        is in a later iteration of the loop at depth `carrier`, or if that is None, in the same
        iteration of all the loops that they share.
        """
        differing = [axis for axis in differing if self.extents[axis] != 1]
        if not differing or first.load.buffer != second.load.buffer:
            return False
        if not (first.is_write or second.is_write):
            return False

        depth = shared_depth(first, second) if carrier is None else carrier
        primed, ties = self._second_thread(second, depth, equal)
        in_launch = [test for axis in AXES for test in in_range(Var(axis), 0, self.extents[axis])]
        # isl's answers are remembered, so what many pairs share comes first, or as one test.
        tests = [*in_launch, *substitute(tuple(in_launch), primed), *ties]
        tests += [all_of(substitute(second.tests, primed)), all_of(first.tests)]
        indices = zip(first.load.indices, substitute(second.load.indices, primed), strict=True)
        tests += [op("==", one, other) for one, other in indices]
        if carrier is not None and isinstance(loop := second.path[carrier], For):
            tests.append(op("<", Var(loop.var), primed[loop.var]))

        facts = self.facts.given(tests)
        free_axes = [axis for axis in differing if axis in primed]
        return any(facts.allow([op("!=", Var(axis), primed[axis])]) for axis in free_axes)

    def _second_thread(
        self, access: Access, depth: int, equal: Collection[str]
    ) -> tuple[dict[str, Expr], list[Expr]]:
        """The variables in which it may differ from the first, and tests that tie it to that one.

        The two are in the same iteration of the `depth` outermost statements.
        """
        own = {axis for axis in AXES if axis not in equal and self.extents[axis] != 1}
        ties: list[Expr] = []
        for stmt in access.path[:depth]:
            if not isinstance(stmt, Let):
                continue
            differing = variables(stmt.value) & own
            if stmt.var in self.independent and is_affine(stmt.value):
                ties += [op("==", Var(axis), Var(f"{axis}'")) for axis in differing]
                own -= variables(stmt.value) & set(AXES)
            elif differing or touched(stmt.value):
                own.add(stmt.var)
        own.update(stmt.var for stmt in access.path[depth:] if isinstance(stmt, For | Let))
        if isinstance(access.stmt, Call):
            own.update(name for name, _ in access.stmt.tile)
        return {name: Var(f"{name}'") for name in own}, ties

    def across_blocks(self, first: Access, second: Access) -> bool:
        around_both = first.path[: shared_depth(first, second)]
        loops = [depth for depth, stmt in enumerate(around_both) if isinstance(stmt, For)]
        carriers = (None, *loops)
        return any(self.exists(first, second, carrier, BLOCK_AXES, ()) for carrier in carriers)
