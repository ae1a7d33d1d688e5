"""Cuts vectorized loops to the machine's width, and sinks them.

In the end each is `for lane in range(lanes)` around one store or one check.
"""

from dataclasses import replace

from tir.codegen.nodes import Alloc, Check, If, Let, Prefetch, Store, head_of, lowered_names
from tir.ir.arith import ceil_div, simplify
from tir.ir.expr import Expr, Load, Op, Var, dtype_of, op
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, rebuild, rewrite, variables
from tir.ir.tree import claim, substitute

MOST_UNROLLED = 4  # vectors; a longer loop stays a loop


def split_vectors(program: Program, vector_bytes: int) -> Program:
    taken = lowered_names(program)
    lane = claim("lane", taken)

    def rule(loop: For) -> Stmt | None:
        if loop.kind != "vectorized":
            return None
        extent, lanes = loop.extent, vector_bytes // widest_bytes(loop)
        while isinstance(extent, int) and lanes >= 2 * extent and lanes > 1:
            lanes //= 2
        if lanes < 2:
            return replace(loop, kind="serial")
        chunks, offset = ceil_div(extent, lanes), Var(loop.var) * lanes + Var(lane)
        body = simplify(substitute(loop.body, {loop.var: loop.start + offset}))
        tail = None if simplify(extent % lanes) == 0 else op("<", offset, extent)
        kind = "unrolled" if isinstance(chunks, int) and chunks <= MOST_UNROLLED else "serial"
        sunk = _sunk(body, lane, lanes, tail)
        if tail is not None and kind == "serial" and _has_several_steps(body):
            # With one test for all the statements, the last vector can be peeled off the loop.
            is_whole = simplify(substitute(tail, {lane: lanes - 1}))
            sunk = (If(is_whole, _sunk(body, lane, lanes, None), sunk),)
        return For(loop.var, 0, chunks, sunk, kind)

    return rewrite(program, rule, For)


def _has_several_steps(body: Body) -> bool:
    return sum(isinstance(stmt, Store | Check) for stmt in find(body, Stmt)) > 1


def widest_bytes(loop: For) -> int:
    """The bytes of the widest value that a lane holds.

    Indices do not count, and 16-bit floats are computed as f32.
    """
    types = {dtype_of(value) for kind in (Load, Op) for value in find(loop.body, kind)}
    return max(4 if dtype.is_half else dtype.bytes for dtype in types if not dtype.weak)


def _sunk(body: Body, lane: str, lanes: int, tail: Expr | None) -> Body:
    """No lane depends on another, so each statement can run for all of them before the next.

    `tail` tells the lanes that exist in the last vector.
    """

    def visit(stmt: Stmt) -> Stmt | Body:
        match stmt:
            case Check() if lane not in variables(stmt):
                return stmt
            case Store() | Check():
                masked = stmt if tail is None else replace(stmt, guards=(tail, *stmt.guards))
                return For(lane, 0, lanes, (masked,), "vectorized")
            case Prefetch():
                return simplify(substitute(stmt, {lane: 0}))
            case Alloc():
                widened = _for_each_lane(stmt, lane, lanes)
                return replace(widened, body=rebuild(widened.body, visit))
            case For() | If() | Let() if lane not in variables(head_of(stmt)):
                return rebuild(stmt, lambda part: visit(part) if isinstance(part, Stmt) else part)
        # The lanes take paths of their own, so they run one after the other.
        return For(lane, 0, lanes, (stmt,) if tail is None else (If(tail, (stmt,)),))

    return rebuild(body, visit)


def _for_each_lane(alloc: Alloc, lane: str, lanes: int) -> Alloc:
    """Gives each lane its own copy of the buffers, along a new last axis."""
    names = {buffer.name for buffer in alloc.buffers}

    def in_lane(load: Load) -> Load | None:
        return replace(load, indices=(*load.indices, Var(lane))) if load.buffer in names else None

    def widened(buffer: Buffer) -> Buffer:
        is_scalar = all(extent == 1 for extent in buffer.shape)
        scope = "register" if is_scalar else buffer.scope
        return replace(buffer, shape=(*buffer.shape, lanes), scope=scope)

    body = rewrite(alloc.body, in_lane, Load)
    body = rewrite(body, lambda fetch: () if fetch.corner.buffer in names else None, Prefetch)
    return Alloc(tuple(map(widened, alloc.buffers)), body)
