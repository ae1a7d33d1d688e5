"""Makes the loads that a test on data guards before that test, where they are in bounds anyway.

A choice between loaded values is a blend or a conditional move. A choice between loads is a masked
load or a branch. Proofs take a test on data to go either way, so the early load is no race.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import TypeVar

from tir.analysis.facts import Facts
from tir.codegen.nodes import (
    Store,
    allocated,
    allocating,
    descend,
    has_check,
    lowered_names,
    stored_to,
    transform,
)
from tir.ir.arith import in_range, is_affine
from tir.ir.dtypes import boolean
from tir.ir.expr import Expr, Load, Op, all_of, cast, select
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, rewrite, variables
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
        if not isinstance(stmt, For) or stmt.kind == "parallel" or not _has_choice(stmt):
            return descend(stmt, facts, self.visit)
        stored = stored_to(stmt) | set(allocated(stmt))
        inside = facts.inside(stmt)
        fixed = [
            load
            for store in stmt.body
            for load in _guarded_loads(store, stmt.var)
            if stmt.var not in variables(load) and load.buffer not in stored
        ]

        buffers, copies, loop = self._read_early(stmt, fixed, facts, ())
        body = tuple(part for one in loop.body for part in self._in_loop(one, loop, inside))
        return allocating(buffers, (*copies, replace(loop, body=body)))

    def _in_loop(self, stmt: Stmt, loop: For, facts: Facts) -> Body:
        loads = _guarded_loads(stmt, loop.var)
        if not isinstance(stmt, Store) or not loads:
            return self.visit(stmt, facts)
        guards = tuple(takewhile(is_affine, stmt.guards))
        facts = facts.given(guards)
        # A vector's index stays as it is, so that it is seen to run along memory.
        in_indices = set(find([load.indices for load in find(stmt, Load)], Load))
        loads = [load for load in loads if load not in in_indices]
        if loop.kind == "vectorized" and self._may_store_always(stmt, len(guards), loop, facts):
            test, new = all_of(stmt.guards[len(guards) :]), cast(stmt.value, stmt.target.dtype)
            stmt = replace(stmt, value=select(test, new, stmt.target), guards=guards)
            loads.append(stmt.target)
        buffers, copies, stmt = self._read_early(stmt, loads, facts, guards)
        return allocating(buffers, (*copies, stmt))

    def _may_store_always(self, store: Store, affine: int, loop: For, facts: Facts) -> bool:
        """Where the test reads the target, storing it back costs less than a masked store."""
        target, tests = store.target, store.guards[affine:]
        is_own = loop.var in variables(target) and target in find(tests, Load)
        is_plain = not store.reducer and target.dtype is not boolean and not has_check(store)
        return is_own and is_plain and self._is_in_bounds(target, facts)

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


def _has_choice(loop: For) -> bool:
    return any(_guarded_loads(stmt, loop.var) for stmt in loop.body)


def _guarded_loads(stmt: Stmt, var: str) -> list[Load]:
    """The loads of a store that are made or not, as data decides in each iteration."""
    if type(stmt) is not Store:
        return []
    guarded = [rest for test, rest in _choices(stmt) if touched(test) and var in variables(test)]
    loads = list(dict.fromkeys(load for load in find(guarded, Load) if load.indices))
    return loads if len(loads) <= MOST_LOADS else []


def _choices(store: Store) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
    """Each test, with what is evaluated only after it."""
    for at, guard in enumerate(store.guards):
        yield guard, (*store.guards[at + 1 :], store.value)
    for node in find((store.guards, store.value), Op):
        if node.name in ("select", "and", "or"):
            yield node.args[0], node.args[1:]
