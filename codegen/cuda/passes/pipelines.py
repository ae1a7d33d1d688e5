"""Runs copies ahead into rings of slots, and waits for asynchronous instructions."""

import itertools
from dataclasses import replace

from tir.codegen.cuda.nodes import Barrier, Producer
from tir.codegen.nodes import Alloc, Call, Raw, Store, allocated, allocating, stored_to, under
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


def place_pipelines(program: Program) -> Program:
    rings = (f"tir_ring{number}" for number in itertools.count())

    def visit(stmt: Stmt) -> Stmt | Body:
        match _completions(stmt):
            case ["copy"]:
                return stmt, COMMIT, Raw(("tir_cp_wait<0>();",))
            case ["tma"]:
                raise TargetLimit(
                    f"the TMA load of {min(stored_to(stmt))} must be at the start of a loop with a"
                    " pipeline"
                )
        if isinstance(stmt, For) and stmt.stages > 1 and (parts := _taken_apart(stmt)):
            allocs, copies, rest = parts
            filled = stored_to(copies)
            if _completions(copies) == ["tma"]:
                overlaps = _completions(rest) == ["wgmma"]
                body = _with_tma(
                    stmt,
                    next(rings),
                    copies,
                    rest if overlaps else rebuild(rest, visit),
                    filled,
                    overlaps,
                )
            else:
                body = _with_threads(stmt, copies, rebuild(rest, visit), filled)
            staged = [
                replace(buffer, shape=(stmt.stages, *buffer.shape))
                for buffer in allocs
                if buffer.name in filled
            ]
            return allocating(staged, body)
        return rebuild(stmt, lambda child: visit(child) if isinstance(child, Stmt) else child)

    return replace(program, body=rebuild(program.body, visit))


def await_products(program: Program) -> Program:
    """Puts a fence before each nest of wgmma that no pipeline overlaps, and a wait after it.

    Both go inside the nest's guards. With a test between them and the products, ptxas serializes
    all those of the kernel.
    """

    def visit(stmt: Stmt) -> Stmt | Body:
        if (
            isinstance(stmt, For | Call)
            and _completions(stmt) == ["wgmma"]
            and not any(call.ring for call in find(stmt, Call))
        ):
            return *_issued((stmt,)), *_awaited((stmt,))
        return rebuild(stmt, lambda child: visit(child) if isinstance(child, Stmt) else child)

    return replace(program, body=rebuild(program.body, visit))


def _completions(root: object) -> list[str | None]:
    """The ways in which the stores in a statement are waited for."""
    return list(
        {
            intrinsic_named(store.intrinsic).completion if isinstance(store, Call) else None
            for store in find(root, Store)
        }
    )


def _taken_apart(loop: For) -> tuple[list[Buffer], Body, Body] | None:
    """The temporaries of an iteration, the statements at its start that can run ahead, and the
    rest.
    """
    allocs: list[Buffer] = []
    body = loop.body
    while len(body) == 1 and isinstance(body[0], Alloc):
        allocs, body = [*allocs, *body[0].buffers], body[0].body
    shared = {buffer.name for buffer in allocs if buffer.scope == "shared"}

    def runs_ahead(at: int) -> bool:
        own = set(allocated(body[at]))
        is_alike = all(
            ("tma" in _completions(one)) == (_completions(body[0]) == ["tma"])
            for one in body[: at + 1]
        )
        waits = "wgmma" in _completions(body[at]) or (
            len(_completions(body[at])) > 1 and any(_completions(body[at]))
        )
        is_free = not touched(body[at]) & stored_to((body[:at], body[at + 1 :]))
        return stored_to(body[at]) - own <= shared and is_free and is_alike and not waits

    count = next(at for at in range(len(body)) if at == len(body) - 1 or not runs_ahead(at))
    filled = stored_to(body[:count])
    rest = allocating((buffer for buffer in allocs if buffer.name not in filled), body[count:])
    return (allocs, body[:count], rest) if count else None


def _in_slot(body: Body, filled: set[str], slot: Expr) -> Body:
    return rewrite(
        body,
        lambda load: (
            replace(load, indices=(slot, *load.indices)) if load.buffer in filled else None
        ),
        Load,
    )


def _with_threads(loop: For, copies: Body, rest: Body, filled: set[str]) -> Body:
    """The threads that compute also copy.

    The barrier says both that one slot is full and that the one before is free.
    """
    step, ahead, is_async = Var(loop.var), loop.stages - 1, "copy" in _completions(copies)
    copies, rest = (
        _in_slot(part, filled, simplify((step - loop.start) % loop.stages))
        for part in (copies, rest)
    )

    def issued(at: Expr) -> Body:
        return (
            *under([op("<", at, loop.stop)], simplify(substitute(copies, {loop.var: at}))),
            *[COMMIT] * is_async,
        )

    wait = [Raw((f"tir_cp_wait<{ahead - 1}>();",))] * is_async
    first = For(loop.var, 0, ahead, issued(simplify(loop.start + step)), "unrolled")
    return first, replace(loop, body=(*wait, Barrier(), *issued(step + ahead), *rest), stages=1)


def _with_tma(
    loop: For, ring: str, copies: Body, rest: Body, filled: set[str], overlaps: bool
) -> Body:
    """If `overlaps`, the rest is all wgmma, which runs on while the next slot's is issued."""
    copies, rest = (_in_slot(part, filled, Var(f"{ring}.slot")) for part in (copies, rest))
    copies = rewrite(copies, lambda call: replace(call, ring=ring), Call)
    producer = Producer(
        ring, loop.stages, (Raw((f"{ring}.acquire();",)), *copies, Raw((f"{ring}.publish();",)))
    )
    release = Raw((f"{ring}.release();",))
    after: Body = ()
    if overlaps:
        rest, after = (
            rewrite(rest, lambda call: replace(call, ring=ring), Call),
            (*_awaited(rest), release),
        )
        rest = *_issued(rest), Raw(("tir_wgmma_wait<1>();",)), release, Raw((f"{ring}.advance();",))
    else:
        rest = *rest, Raw((f"{ring}.advance();",)), release
    return replace(loop, body=(producer, Raw((f"{ring}.wait();",)), *rest), stages=1), *after


def _pinned(body: Body) -> Body:
    held = {
        load.buffer
        for call in find(body, Call)
        for role, load in zip(call.roles, (call.target, *call.sources), strict=True)
        if intrinsic_named(call.intrinsic).operand(role).fragment
    }
    return tuple(Raw(("tir_pin(", Var(name), ");")) for name in sorted(held - set(allocated(body))))


def _issued(body: Body) -> Body:
    return *_pinned(body), Raw(("tir_wgmma_fence();",)), *body, Raw(("tir_wgmma_commit();",))


def _awaited(body: Body) -> Body:
    return Raw(("tir_wgmma_wait<0>();",)), *_pinned(body)
