"""Cuts out the part of two programs in which they differ, so that a proof need not read what is
around it.
"""

from dataclasses import replace

from tir.analysis.origins import changed_span
from tir.analysis.unravel import original_loops
from tir.ir.arith import in_range, is_affine
from tir.ir.expr import Expr, Var
from tir.ir.inits import expand
from tir.ir.program import Program
from tir.ir.stmt import Body, For


def spelled_out(program: Program) -> Program:
    """The program as proofs see it: each init is a block, and each fusion of symbolic extents its
    original loops.
    """
    return replace(program, body=original_loops(expand(program.body)))


def differing_parts(before: Program, after: Program) -> tuple[Program, Program]:
    """One iteration of the innermost loop around all differences.

    The variables of the loops outside are free in it.
    """
    old, new = (
        original_loops(expand(program.body[span.start : span.stop]))
        for program, span in zip((before, after), changed_span(before, after), strict=True)
    )
    known: list[Expr] = []
    while True:
        old, new = _without_equal_ends(old, new)
        match old, new:
            case [For() as one], [For() as other] if (one.var, one.start, one.stop) == (
                other.var,
                other.start,
                other.stop,
            ):
                known += filter(is_affine, in_range(Var(one.var), one.start, one.stop))
                old, new = one.body, other.body
            case _:
                break
    assumptions = (*before.assumptions, *known)
    return replace(before, body=old, assumptions=assumptions), replace(
        after, body=new, assumptions=assumptions
    )


def _without_equal_ends(old: Body, new: Body) -> tuple[Body, Body]:
    while old and new and old[0] == new[0]:
        old, new = old[1:], new[1:]
    while old and new and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
    return old, new
