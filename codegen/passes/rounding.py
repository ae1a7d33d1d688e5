"""Fixes which products are fused, so that all later copies of a statement round alike."""

from tir.ir.expr import Op
from tir.ir.program import Program
from tir.ir.rounding import settled
from tir.ir.traversal import rewrite


def settle_rounding(program: Program) -> Program:
    return rewrite(program, lambda node: settled(node) if node.dtype.is_float else None, Op)
