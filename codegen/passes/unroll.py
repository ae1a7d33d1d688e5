"""Writes out unrolled loops, and loops that run just once."""

import functools
import math

from tir.analysis.facts import Facts
from tir.codegen.nodes import descend, settle, transform
from tir.ir.arith import simplify
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import rebuild
from tir.ir.tree import substitute


def unroll_loops(program: Program, most: float = math.inf) -> Program:
    """A loop of more than `most` iterations stays."""
    return transform(transform(program, functools.partial(_visit, most=most)), settle)


def _visit(stmt: Stmt, facts: Facts, most: float) -> Body:
    if isinstance(stmt, For) and stmt.kind != "vectorized" and not stmt.axis:
        if isinstance(extent := facts.decide(stmt.extent), int) and (
            extent <= 1 or (stmt.kind == "unrolled" and extent <= most)
        ):
            copies = tuple(
                one
                for step in range(extent)
                for one in simplify(substitute(stmt.body, {stmt.var: stmt.start + step}))
            )
            return rebuild(copies, lambda one: _visit(one, facts, most))
    return descend(stmt, facts, functools.partial(_visit, most=most))
