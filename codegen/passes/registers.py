"""Keeps the elements that every iteration of a loop writes in variables, and stores them once,
after it.

A C compiler does this only when it can tell the addresses apart, and never for a reduction across
lanes.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tir.analysis.facts import Facts
from tir.codegen.nodes import (
    Alloc,
    Call,
    Prefetch,
    Store,
    allocated,
    allocating,
    bound_inside,
    descend,
    lowered_names,
    transform,
    under,
)
from tir.ir.arith import simplify, stride
from tir.ir.expr import Expr, Load, Var, const, op
from tir.ir.nodes import Stmt
from tir.ir.operators import identity
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, rebuild, rewrite, variables
from tir.ir.tree import claim, touched

MOST_SLOTS = 64


@dataclass(frozen=True)
class Slot:
    """One element, or with `lanes`, a vector: of neighbours, or with a `reducer`, of partial
    results for one element.
    """

    element: Load
    lane: str | None = None
    lanes: int = 1
    reducer: str | None = None

    def buffer(self, name: str) -> Buffer:
        return (
            Buffer(name, self.element.dtype, (self.lanes,), "register")
            if self.lane
            else Buffer(name, self.element.dtype, ())
        )

    def held_in(self, buffer: Buffer) -> Load:
        return buffer[(Var(self.lane),) if self.lane else ()]

    def around(self, store: Store) -> Stmt:
        return For(self.lane, 0, self.lanes, (store,), "vectorized") if self.lane else store


def promote_to_registers(program: Program) -> Program:
    return transform(program, _Promoter(program).visit)


class _Promoter:
    def __init__(self, program: Program) -> None:
        self.taken = lowered_names(program)
        # These stay as they are: variables, and operands of an intrinsic, which takes addresses.
        self.settled = touched(list(find(program.body, Call)))
        for name, buffer in allocated(program.body).items():
            if buffer.scope == "register" or not buffer.shape:
                self.settled.add(name)

    def visit(self, stmt: Stmt, facts: Facts) -> Body:
        if isinstance(stmt, Alloc):
            return self.instead_of_memory(stmt, facts)
        if isinstance(stmt, For) and stmt.kind == "serial":
            return self.around_loop(stmt, facts)
        return descend(stmt, facts, self.visit)

    def variables_for(self, slots: list[Slot]) -> dict[Slot, Buffer]:
        held = {slot: slot.buffer(claim(slot.element.buffer, self.taken)) for slot in slots}
        self.settled.update(buffer.name for buffer in held.values())
        return held

    def instead_of_memory(self, alloc: Alloc, facts: Facts) -> Body:
        """A temporary that is used at a few fixed places needs nothing but variables."""
        in_memory, held = [], {}
        for buffer in alloc.buffers:
            slots = [] if buffer.name in self.settled else _slots(alloc, buffer.name)
            if slots and not any(slot.reducer for slot in slots):
                held.update(self.variables_for(slots))
            else:
                in_memory.append(buffer)
        if not held:
            return descend(alloc, facts, self.visit)
        body = rebuild(_rerouted(alloc, None, held).body, lambda stmt: self.visit(stmt, facts))
        return allocating(in_memory, allocating(held.values(), body))

    def around_loop(self, loop: For, facts: Facts) -> Body:
        names = {store.target.buffer for store in find(loop, Store)} - set(allocated(loop))
        slots = [slot for name in sorted(names - self.settled) for slot in _slots(loop, name)]
        if not slots:
            return descend(loop, facts, self.visit)
        held = self.variables_for(slots)
        loads, stores = [], []
        for slot, buffer in held.items():
            first: Expr = slot.element
            if slot.reducer:
                first = const(identity(slot.reducer, buffer.dtype), buffer.dtype)
            loads.append(slot.around(Store(slot.held_in(buffer), first)))
            stores.append(slot.around(Store(slot.element, slot.held_in(buffer), slot.reducer)))
        body = (*loads, *descend(_rerouted(loop, None, held), facts, self.visit), *stores)
        runs = facts.decide(op("<", loop.start, loop.stop))
        return under([runs], allocating(held.values(), body))


def _slot(load: Load, vector: For | None, reducer: str | None) -> Slot:
    if vector is None or (vector.var not in variables(load) and not reducer):
        return Slot(load)
    return Slot(
        load, vector.var, int(vector.stop), None if vector.var in variables(load) else reducer
    )


def _uses(stmt: Stmt, vector: For | None, is_sure: bool) -> Iterator[tuple[Slot, bool]]:
    """Each access, and whether it is a write that happens whenever the statement runs."""
    if isinstance(stmt, Store):
        yield _slot(stmt.target, vector, stmt.reducer), is_sure and not stmt.guards
        yield from (
            (_slot(load, vector, None), False)
            for load in find((stmt.target.indices, stmt.value, stmt.guards), Load)
        )
    elif not isinstance(stmt, Prefetch):
        heads = [getattr(stmt, name, ()) for name in ("start", "stop", "test", "value")]
        yield from ((Slot(load), False) for load in find(heads, Load))
        runs = isinstance(stmt, Alloc) or (
            isinstance(stmt, For) and isinstance(stmt.extent, int) and stmt.extent > 0
        )
        for child in (*getattr(stmt, "body", ()), *getattr(stmt, "otherwise", ())):
            yield from _uses(
                child,
                stmt if isinstance(stmt, For) and stmt.kind == "vectorized" else vector,
                is_sure and runs,
            )


def _slots(scope: For | Alloc, name: str) -> list[Slot]:
    """All that a statement touches of a buffer, if that is a few places that stay put and do not
    overlap.

    A loop must surely write each, or the load before it and the store after it might stray.
    """
    uses = [
        (slot, is_written)
        for stmt in scope.body
        for slot, is_written in _uses(stmt, None, True)
        if slot.element.buffer == name
    ]
    slots, inner = list(dict.fromkeys(slot for slot, _ in uses)), bound_inside(scope)
    if len(slots) > MOST_SLOTS or any(one.kind == "parallel" for one in find(scope, For)):
        return []
    for slot in slots:
        indices = slot.element.indices
        if (
            (isinstance(scope, For) and (slot, True) not in uses)
            or touched(indices)
            or variables(indices) & (inner - {slot.lane})
        ):
            return []
        if (
            slot.lane
            and not slot.reducer
            and (stride(indices[-1], slot.lane) != 1 or slot.lane in variables(indices[:-1]))
        ):
            return []
    return slots if all(_are_apart(a, b) for a, b in itertools.combinations(slots, 2)) else []


def _are_apart(first: Slot, second: Slot) -> bool:
    gaps = [
        simplify(a - b) for a, b in zip(first.element.indices, second.element.indices, strict=True)
    ]
    widths = [
        *[1] * (len(gaps) - 1),
        max(1 if slot.reducer else slot.lanes for slot in (first, second)),
    ]
    return any(
        isinstance(gap, int) and abs(gap) >= width for gap, width in zip(gaps, widths, strict=False)
    )


def _rerouted(stmt: Stmt, vector: For | None, held: dict[Slot, Buffer]) -> Any:
    def register(load: Load, reducer: str | None = None) -> Load:
        slot = _slot(load, vector, reducer)
        return slot.held_in(held[slot]) if slot in held else load

    if isinstance(stmt, Store):
        return rewrite(replace(stmt, target=register(stmt.target, stmt.reducer)), register, Load)
    if isinstance(stmt, Prefetch):
        return () if any(slot.element.buffer == stmt.corner.buffer for slot in held) else stmt
    inner = stmt if isinstance(stmt, For) and stmt.kind == "vectorized" else vector
    return rebuild(
        stmt,
        lambda child: (
            _rerouted(child, inner, held)
            if isinstance(child, Stmt)
            else rewrite(child, register, Load)
        ),
    )
