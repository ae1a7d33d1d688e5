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
        extent, most_copies = facts.decide(stmt.extent), most if stmt.kind == "unrolled" else 1
        if isinstance(extent, int) and extent <= most_copies:
            copies: list[Stmt] = []
            for step in range(extent):
                copies += simplify(substitute(stmt.body, {stmt.var: stmt.start + step}))
            return rebuild(tuple(copies), lambda copy: _visit(copy, facts, most))
    return descend(stmt, facts, functools.partial(_visit, most=most))
