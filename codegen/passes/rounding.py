"""Fixes which products are fused, so that every copy of a statement that later passes make rounds alike."""

from tir.expr import Op, settled
from tir.stmt import Program
from tir.tree import rewrite


def settle_rounding(program: Program) -> Program:
    return rewrite(program, lambda node: settled(node) if node.dtype.is_float else None, Op)
