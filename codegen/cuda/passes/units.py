"""Replaces each variable that has just one value by that value, and cancels quotients.

Otherwise a register's index could seem to depend on the thread or the block.
"""

from dataclasses import replace

from tir.analysis.facts import Facts
from tir.analysis.quotients import without_quotients
from tir.codegen.nodes import Let, Store, allocated, descend, transform
from tir.ir.arith import is_affine, simplify
from tir.ir.expr import Load, op
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import rewrite
from tir.ir.tree import substitute


def fold_unit_variables(program: Program) -> Program:
    local = {name for name, buffer in allocated(program.body).items() if buffer.scope == "local"}

    def cancelled(load: Load, facts: Facts) -> Load | None:
        if load.buffer not in local:
            return None
        return replace(load, indices=tuple(without_quotients(one, facts) for one in load.indices))

    def visit(stmt: Stmt, facts: Facts) -> Body:
        match stmt:
            case For(var, int() as start, _, body) if stmt.extent == 1:
                stmt = replace(stmt, body=simplify(substitute(body, {var: start})))
            case Let(var, value, body) if is_affine(value) and facts.proves(op("==", value, 0)):
                stmt = replace(stmt, body=simplify(substitute(body, {var: 0})))
            case Store():  # a reshape's `(8 * h + d) % 8` runs along a fragment only once it is `d`
                stmt = simplify(stmt, facts.ranges)
                stmt = rewrite(stmt, lambda load: cancelled(load, facts), Load)
        return descend(stmt, facts, visit)

    return transform(program, visit)
