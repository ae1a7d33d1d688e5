"""Keeps in variables the elements that every iteration of a loop writes, and stores them after it.

So too for those that straight-line code writes again and again. A C compiler does this only when it
can tell the addresses apart, and never for a reduction across lanes.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tir.analysis.facts import Facts
from tir.codegen.nodes import (
    Alloc,
    Call,
    Check,
    If,
    Prefetch,
    Store,
    allocated,
    allocating,
    bound_inside,
    descend,
    head_of,
    lowered_names,
    transform,
    under,
)
from tir.codegen.passes.overlap import are_apart, has_own_elements
from tir.ir.expr import Expr, Load, Var, const, op
from tir.ir.nodes import Stmt
from tir.ir.operators import identity
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, rebuild, rewrite, statements_in, variables, with_fields
from tir.ir.tree import buffers_in, claim, touched

MOST_SLOTS = 64


@dataclass(frozen=True)
class Slot:
    """What one variable holds: an element, or with a `lane`, a vector.

    A vector holds an element for each lane, or with a `reducer`, partial results for one element.
    """

    element: Load
    lane: str | None = None
    lanes: int = 1
    reducer: str | None = None

    def buffer(self, name: str) -> Buffer:
        if self.lane:
            return Buffer(name, self.element.dtype, (self.lanes,), "register")
        return Buffer(name, self.element.dtype, ())

    def held_in(self, buffer: Buffer) -> Load:
        return buffer[(Var(self.lane),) if self.lane else ()]

    def around(self, store: Store) -> Stmt:
        return For(self.lane, 0, self.lanes, (store,), "vectorized") if self.lane else store


def promote_to_registers(program: Program) -> Program:
    return transform(program, _Promoter(program).visit)


class _Promoter:
    def __init__(self, program: Program) -> None:
        self.taken = lowered_names(program)
        # These stay as they are: registers, and operands of an intrinsic, which takes addresses.
        self.settled = touched(list(find(program.body, Call)))
        buffers = allocated(program.body).values()
        self.settled.update(buffer.name for buffer in buffers if buffer.scope == "register")
        # A variable gains only if lanes reduce into it.
        self.scalars = {buffer.name for buffer in buffers if not buffer.shape}

    def visit(self, stmt: Stmt, facts: Facts) -> Body:
        if isinstance(stmt, Alloc):
            return self.instead_of_memory(stmt, facts)
        if isinstance(stmt, For) and stmt.kind == "serial":
            return self.around_loop(stmt, facts)
        return self.inside(stmt, facts)

    def inside(self, stmt: Stmt, facts: Facts) -> Body:
        if isinstance(stmt, For | If) and not _is_step(stmt):
            # An init, which is one element, can keep the vectors after it from sharing a variable.
            body = self.around_stretches(self.around_stretches(stmt.body, _is_step), _is_vector)
            stmt = with_fields(stmt, body=body)
        return descend(stmt, facts, self.visit)

    def around_stretches(self, body: Body, belongs: Callable[[Stmt], bool]) -> Body:
        result: list[Stmt] = []
        for is_straight, stmts in itertools.groupby(body, belongs):
            once = For("", 0, 1, tuple(stmts))
            writes = Counter(store.target for store in find(once, Store) if is_straight)
            repeated = {target.buffer for target, count in writes.items() if count > 1}
            held = self.variables_for(self.slots_in(once, repeated))
            result += _holding(held, _rerouted(once, None, held).body) if held else once.body
        return tuple(result)

    def variables_for(self, slots: list[Slot]) -> dict[Slot, Buffer]:
        held = {slot: slot.buffer(claim(slot.element.buffer, self.taken)) for slot in slots}
        self.settled.update(buffer.name for buffer in held.values())
        return held

    def instead_of_memory(self, alloc: Alloc, facts: Facts) -> Body:
        """A temporary that is used at a few fixed places needs nothing but variables."""
        in_memory, held = [], {}
        for buffer in alloc.buffers:
            slots = [] if buffer.name in self.settled | self.scalars else _slots(alloc, buffer.name)
            if slots and not any(slot.reducer for slot in slots):
                held.update(self.variables_for(slots))
            else:
                in_memory.append(buffer)
        if not held:
            return descend(alloc, facts, self.visit)
        body = rebuild(_rerouted(alloc, None, held).body, lambda stmt: self.visit(stmt, facts))
        return allocating(in_memory, allocating(held.values(), body))

    def slots_in(self, loop: For, names: set[str]) -> list[Slot]:
        # No element may be loaded before its index is checked.
        names = names - self.settled - {check.protects for check in find(loop, Check)}
        slots = [slot for name in sorted(names) for slot in _slots(loop, name)]
        return [one for one in slots if one.lane or one.element.buffer not in self.scalars]

    def around_loop(self, loop: For, facts: Facts) -> Body:
        names = {store.target.buffer for store in find(loop, Store)} - set(allocated(loop))
        held = self.variables_for(self.slots_in(loop, names))
        if not held:
            return self.inside(loop, facts)
        runs = facts.decide(op("<", loop.start, loop.stop))
        return under([runs], _holding(held, self.inside(_rerouted(loop, None, held), facts)))


def _is_step(stmt: Stmt) -> bool:
    return isinstance(stmt, Store | Check) or _is_vector(stmt)


def _is_vector(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind == "vectorized"


def _holding(held: dict[Slot, Buffer], body: Body) -> Body:
    """A body between the loads of its variables and their stores."""
    loads, stores = [], []
    for slot, buffer in held.items():
        first: Expr = slot.element
        if slot.reducer:
            first = const(identity(slot.reducer, buffer.dtype), buffer.dtype)
        loads.append(slot.around(Store(slot.held_in(buffer), first)))
        stores.append(slot.around(Store(slot.element, slot.held_in(buffer), slot.reducer)))
    return allocating(held.values(), (*loads, *body, *stores))


def _slot(load: Load, vector: For | None, reducer: str | None) -> Slot:
    """`vector` is the vectorized loop around the access, and `reducer` that of a store to it."""
    if vector is not None and vector.var in variables(load):
        return Slot(load, vector.var, int(vector.stop))
    if vector is not None and reducer:
        return Slot(load, vector.var, int(vector.stop), reducer)
    return Slot(load)


def _vector_inside(stmt: Stmt, around: For | None) -> For | None:
    return stmt if isinstance(stmt, For) and stmt.kind == "vectorized" else around


def _uses(stmt: Stmt, name: str, vector: For | None, is_sure: bool) -> Iterator[tuple[Slot, bool]]:
    """Each access of a buffer, and whether it is a write that happens whenever `stmt` runs."""
    if name not in buffers_in(stmt):
        return
    read: object = head_of(stmt)
    if isinstance(stmt, Store):
        if stmt.target.buffer == name:
            yield _slot(stmt.target, vector, stmt.reducer), is_sure and not stmt.guards
        read = stmt.target.indices, stmt.value, stmt.guards
    for load in find(read, Load):
        if load.buffer == name:
            yield _slot(load, vector, None), False
    has_iterations = isinstance(stmt, For) and isinstance(stmt.extent, int) and stmt.extent > 0
    body_is_sure = is_sure and (has_iterations or isinstance(stmt, Alloc))
    for child in statements_in(stmt):
        yield from _uses(child, name, _vector_inside(stmt, vector), body_is_sure)


def _slots(scope: For | Alloc, name: str) -> list[Slot]:
    """All that a statement touches of a buffer, if that is a few fixed places that are apart.

    A loop must surely write each, or the load before it and the store after it might stray.
    """
    uses = [use for stmt in scope.body for use in _uses(stmt, name, None, True)]
    slots = list(dict.fromkeys(slot for slot, _ in uses))
    if len(slots) > MOST_SLOTS or any(loop.kind == "parallel" for loop in find(scope, For)):
        return []
    surely_written = {slot for slot, is_written in uses if is_written}
    if isinstance(scope, For) and not surely_written.issuperset(slots):
        return []
    inner = bound_inside(scope)
    if not all(_is_fixed(slot, inner) for slot in slots):
        return []
    return slots if all(_are_apart(a, b) for a, b in itertools.combinations(slots, 2)) else []


def _is_fixed(slot: Slot, inner_vars: set[str]) -> bool:
    """Whether it is the same element, or the same for each lane, in all iterations."""
    indices = slot.element.indices
    if touched(indices) or variables(indices) & (inner_vars - {slot.lane}):
        return False
    if slot.lane and not slot.reducer:
        return has_own_elements(slot.element, slot.lane)
    return True


def _are_apart(first: Slot, second: Slot) -> bool:
    lane, lanes = first.lane or second.lane or "", max(first.lanes, second.lanes)
    return are_apart(first.element, second.element, lane, lanes)


def _rerouted(stmt: Stmt, vector: For | None, held: dict[Slot, Buffer]) -> Any:
    """The statement with the variables in place of the slots that they hold."""

    def register(load: Load, reducer: str | None = None) -> Load:
        slot = _slot(load, vector, reducer)
        return slot.held_in(held[slot]) if slot in held else load

    if isinstance(stmt, Store):
        return rewrite(replace(stmt, target=register(stmt.target, stmt.reducer)), register, Load)
    if isinstance(stmt, Prefetch):
        return () if any(slot.element.buffer == stmt.corner.buffer for slot in held) else stmt

    def visit(child: Any) -> Any:
        if isinstance(child, Stmt):
            return _rerouted(child, _vector_inside(stmt, vector), held)
        return rewrite(child, register, Load)

    return rebuild(stmt, visit)
