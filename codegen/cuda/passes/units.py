"""Replaces each variable that has one value by it, so that no register's index seems to depend on the thread or the block."""

from dataclasses import replace

from tir.arith import Ranges, interval, is_affine, simplify, within
from tir.codegen.nodes import Let
from tir.stmt import For, Program, Stmt
from tir.tree import rebuild, substitute


def fold_unit_variables(program: Program) -> Program:
    def visit(stmt: Stmt, ranges: Ranges) -> Stmt:
        if isinstance(stmt, For):
            ranges = within(ranges, stmt.var, stmt.start, stmt.stop)
        elif isinstance(stmt, Let) and is_affine(stmt.value):
            ranges = {**ranges, stmt.var: interval(stmt.value, ranges)}
        else:
            return rebuild(stmt, lambda child: visit(child, ranges) if isinstance(child, Stmt) else child)
        least, greatest = ranges[stmt.var]
        body = simplify(substitute(stmt.body, {stmt.var: int(least)})) if least == greatest else stmt.body
        return replace(stmt, body=rebuild(body, lambda child: visit(child, ranges)))

    return replace(program, body=rebuild(program.body, lambda stmt: visit(stmt, {})))
