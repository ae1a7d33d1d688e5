"""Spreads a large prefetch over the work of the iteration that makes it.

A core can wait for only a dozen cache lines at once. Asked for thousands, it would stall until they
had all come. Asked for one now and then, it computes while they come.
"""

import math
from dataclasses import replace

from tir.codegen.nodes import Prefetch
from tir.codegen.passes.flatten import LINE
from tir.ir.arith import interval, row_major, simplify
from tir.ir.expr import Expr, Var
from tir.ir.nodes import Stmt
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, rewrite, statements_in
from tir.ir.tree import touched

LEAST_SPREAD_BYTES = 8192


def with_prefetch(body: Body, prefetch: Prefetch, shape: tuple[Expr, ...]) -> Body:
    """`shape` is that of the storage. Only a box of one unbroken run is spread."""
    corner, count = prefetch.corner, _run_length(prefetch.extents, shape)
    loops = _loops_to_reader(body, corner.buffer)
    extents = [interval(loop.stop)[1] for loop in loops]
    iterations = math.prod(extents)
    if count * corner.dtype.bytes < LEAST_SPREAD_BYTES or not 1 < iterations < math.inf:
        return prefetch, *body

    share = -(-count // iterations)
    done = row_major([Var(loop.var) for loop in loops], extents) * share
    start = replace(corner, indices=(*corner.indices[:-1], simplify(corner.indices[-1] + done)))
    is_one_line = share * corner.dtype.bytes <= LINE
    part = Prefetch(start, () if is_one_line else (*[1] * (len(shape) - 1), share))

    def rule(loop: For) -> For | None:
        return replace(loop, body=(part, *loop.body)) if loop.id == loops[-1].id else None

    return rewrite(body, rule, For)


def _run_length(extents: tuple[Expr, ...], shape: tuple[Expr, ...]) -> int:
    """The elements in a box of fixed size that has no gaps, or else 0."""
    first = next((axis for axis, extent in enumerate(extents) if extent != 1), len(extents))
    if extents[first + 1 :] != shape[first + 1 :]:
        return 0
    return math.prod(extent if isinstance(extent, int) else 0 for extent in extents)


def _loops_to_reader(body: tuple[Stmt, ...], buffer: str) -> list[For]:
    """The serial loops from 0 around all uses of a buffer."""
    users = [stmt for stmt in body if buffer in touched(stmt)]
    if len(users) != 1 or not [*find(users, For)]:
        return []
    (user,) = users
    if not isinstance(user, For):
        return _loops_to_reader(statements_in(user), buffer)
    if user.kind != "serial" or user.start != 0:
        return []
    return [user, *_loops_to_reader(user.body, buffer)]
