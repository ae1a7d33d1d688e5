"""Runs copies ahead into rings of slots, and waits for asynchronous instructions."""

import itertools
from dataclasses import replace

from tir.codegen.cuda.nodes import Barrier, Producer
from tir.codegen.nodes import (
    Alloc,
    Call,
    Raw,
    Store,
    allocated,
    allocating,
    stored_to,
    under,
    with_children,
)
from tir.errors import TargetLimit
from tir.ir.arith import simplify
from tir.ir.expr import Expr, Load, Var, op
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, rebuild, rewrite
from tir.ir.tree import substitute, touched
from tir.targets.registry import intrinsic_named

COMMIT = Raw(("tir_cp_commit();",))
STORE_WAIT = Raw(("tir_tma_store_wait();",))
PROXY_FENCE = Raw(("tir_fence_async();",))


def place_pipelines(program: Program) -> Program:
    rings = (f"tir_ring{number}" for number in itertools.count())

    def visit(stmt: Stmt) -> Stmt | Body:
        match _completions(stmt):
            case ["copy"]:
                return stmt, COMMIT, Raw(("tir_cp_wait<0>();",))
            case ["store"]:
                return stmt, STORE_WAIT
            case ["tma"]:
                raise TargetLimit(
                    f"the TMA load of {min(stored_to(stmt))} must be at the start of a loop with a"
                    " pipeline"
                )
        if isinstance(stmt, For) and stmt.stages > 1 and (parts := _taken_apart(stmt)):
            allocs, copies, rest = parts
            filled = stored_to(copies) - set(allocated(copies))
            if _completions(copies) == ["tma"]:
                ring, overlaps = next(rings), _completions(rest) == ["wgmma"]
                if not overlaps:
                    rest = rebuild(rest, visit)
                body = _with_tma(stmt, ring, copies, rest, filled, overlaps)
            else:
                body = _with_threads(stmt, copies, rebuild(rest, visit), filled)
            staged = [buffer for buffer in allocs if buffer.name in filled]
            slots = [replace(buffer, shape=(stmt.stages, *buffer.shape)) for buffer in staged]
            return allocating(slots, body)
        return with_children(stmt, visit)

    return replace(program, body=rebuild(program.body, visit))


def await_products(program: Program) -> Program:
    """Puts a fence before each nest of wgmma that no pipeline overlaps, and a wait after it.

    Both go inside the nest's guards. With a test between them and the products, ptxas serializes
    all those of the kernel.
    """

    def visit(stmt: Stmt) -> Stmt | Body:
        if isinstance(stmt, For | Call) and _completions(stmt) == ["wgmma"]:
            if not any(call.ring for call in find(stmt, Call)):
                return *_issued((stmt,)), *_awaited((stmt,))
        return with_children(stmt, visit)

    return replace(program, body=rebuild(program.body, visit))


def _completions(root: object) -> list[str | None]:
    """The distinct ways in which the stores in a statement are waited for. None needs no wait."""
    return list(set(map(_completion, find(root, Store))))


def _completion(store: Store) -> str | None:
    return intrinsic_named(store.intrinsic).completion if isinstance(store, Call) else None


def _taken_apart(loop: For) -> tuple[list[Buffer], Body, Body] | None:
    """An iteration's temporaries, its first statements that can run ahead, and the rest."""
    allocs: list[Buffer] = []
    body = loop.body
    while len(body) == 1 and isinstance(body[0], Alloc):
        allocs, body = [*allocs, *body[0].buffers], body[0].body
    shared = {buffer.name for buffer in allocs if buffer.scope == "shared"}

    def runs_ahead(at: int) -> bool:
        stmt, others = body[at], (body[:at], body[at + 1 :])
        fills_only_shared = stored_to(stmt) - set(allocated(stmt)) <= shared
        is_free = not touched(stmt) & stored_to(others)
        # Either all the copies are TMA loads, or none is.
        by_tma = _completions(body[0]) == ["tma"]
        is_alike = all(("tma" in _completions(one)) == by_tma for one in body[: at + 1])
        completions = _completions(stmt)
        waits_inside = "wgmma" in completions or len(completions) > 1
        return fills_only_shared and is_free and is_alike and not waits_inside

    count = next(at for at in range(len(body)) if at == len(body) - 1 or not runs_ahead(at))
    filled = stored_to(body[:count])
    rest = allocating((buffer for buffer in allocs if buffer.name not in filled), body[count:])
    return (allocs, body[:count], rest) if count else None


def _in_slot(body: Body, filled: set[str], slot: Expr) -> Body:
    def in_slot(load: Load) -> Load | None:
        return replace(load, indices=(slot, *load.indices)) if load.buffer in filled else None

    return rewrite(body, in_slot, Load)


def _with_threads(loop: For, copies: Body, rest: Body, filled: set[str]) -> Body:
    """The threads that compute also copy.

    The barrier says both that one slot is full and that the one before is free.
    """
    step, ahead = Var(loop.var), loop.stages - 1
    slot = simplify((step - loop.start) % loop.stages)
    copies, rest = _in_slot(copies, filled, slot), _in_slot(rest, filled, slot)
    commit: Body = ()
    wait: Body = ()
    if "copy" in _completions(copies):
        commit, wait = (COMMIT,), (Raw((f"tir_cp_wait<{ahead - 1}>();",)),)

    def issued(at: Expr) -> Body:
        for_iteration = simplify(substitute(copies, {loop.var: at}))
        return *under([op("<", at, loop.stop)], for_iteration), *commit

    first = For(loop.var, 0, ahead, issued(simplify(loop.start + step)), "unrolled")
    return first, replace(loop, body=(*wait, Barrier(), *issued(step + ahead), *rest), stages=1)


def _with_tma(
    loop: For, ring: str, copies: Body, rest: Body, filled: set[str], overlaps: bool
) -> Body:
    """If `overlaps`, the rest is all wgmma, which runs on while the next slot's is issued."""

    def ring_call(method: str) -> Raw:
        return Raw((f"{ring}.{method}();",))

    def on_ring(body: Body) -> Body:
        return rewrite(body, lambda call: replace(call, ring=ring), Call)

    slot = Var(f"{ring}.slot")
    copies, rest = on_ring(_in_slot(copies, filled, slot)), _in_slot(rest, filled, slot)
    producer = Producer(ring, loop.stages, (ring_call("acquire"), *copies, ring_call("publish")))
    advance, release = ring_call("advance"), ring_call("release")
    after: Body = ()
    if overlaps:  # an iteration releases the slot of the one before, once that one's wgmma is done
        after = *_awaited(rest), release
        rest = *_issued(on_ring(rest)), Raw(("tir_wgmma_wait<1>();",)), release, advance
    elif filled & touched(_without_products(rest)):
        # An mbarrier orders plain loads and ldmatrix before the next TMA load only through a fence.
        rest = *rest, advance, PROXY_FENCE, release
    else:
        rest = *rest, advance, release
    return replace(loop, body=(producer, ring_call("wait"), *rest), stages=1), *after


def _without_products(body: Body) -> Body:
    """What is left reaches memory through the generic proxy."""
    return rewrite(body, lambda call: () if _completion(call) == "wgmma" else None, Call)


def _pinned(body: Body) -> Body:
    """Keeps the compiler from moving uses of the products' fragments across a fence or a wait."""
    held = {
        load.buffer
        for call in find(body, Call)
        for role, load in call.operands.items()
        if intrinsic_named(call.intrinsic).operand(role).fragment
    }
    return tuple(Raw(("tir_pin(", Var(name), ");")) for name in sorted(held - set(allocated(body))))


def _issued(body: Body) -> Body:
    return *_pinned(body), Raw(("tir_wgmma_fence();",)), *body, Raw(("tir_wgmma_commit();",))


def _awaited(body: Body) -> Body:
    return Raw(("tir_wgmma_wait<0>();",)), *_pinned(body)
