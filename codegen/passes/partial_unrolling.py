"""Unrolls only in part the loops whose copies would be too much code.

A C compiler's time grows faster than the length of a function, and code that is past the size of
the instruction cache gains nothing from having no branches.
"""

from dataclasses import replace

from tir.codegen.nodes import lowered_names
from tir.ir.arith import simplify
from tir.ir.expr import Load, Op, Var
from tir.ir.nodes import Stmt
from tir.ir.operators import MATH
from tir.ir.program import Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, rewrite, statements_in
from tir.ir.tree import claim, substitute

FEW_COPIES = 128  # of a statement: up to here, all are written out, as a register tile needs
MOST_WEIGHT = 1024  # of what a loop with more copies is written out to: about its instructions
LONG_OPERATION = 16  # the weight of a function like exp, and of an access to a 16-bit float


def limit_unrolling(program: Program) -> Program:
    taken = lowered_names(program)

    def rule(loop: For) -> Body | None:
        if _times(loop) == 1 or _copies(loop) <= FEW_COPIES or _weight(loop) <= MOST_WEIGHT:
            return None
        factor = MOST_WEIGHT * _times(loop) // _weight(loop)
        if factor < 2:
            return (replace(loop, kind="serial"),)
        chunks, left = divmod(_times(loop), factor)
        chunk = claim(f"{loop.var}_chunk", taken)
        value = loop.start + Var(chunk) * factor + Var(loop.var)
        body = simplify(substitute(loop.body, {loop.var: value}))
        rolled = For(chunk, 0, chunks, (For(loop.var, 0, factor, body, "unrolled"),))
        rest = replace(loop, start=simplify(loop.start + chunks * factor))
        return (rolled, rest) if left else (rolled,)

    return rewrite(program, rule, For)


def _times(stmt: Stmt) -> int:
    """How often a statement's body is written out."""
    if isinstance(stmt, For) and stmt.kind == "unrolled" and isinstance(stmt.extent, int):
        return max(stmt.extent, 1)
    return 1


def _copies(stmt: Stmt) -> int:
    return _times(stmt) * max(map(_copies, statements_in(stmt)), default=1)


def _weight(stmt: Stmt) -> int:
    if inner := statements_in(stmt):
        return _times(stmt) * sum(map(_weight, inner))
    weight = 1
    for node in find(stmt, Op):
        if node.name in MATH:
            weight += LONG_OPERATION
        elif not node.dtype.weak:
            weight += 1
    return weight + sum(LONG_OPERATION if load.dtype.is_half else 1 for load in find(stmt, Load))
