"""Moves vectors that lie across memory through registers, several at a time.

In `A[lane, 0]` the lanes are a row apart. But if the code nearby also has `A[lane, 1]` and so on,
as after unrolling, then each lane has a run of neighbours. Those runs can be loaded or stored
whole, and transposed in registers. Interleaved channels are the case where the runs touch.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from tir.codegen.nodes import Alloc, If, Let, Store, Transpose, allocated, allocating, lowered_names
from tir.codegen.passes.overlap import are_apart, has_own_elements, sure_loads
from tir.ir.arith import linear, row_major, stride
from tir.ir.expr import Expr, Load, Var, op
from tir.ir.nodes import Stmt
from tir.ir.operators import REDUCERS
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, rewrite
from tir.ir.tree import claim

MOST_CHANNELS = 8  # that are interleaved, if their number is no power of two
SHORTEST_RUN = 4  # elements, unless runs touch or are whole vectors


def transpose_in_registers(program: Program) -> Program:
    buffers = {**program.buffers, **allocated(program.body)}
    taken = lowered_names(program)

    def in_body(body: Body) -> Body:
        result: list[Stmt] = []
        for vector, stmts in itertools.groupby(body, _vector_of):
            if vector is None:
                result += stmts
            else:
                result += _Stretch(stmts, *vector, buffers, taken).transposed()
        return tuple(result)

    def rule(stmt: Stmt) -> Stmt | None:
        match stmt:
            case If(test, body, otherwise):
                return If(test, in_body(body), in_body(otherwise))
            case For() | Let() | Alloc():
                return replace(stmt, body=in_body(stmt.body))
        return None

    return replace(program, body=in_body(rewrite(program.body, rule, Stmt)))


def _vector_of(stmt: Stmt) -> tuple[str, int] | None:
    """The variable and the number of the lanes, if this is a store that all of them make."""
    match stmt:
        case For(lane, _, int() as lanes, [Store(guards=())], "vectorized"):
            return lane, lanes
    return None


@dataclass
class _Step:
    """A store, and the transposes that have been put around it."""

    store: Store
    before: list[Transpose] = field(default_factory=list)  # loads
    after: list[Transpose] = field(default_factory=list)  # stores

    def written(self) -> list[Load]:
        return [self.store.target, *(one for moved in self.after for one in moved.elements)]


_Uses = dict[Load, list[int]]  # for each access, the steps that make it


class _Stretch:
    """Vector stores that follow one another."""

    def __init__(
        self,
        loops: Iterable[Stmt],
        lane: str,
        lanes: int,
        buffers: dict[str, Buffer],
        taken: set[str],
    ) -> None:
        self.steps = [_Step(store) for store in find(tuple(loops), Store)]
        self.lane, self.lanes = lane, lanes
        self.buffers, self.taken = buffers, taken
        self.registers: list[Buffer] = []

    def transposed(self) -> Body:
        # Stores go first, as an update that is stored this way becomes a load too.
        for group in self._groups([[step.store.target] for step in self.steps]):
            if self._can_store_late(group):
                self._store_late(group)
        for group in self._groups([sure_loads(step.store.value) for step in self.steps]):
            if self._can_load_early(group):
                self._load_early(group)
        stmts = [stmt for step in self.steps for stmt in (*step.before, step.store, *step.after)]
        loops = tuple(For(self.lane, 0, self.lanes, (stmt,), "vectorized") for stmt in stmts)
        return allocating(self.registers, loops)

    # Finding neighbours

    def _groups(self, accesses: list[list[Load]]) -> Iterator[_Uses]:
        """From each step's accesses, those that one transpose could serve, in memory's order."""
        rows: dict[object, _Uses] = defaultdict(dict)
        for at, loads in enumerate(accesses):
            for load in loads:
                if has_own_elements(load, self.lane) and self._stride(load) != 1:
                    row = load.buffer, load.indices[:-1], frozenset(_last_terms(load))
                    rows[row].setdefault(load, []).append(at)
        for uses in rows.values():
            for run in _runs(uses):
                while count := self._group_size(run):
                    yield {load: uses[load] for load in run[:count]}
                    run = run[count:]

    def _stride(self, load: Load) -> int | None:
        return stride(row_major(load.indices, self.buffers[load.buffer].shape), self.lane)

    def _group_size(self, run: list[Load]) -> int:
        """How many of these neighbours to take at once, or 0."""
        if len(run) < 2:
            return 0
        step = self._stride(run[0])
        if step is not None and 2 <= step <= min(len(run), MOST_CHANNELS):
            return step
        count = min(1 << len(run).bit_length() - 1, self.lanes)
        has_overlap = step is not None and abs(step) < count
        return 0 if has_overlap or count < min(SHORTEST_RUN, self.lanes) else count

    # Whether an access may move

    def _meets(self, load: Load, others: Iterable[Load]) -> bool:
        return not all(are_apart(load, other, self.lane, self.lanes) for other in others)

    def _can_store_late(self, group: _Uses) -> bool:
        last = max(steps[-1] for steps in group.values())
        for target, (at, *_) in group.items():
            passed: list[Stmt] = [*self.steps[at].after]
            for step in self.steps[at + 1 : last + 1]:
                passed += (step.store, *step.after)
            if self._meets(target, find(passed, Load)):
                return False
        return True

    def _can_load_early(self, group: _Uses) -> bool:
        first = min(steps[0] for steps in group.values())
        for load, steps in group.items():
            if any(self._meets(load, step.written()) for step in self.steps[first : steps[-1]]):
                return False
        return True

    # Moving them

    def _registers_for(self, group: _Uses) -> dict[Load, Load]:
        held = {}
        for load in group:
            register = Buffer(claim(load.buffer, self.taken), load.dtype, (self.lanes,), "register")
            self.registers.append(register)
            self.buffers[register.name] = register
            held[load] = register[Var(self.lane)]
        return held

    def _store_late(self, group: _Uses) -> None:
        held = self._registers_for(group)
        for target, (at,) in group.items():
            store = self.steps[at].store
            value = store.value
            if store.reducer:
                value = op(REDUCERS[store.reducer], target, value)
            self.steps[at].store = Store(held[target], value)
        last = max(at for (at,) in group.values())
        self.steps[last].after.append(Transpose(tuple(held), tuple(held.values()), is_store=True))

    def _load_early(self, group: _Uses) -> None:
        held = self._registers_for(group)
        for load, steps in group.items():
            for at in steps:
                store = self.steps[at].store
                value = rewrite(store.value, {load: held[load]}.get, Load)
                self.steps[at].store = replace(store, value=value)
        first = min(steps[0] for steps in group.values())
        self.steps[first].before.append(Transpose(tuple(held), tuple(held.values())))


def _last_terms(load: Load) -> Iterable[tuple[Expr, int]]:
    return linear(load.indices[-1]).terms.items()


def _runs(loads: Iterable[Load]) -> Iterator[list[Load]]:
    """Accesses that differ in the last index by constants, as runs of neighbours."""
    by_offset = {linear(load.indices[-1]).constant: load for load in loads}
    for start in sorted(by_offset):
        if start - 1 not in by_offset:
            offsets = itertools.takewhile(by_offset.__contains__, itertools.count(start))
            yield [by_offset[offset] for offset in offsets]
