"""Cuts a program into kernels, and the host's loops around them.

Each outermost bound loop starts a kernel.
"""

import math
from dataclasses import replace

from tir.analysis.facts import Facts
from tir.codegen.cuda.nodes import AXES, Across, Barrier, Producer, Roles, runs_on_threads
from tir.codegen.cuda.passes.barriers import place_barriers
from tir.codegen.cuda.passes.clusters import check_pairs, multicasts
from tir.codegen.cuda.passes.hazards import Hazards
from tir.codegen.cuda.passes.memory import not_shared, place_temporaries
from tir.codegen.cuda.passes.reductions import combine_across_threads
from tir.codegen.cuda.passes.threads import X, as_one_thread, launch_extents
from tir.codegen.nodes import (
    Alloc,
    Call,
    If,
    Let,
    Raw,
    Store,
    allocating,
    lowered_names,
    settle,
    stored_to,
)
from tir.errors import TargetLimit
from tir.ir.dtypes import u64
from tir.ir.expr import Expr, Var, op
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, Program
from tir.ir.stmt import BLOCK_AXES, THREAD_AXES, Body, For
from tir.ir.traversal import find, rebuild, rewrite, variables
from tir.ir.tree import nest, substitute, touched
from tir.targets.registry import intrinsic_named

MOST_THREADS, MOST_ALONG_Z, WARPGROUP = 1024, 64, 128
CLUSTER_BARRIER = Raw(("tir_cluster_sync();",))


def split_kernels(program: Program, pieces: set[str]) -> Program:
    """`pieces` are the variables of the parts of symbolic fusions."""
    scratch: list[Buffer] = []
    taken = lowered_names(program)

    def visit(body: Body, loops: tuple[For, ...], facts: Facts) -> Body:
        result: Body = ()
        for group in _grouped(body):
            match group:
                case [For() | Let() | If() | Alloc() as stmt] if _is_around_kernels(stmt):
                    result += (on_host(stmt, loops, facts),)
                case _:
                    result += _kernel(group, loops, facts, pieces, scratch, taken)
        return result

    def on_host(stmt: For | Let | If | Alloc, loops: tuple[For, ...], facts: Facts) -> Stmt:
        match stmt:
            case Let(value=head) | If(test=head) if touched(head):
                raise TargetLimit(
                    "the loops outside every bound loop run on the host, so their bounds"
                    " cannot be read from data"
                )
            case Alloc(buffers):
                stmt = replace(stmt, buffers=tuple(map(_between_kernels, buffers)))
            case For():
                loops, facts = (*loops, stmt), facts.inside(stmt)
            case If(test):
                facts = facts.given([test])
        return replace(stmt, body=visit(stmt.body, loops, facts))

    body = visit(program.body, (), Facts.of(program))
    return replace(program, body=allocating(scratch, body))


def _is_around_kernels(stmt: Stmt) -> bool:
    is_bound = isinstance(stmt, For) and stmt.axis
    return not is_bound and _has_bound_loop(stmt)


def _between_kernels(buffer: Buffer) -> Buffer:
    if buffer.scope in ("shared", "fragment"):
        raise not_shared(buffer)
    return replace(buffer, scope="global")


def _has_bound_loop(stmt: Stmt) -> bool:
    return any(loop.axis for loop in find(stmt, For))


def _grouped(body: Body) -> list[Body]:
    """Neighbours with no bound loop in them share one kernel."""
    groups: list[Body] = []
    for stmt in body:
        if groups and not _has_bound_loop(stmt) and not _has_bound_loop(groups[-1][-1]):
            groups[-1] += (stmt,)
        else:
            groups.append((stmt,))
    return groups


def _kernel(
    body: Body,
    host: tuple[For, ...],
    facts: Facts,
    pieces: set[str],
    scratch: list[Buffer],
    taken: set[str],
) -> Body:
    body, moved = place_temporaries(body, host)
    scratch += [buffer for buffer in moved if buffer.scope == "global"]
    shared = [buffer for buffer in moved if buffer.scope == "shared"]
    producers, producer = list(find(body, Producer)), _producer_part(body)
    body = rewrite(body, lambda stmt: () if isinstance(stmt, Producer) else None, Stmt)
    extents = launch_extents(body, facts)
    bound = [loop for loop in find(body, For) if loop.axis]
    dependent = {loop.var for loop in bound if loop.axis in THREAD_AXES and loop.var not in pieces}
    hazards = Hazards(facts, extents, {loop.var for loop in bound} - dependent)
    body = combine_across_threads(as_one_thread(body), hazards, taken)
    body = place_barriers(body, hazards, {buffer.name for buffer in shared})

    readers = _calls(body, "wgmma", "store")
    needs_fence = bool(touched([call.sources for call in readers]) & stored_to(body))
    body = rewrite(body, lambda _: Barrier(fence=needs_fence), Barrier)
    if producers:
        body, extents = _with_producer(body, producer, producers, extents, facts)
    _check_threads(extents)
    body = allocating(shared, body)
    body = substitute(body, {axis: 0 for axis in AXES if extents[axis] == 1})
    return settle(nest([For(axis, 0, extents[axis], (), axis) for axis in AXES], body)[0], facts)


def _calls(body: Body, *completions: str) -> list[Call]:
    calls = find(body, Call)
    return [call for call in calls if intrinsic_named(call.intrinsic).completion in completions]


def _check_threads(extents: dict[str, Expr]) -> None:
    counts = [int(extents[axis]) for axis in THREAD_AXES]
    if math.prod(counts) > MOST_THREADS or counts[2] > MOST_ALONG_Z:
        shape = " x ".join(map(str, counts))
        raise TargetLimit(
            f"a block would have {shape} = {math.prod(counts)} threads; the limit is"
            f" {MOST_THREADS}, and {MOST_ALONG_Z} along z"
        )


def _producer_part(body: Body) -> Body:
    """The TMA loads, in the loops around them."""

    def visit(stmt: Stmt, is_inside: bool) -> Stmt | Body:
        if isinstance(stmt, Store | Raw | Barrier):
            return stmt if is_inside else ()
        holds_loads = is_inside or isinstance(stmt, Producer)
        inner = rebuild(getattr(stmt, "body", ()), lambda child: visit(child, holds_loads))
        if isinstance(stmt, For) and runs_on_threads(stmt):
            are_alike = all(stmt.var in call.same_along for call in find(inner, Call))
            if stmt.var in variables(inner) and (is_inside or not are_alike):
                raise TargetLimit(
                    f"one thread issues all TMA loads, so they cannot differ along loop {stmt.var}"
                )
            return substitute(inner, {stmt.var: stmt.start})
        if not inner or isinstance(stmt, Producer | Alloc):
            return inner
        return replace(stmt, body=inner)  # type: ignore[type-var]

    return rebuild(body, lambda stmt: visit(stmt, False))


def _with_producer(
    body: Body, producer: Body, rings: list[Producer], extents: dict[str, Expr], facts: Facts
) -> tuple[Body, dict[str, Expr]]:
    """One more warpgroup, whose first thread runs ahead of the others as far as the rings allow."""
    threads = int(extents[X])
    if threads % 32 or any(extents[axis] != 1 for axis in THREAD_AXES[1:]):
        raise TargetLimit("a kernel with TMA loads needs whole warps, along threadIdx.x alone")
    if changed := (touched(producer) - stored_to(producer)) & stored_to(body):
        raise TargetLimit(
            f"TMA loads run ahead of the rest of their kernel, which writes {min(changed)}"
        )

    def without_producer(stmt: Stmt) -> Stmt | None:
        return replace(stmt, threads=threads) if isinstance(stmt, Barrier | Across) else None

    consumers = rewrite(body, without_producer, Stmt)
    issuer: Body = (If(op("==", Var(X), threads), as_one_thread(producer, BLOCK_AXES)),)
    if paired := {call.ring for call in multicasts(issuer)}:
        check_pairs(issuer, extents, facts)
    if threads == 2 * WARPGROUP and _calls(consumers, "wgmma"):
        # Equal shares of the registers, 168 a thread, leave too few beside the widest accumulator.
        # These shares add up to the same.
        consumers = Raw(("tir_claim_registers<224>();",)), *consumers
        issuer = Raw(("tir_release_registers<56>();",)), *issuer
    roles = Roles(op("<", Var(X), threads), consumers, issuer)
    if paired:  # neither block may start before the other's barriers exist, or leave before it ends
        body = Raw(("tir_fence_async();",)), CLUSTER_BARRIER, roles, CLUSTER_BARRIER
    else:
        body = Raw(("tir_fence_async();",)), Barrier(), roles
    for ring in reversed(rings):
        barriers = Buffer(f"{ring.ring}.barriers", u64, (2 * ring.stages,), "shared")
        kind = f"tir_ring<{ring.stages}, 2>" if ring.ring in paired else f"tir_ring<{ring.stages}>"
        declared = f"{kind} {ring.ring}(", barriers[0], f", {threads // 32});"
        body = (Alloc((barriers,), (Raw(declared), *body)),)
    return body, {**extents, X: threads + WARPGROUP}
