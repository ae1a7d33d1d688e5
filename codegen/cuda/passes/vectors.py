"""Gives a vectorized store loads and stores of up to 16 bytes, where they are whole and aligned."""

from dataclasses import replace

from tir.analysis.facts import Facts
from tir.analysis.sites import guarded_loads
from tir.codegen.nodes import If, Raw, Store, allocating, descend, lowered_names, settle, transform
from tir.codegen.passes.intrinsics import is_multiple, stored_buffers
from tir.ir.arith import (
    at_least_zero,
    ceil_div,
    extreme,
    is_affine,
    row_major,
    simplify,
    slack,
    stride,
)
from tir.ir.expr import Expr, Load, Op, Var, all_of, conjuncts, op
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, rewrite, variables
from tir.ir.tree import claim, substitute, touched

VECTOR_BYTES, LEAST_BYTES = 16, 4  # of one access
MOST_UNROLLED = 16  # iterations


def vectorize_accesses(program: Program) -> Program:
    return transform(program, _Vectorizer(program).visit)


class _Vectorizer:
    """A vectorized loop becomes one over chunks, around one over the `lane`s of a chunk."""

    def __init__(self, program: Program) -> None:
        self.buffers, self.taken = stored_buffers(program), lowered_names(program)
        self.lane = claim("element", self.taken)

    def visit(self, stmt: Stmt, facts: Facts) -> Body:
        if not isinstance(stmt, For) or stmt.kind != "vectorized":
            return descend(stmt, facts, self.visit)
        is_short = isinstance(stmt.extent, int) and stmt.extent <= MOST_UNROLLED
        loop = replace(stmt, kind="unrolled" if is_short else "serial")
        plain = descend(loop, facts, self.visit)
        return self.in_chunks(loop, facts) or plain

    def in_chunks(self, loop: For, facts: Facts) -> Body | None:
        """It is None if the loop's accesses cannot be vectors."""
        store, extent, lane = loop.body[0], loop.extent, self.lane
        runs = [load for load in find(loop.body, Load) if self.is_run(load, loop.var)]
        if len(loop.body) > 1 or type(store) is not Store or not runs:
            return None
        lanes = VECTOR_BYTES // max(load.dtype.bytes for load in runs)
        while isinstance(extent, int) and lanes > max(extent, 1):
            lanes //= 2

        chunks = For(loop.var, 0, ceil_div(extent, lanes), (), loop.kind)
        offset = Var(loop.var) * lanes + Var(lane)
        store = simplify(substitute(store, {loop.var: loop.start + offset}))
        store = replace(store, guards=(op("<", offset, extent), *store.guards))
        facts, is_full = facts.inside(chunks), _all_lanes(store, lane, lanes)
        slow = settle(For(lane, 0, lanes, (store,), "unrolled"), facts)
        match settle(store, facts.given(is_full).over(lane, 0, lanes)):
            case [Store(guards=()) as unguarded] if lanes > 1:
                fast, is_aligned = self.with_vectors(unguarded, lanes, facts.given(is_full))
                test = facts.decide(all_of([*is_full, *is_aligned]))
                body = fast if facts.proves(test) else (If(test, fast, slow),)
                return (replace(chunks, body=body),)
        return None

    def is_run(self, load: Load, var: str) -> bool:
        """Whether an access runs through consecutive elements of memory as `var` grows."""
        if self.buffers[load.buffer].scope not in ("global", "shared") or touched(load.indices):
            return False
        strides = [stride(index, var) for index in load.indices]
        return strides[-1:] == [1] and all(step == 0 for step in strides[:-1])

    def with_vectors(self, store: Store, lanes: int, facts: Facts) -> tuple[Body, list[Expr]]:
        """A full chunk, and what must be tested at run time for its vectors to be aligned."""
        lane, target = self.lane, store.target
        reads = [load for load, tests in guarded_loads(store.value) if not tests]
        if store.reducer or target.buffer in touched(store.value):
            reads.append(target)

        vectors: dict[Load, Buffer] = {}
        loads, stores, is_aligned = [], [], []
        for access in dict.fromkeys((*reads, target)):
            if not self.is_run(access, lane) or lanes * access.dtype.bytes < LEAST_BYTES:
                continue
            name = claim(f"{access.buffer}_vector", self.taken)
            vectors[access] = Buffer(name, access.dtype, (lanes,), "local")
            first = simplify(substitute(access, {lane: 0}))
            if access in reads:
                loads.append(Raw(("tir_load(", Var(name), ", ", first, ");"), swizzles=True))
            if access == target:
                parts = "tir_store(", first, ", ", Var(name), ");"
                stores.append(Raw(parts, writes=(access.buffer,), swizzles=True))
            shape = self.buffers[access.buffer].shape
            if not is_multiple(first.indices, shape, lanes, facts):
                is_aligned.append(simplify(op("==", row_major(first.indices, shape) % lanes, 0)))

        def in_vector(load: Load) -> Load | None:
            return vectors[load][Var(lane)] if load in vectors else None

        by_lane = For(lane, 0, lanes, (rewrite(store, in_vector, Load),), "unrolled")
        return allocating(vectors.values(), (*loads, by_lane, *stores)), is_aligned


def _all_lanes(store: Store, lane: str, lanes: int) -> list[Expr]:
    """Tests that in every lane the guards hold, and so do the conditions on reading memory."""
    selections = [node for node in find(store.value, Op) if node.name == "select"]
    conditions = [node.args[0] for node in selections if touched(node.args[1])]
    tests = []
    for test in filter(is_affine, conjuncts(*store.guards, *conditions)):
        if lane not in variables(test):
            tests.append(test)
            continue
        room = slack(test)
        least = None if room is None else extreme(room, lane, 0, lanes, greatest=False)
        if least is not None:
            tests.append(at_least_zero(least))
    return tests
