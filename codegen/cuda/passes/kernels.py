"""Cuts a program into kernels, each starting at an outermost bound loop, and the host's loops
around them.
"""

import math
from dataclasses import replace

from tir.analysis.facts import Facts
from tir.codegen.cuda.nodes import AXES, Across, Barrier, Producer, runs_on_threads
from tir.codegen.cuda.passes.barriers import place_barriers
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


def split_kernels(program: Program, pieces: set[str]) -> Program:
    """`pieces` are the variables of the parts of symbolic fusions."""
    scratch: list[Buffer] = []
    taken = lowered_names(program)

    def visit(body: Body, loops: tuple[For, ...], facts: Facts) -> Body:
        result: Body = ()
        for group in _grouped(body):
            match group:
                case [For() | Let() | If() | Alloc() as stmt] if not getattr(
                    stmt, "axis", None
                ) and _has_bound_loop(stmt):
                    if touched([getattr(stmt, name, ()) for name in ("value", "test")]):
                        raise TargetLimit(
                            "the loops outside every bound loop run on the host, so their bounds"
                            " cannot be read from data"
                        )
                    if isinstance(stmt, Alloc):
                        stmt = replace(stmt, buffers=tuple(map(_between_kernels, stmt.buffers)))
                    inner = (
                        facts.inside(stmt)
                        if isinstance(stmt, For)
                        else facts.given([stmt.test] if isinstance(stmt, If) else [])
                    )
                    result += (
                        replace(
                            stmt,
                            body=visit(
                                stmt.body, (*loops, stmt) if isinstance(stmt, For) else loops, inner
                            ),
                        ),
                    )
                case _:
                    result += _kernel(group, loops, facts, pieces, scratch, taken)
        return result

    body = visit(program.body, (), Facts.of(program))
    body = allocating(scratch, body)
    return replace(program, body=body)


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

    read_async = touched(
        [
            call.sources
            for call in find(body, Call)
            if intrinsic_named(call.intrinsic).completion == "wgmma"
        ]
    )
    body = rewrite(body, lambda barrier: Barrier(fence=bool(read_async & stored_to(body))), Barrier)
    if producers:
        body, extents = _with_producer(body, producer, producers, extents)
    counts = [int(extents[axis]) for axis in THREAD_AXES]
    if math.prod(counts) > MOST_THREADS or counts[2] > MOST_ALONG_Z:
        shape = " x ".join(map(str, counts))
        raise TargetLimit(
            f"a block would have {shape} = {math.prod(counts)} threads; the limit is"
            f" {MOST_THREADS}, and {MOST_ALONG_Z} along z"
        )
    body = allocating(shared, body)
    body = substitute(body, {axis: 0 for axis in AXES if extents[axis] == 1})
    return settle(nest([For(axis, 0, extents[axis], (), axis) for axis in AXES], body)[0], facts)


def _producer_part(body: Body) -> Body:
    """The TMA loads, in the loops around them."""

    def visit(stmt: Stmt, is_inside: bool) -> Stmt | Body:
        if isinstance(stmt, Store | Raw | Barrier):
            return stmt if is_inside else ()
        inner = rebuild(
            getattr(stmt, "body", ()),
            lambda child: visit(child, is_inside or isinstance(stmt, Producer)),
        )
        if isinstance(stmt, For) and runs_on_threads(stmt):
            if stmt.var in variables(inner) and (
                is_inside or not all(stmt.var in call.same_along for call in find(inner, Call))
            ):
                raise TargetLimit(
                    f"one thread issues all TMA loads, so they cannot differ along loop {stmt.var}"
                )
            return substitute(inner, {stmt.var: stmt.start})
        if not inner or isinstance(stmt, Producer | Alloc):
            return inner
        return replace(stmt, body=inner)  # type: ignore[type-var]

    return rebuild(body, lambda stmt: visit(stmt, False))


def _with_producer(
    body: Body, producer: Body, rings: list[Producer], extents: dict[str, Expr]
) -> tuple[Body, dict[str, Expr]]:
    """One more warpgroup, whose first thread runs ahead of the others as far as the rings allow."""
    threads = int(extents[X])
    if threads % 32 or any(extents[axis] != 1 for axis in THREAD_AXES[1:]):
        raise TargetLimit("a kernel with TMA loads needs whole warps, along threadIdx.x alone")
    if changed := (touched(producer) - stored_to(producer)) & stored_to(body):
        raise TargetLimit(
            f"TMA loads run ahead of the rest of their kernel, which writes {min(changed)}"
        )
    body = rewrite(
        body,
        lambda stmt: replace(stmt, threads=threads) if isinstance(stmt, Barrier | Across) else None,
        Stmt,
    )
    issuer = If(op("==", Var(X), threads), as_one_thread(producer, BLOCK_AXES))
    last: Body = (issuer,)
    if threads == 2 * WARPGROUP and any(
        intrinsic_named(call.intrinsic).completion == "wgmma" for call in find(body, Call)
    ):
        # Equal shares, 168 a thread, leave too few beside the widest accumulator. These add up to
        # the same.
        body, last = (
            (Raw(("tir_claim_registers<224>();",)), *body),
            (Raw(("tir_release_registers<56>();",)), issuer),
        )
    body = (Raw(("tir_fence_async();",)), Barrier(), If(op("<", Var(X), threads), body, last))
    for ring in reversed(rings):
        barriers = Buffer(f"{ring.ring}.barriers", u64, (2 * ring.stages,), "shared")
        body = (
            Alloc(
                (barriers,),
                (
                    Raw(
                        (
                            f"tir_ring<{ring.stages}> {ring.ring}(",
                            barriers[0],
                            f", {threads // 32});",
                        )
                    ),
                    *body,
                ),
            ),
        )
    return body, {**extents, X: threads + WARPGROUP}
