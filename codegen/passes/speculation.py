"""Makes the loads that a test on data guards before that test, where they are in bounds anyway.

A choice between loaded values is a blend or a conditional move. A choice between loads is a masked
load or a branch. Proofs take a test on data to go either way, so the early load is no race.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import TypeVar

from tir.analysis.facts import Facts
from tir.codegen.nodes import (
    Alloc,
    Store,
    allocated,
    allocating,
    bound_inside,
    descend,
    has_check,
    lowered_names,
    stored_to,
    transform,
)
from tir.codegen.passes.overlap import has_own_elements, sure_loads
from tir.ir.arith import in_range, is_affine
from tir.ir.expr import Expr, Load, Op, all_of, cast, op, select
from tir.ir.nodes import Stmt
from tir.ir.operators import REDUCERS
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, rewrite, statements_in, variables
from tir.ir.tree import claim, touched

S = TypeVar("S", For, Store)
MOST_LOADS = 8  # for one store; with more, a branch may well save more than it costs


def speculate_loads(program: Program) -> Program:
    return transform(program, _Speculation(program).visit)


class _Speculation:
    def __init__(self, program: Program) -> None:
        self.buffers = {**program.buffers, **allocated(program.body)}
        self.taken = lowered_names(program)

    def visit(self, stmt: Stmt, facts: Facts) -> Body:
        if not isinstance(stmt, For) or stmt.kind == "parallel":
            return descend(stmt, facts, self.visit)
        loads = [load for store in _stores_in(stmt) for load in _guarded_loads(store, stmt)]
        if not loads and not _pivots(stmt):
            return descend(stmt, facts, self.visit)
        stored, inner = stored_to(stmt) | set(allocated(stmt)), bound_inside(stmt)
        fixed = [x for x in loads if x.buffer not in stored and not variables(x) & inner]
        buffers, copies, loop = self._read_early(stmt, fixed + _pivots(stmt), facts, ())
        in_loop = partial(self._in_loop, loop=loop)
        return allocating(buffers, (*copies, *descend(loop, facts, in_loop)))

    def _in_loop(self, stmt: Stmt, facts: Facts, loop: For) -> Body:
        if _is_transparent(stmt):
            return descend(stmt, facts, partial(self._in_loop, loop=loop))
        if type(stmt) is not Store or not (loads := _guarded_loads(stmt, loop)):
            return self.visit(stmt, facts)
        guards = tuple(takewhile(is_affine, stmt.guards))
        facts = facts.given(guards)
        # A vector's index stays as it is, so that it is seen to run along memory.
        in_indices = set(find([load.indices for load in find(stmt, Load)], Load))
        read = set(find((stmt.value, stmt.guards), Load))
        loads = [load for load in loads if load in read - in_indices]
        if loop.kind == "vectorized" and self._may_store_always(stmt, len(guards), loop, facts):
            target, test = stmt.target, all_of(stmt.guards[len(guards) :])
            new = op(REDUCERS[stmt.reducer], target, stmt.value) if stmt.reducer else stmt.value
            value = select(test, cast(new, target.dtype), target)
            stmt = replace(stmt, value=value, reducer=None, guards=guards)
            loads.append(target)
        buffers, copies, stmt = self._read_early(stmt, loads, facts, guards)
        return allocating(buffers, (*copies, stmt))

    def _may_store_always(self, store: Store, affine: int, loop: For, facts: Facts) -> bool:
        """Whether to store the old value back, in place of a masked store.

        That pays if the test has loaded it, or if it is too narrow for most CPUs to have masks.
        """
        target, tests = store.target, store.guards[affine:]
        pays = target in find(tests, Load) or (bool(tests) and target.dtype.bytes < 4)
        is_plain = has_own_elements(target, loop.var) and not has_check(store)
        is_exact = not (store.reducer and target.dtype.is_float)  # its rounding is settled
        return pays and is_plain and is_exact and self._is_in_bounds(target, facts)

    def _is_in_bounds(self, load: Load, facts: Facts) -> bool:
        pairs = zip(load.indices, self.buffers[load.buffer].shape, strict=True)
        tests = [test for at, extent in pairs for test in in_range(at, 0, extent)]
        return all(is_affine(test) and facts.proves(test) for test in tests)

    def _read_early(
        self, stmt: S, loads: list[Load], facts: Facts, guards: tuple[Expr, ...]
    ) -> tuple[list[Buffer], list[Store], S]:
        """Gives variables for the safe loads, the stores that set them, and the reader of them."""
        held = {
            load: Buffer(claim(load.buffer, self.taken), load.dtype, (), "local")
            for load in dict.fromkeys(loads)
            if self._is_in_bounds(load, facts)
        }
        self.buffers.update({buffer.name: buffer for buffer in held.values()})
        copies = [Store(buffer[()], load, guards=guards) for load, buffer in held.items()]

        def reading(store: Store) -> Store:
            value, guards = rewrite((store.value, store.guards), variable_for, Load)
            return replace(store, value=value, guards=guards)

        def variable_for(load: Load) -> Load | None:
            return held[load][()] if load in held else None

        return list(held.values()), copies, rewrite(stmt, reading, Store)


def _pivots(loop: For) -> list[Load]:
    """The elements of its own target that all iterations of a vectorized store read.

    No iteration reads what another writes, which the C compiler cannot know.
    """
    match loop:
        case For(kind="vectorized", body=[Store(target, value, _, guards) as store]):
            if type(store) is Store:
                loads = sure_loads(guards[0] if guards else value)
                own = [load for load in loads if load.buffer == target.buffer]
                return [load for load in own if loop.var not in variables(load)]
    return []


def _is_transparent(stmt: Stmt) -> bool:
    """Whether its statements will stand directly in the loop around it."""
    return isinstance(stmt, Alloc) or (isinstance(stmt, For) and stmt.kind == "unrolled")


def _stores_in(outer: Stmt) -> Iterator[Store]:
    for stmt in statements_in(outer):
        if type(stmt) is Store:
            yield stmt
        elif _is_transparent(stmt):
            yield from _stores_in(stmt)


def _guarded_loads(stmt: Store, loop: For) -> list[Load]:
    """The accesses of a store that are made or not, as data decides in each iteration."""
    guarded = [
        rest
        for test, rest in _choices(stmt)
        if touched(test) and (loop.var in variables(test) or touched(test) & stored_to(loop))
    ]
    loads = list(dict.fromkeys(load for load in find(guarded, Load) if load.indices))
    return loads if len(loads) <= MOST_LOADS else []


def _choices(store: Store) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
    """Each test, with what is evaluated only after it."""
    for at, guard in enumerate(store.guards):
        yield guard, (*store.guards[at + 1 :], store.value, store.target)
    for node in find((store.guards, store.value), Op):
        if node.name in ("select", "and", "or"):
            yield node.args[0], node.args[1:]
