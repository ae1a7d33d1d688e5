"""Writes out unrolled loops, and loops that run just once."""

from tir.analysis.facts import Facts
from tir.arith import simplify
from tir.codegen.nodes import descend, settle, transform
from tir.stmt import Body, For, Program, Stmt
from tir.tree import rebuild, substitute


def unroll_loops(program: Program) -> Program:
    return transform(transform(program, _visit), settle)


def _visit(stmt: Stmt, facts: Facts) -> Body:
    if isinstance(stmt, For) and stmt.kind != "vectorized":
        if isinstance(extent := facts.decide(stmt.extent), int) and (extent <= 1 or stmt.kind == "unrolled"):
            copies = tuple(
                one for step in range(extent) for one in simplify(substitute(stmt.body, {stmt.var: stmt.start + step}))
            )
            return rebuild(copies, lambda one: _visit(one, facts))
    return descend(stmt, facts, _visit)
