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

VECTOR_BYTES, MOST_UNROLLED = 16, 16


def vectorize_accesses(program: Program) -> Program:
    buffers, taken = stored_buffers(program), lowered_names(program)
    lane = claim("element", taken)

    def is_run(load: Load, var: str) -> bool:
        in_memory = buffers[load.buffer].scope in ("global", "shared") and not touched(load.indices)
        return in_memory and [stride(index, var) for index in load.indices] == [
            *[0] * (len(load.indices) - 1),
            1,
        ]

    def whole(store: Store, lanes: int, facts: Facts) -> tuple[Body, list[Expr]]:
        """The version with vectors, and what must be tested at run time for them to be aligned."""
        reads = [load for load, tests in guarded_loads(store.value) if not tests] + [
            store.target
        ] * bool(store.reducer)
        runs = [
            load
            for load in dict.fromkeys((*reads, store.target))
            if is_run(load, lane) and lanes * load.dtype.bytes >= 4
        ]
        held = {
            load: Buffer(claim(f"{load.buffer}_vector", taken), load.dtype, (lanes,), "local")
            for load in runs
        }
        first = {load: simplify(substitute(load, {lane: 0})) for load in runs}
        body: Body = (
            *(
                Raw(("tir_load(", Var(held[load].name), ", ", first[load], ");"), swizzles=True)
                for load in runs
                if load in reads or load.buffer in touched(store.value) and load == store.target
            ),
            For(
                lane,
                0,
                lanes,
                (
                    rewrite(
                        store, lambda load: held[load][Var(lane)] if load in held else None, Load
                    ),
                ),
                "unrolled",
            ),
            *(
                Raw(
                    ("tir_store(", first[load], ", ", Var(held[load].name), ");"),
                    (load.buffer,),
                    swizzles=True,
                )
                for load in runs
                if load == store.target
            ),
        )
        body = allocating(held.values(), body)
        places = [(load.indices, buffers[load.buffer].shape) for load in first.values()]
        return body, [
            simplify(op("==", row_major(*place) % lanes, 0))
            for place in places
            if not is_multiple(*place, lanes, facts)
        ]

    def visit(stmt: Stmt, facts: Facts) -> Body:
        if not isinstance(stmt, For) or stmt.kind != "vectorized":
            return descend(stmt, facts, visit)
        store, extent = stmt.body[0], stmt.extent
        is_short = isinstance(extent, int) and extent <= MOST_UNROLLED
        sizes = [load.dtype.bytes for load in find(stmt.body, Load) if is_run(load, stmt.var)]
        plain = descend(replace(stmt, kind="unrolled" if is_short else "serial"), facts, visit)
        if len(stmt.body) > 1 or type(store) is not Store or not sizes:
            return plain
        lanes = VECTOR_BYTES // max(sizes)
        while isinstance(extent, int) and lanes > max(extent, 1):
            lanes //= 2
        offset = Var(stmt.var) * lanes + Var(lane)
        store = simplify(substitute(store, {stmt.var: stmt.start + offset}))
        store = replace(store, guards=(op("<", offset, extent), *store.guards))
        chunks = For(stmt.var, 0, ceil_div(extent, lanes), (), "unrolled" if is_short else "serial")
        facts, full = facts.inside(chunks), _all_lanes(store, lane, lanes)
        slow = settle(For(lane, 0, lanes, (store,), "unrolled"), facts)
        match settle(store, facts.given(full).over(lane, 0, lanes)):
            case [Store(guards=()) as unguarded] if lanes > 1:
                fast, aligned = whole(unguarded, lanes, facts.given(full))
                tests = facts.decide(all_of([*full, *aligned]))
                return (
                    replace(chunks, body=fast if facts.proves(tests) else (If(tests, fast, slow),)),
                )
        return plain

    return transform(program, visit)


def _all_lanes(store: Store, lane: str, lanes: int) -> list[Expr]:
    """Tests that the guards hold in every lane, and so do the conditions under which memory is
    read.
    """
    wishes = [
        *store.guards,
        *(
            node.args[0]
            for node in find(store.value, Op)
            if node.name == "select" and touched(node.args[1])
        ),
    ]
    tests = []
    for test in filter(is_affine, conjuncts(*wishes)):
        if lane not in variables(test):
            tests.append(test)
        elif (room := slack(test)) is not None and (
            least := extreme(room, lane, 0, lanes, greatest=False)
        ) is not None:
            tests.append(at_least_zero(least))
    return tests
