"""How a primitive refuses, and the two proofs that it calls."""

import operator
from collections.abc import Collection, Mapping
from typing import Any

from tir.analysis.dataflow import changed_dataflow, unwritten_read
from tir.analysis.order import changed_order
from tir.analysis.promises import malformation
from tir.errors import ScheduleError
from tir.expr import Expr
from tir.stmt import Block, Body, Program, Stmt
from tir.tree import find, holding


class Counterexample(ScheduleError):
    """The step would change the result."""


def well_formed(program: Program) -> Program:
    if fault := malformation(program):
        raise ScheduleError(fault)
    return program


def prove_order(before: Program, after: Program, within: Stmt | Body, moved: Mapping[str, Expr] = {}) -> Program:
    """`after`, if it only runs the executions of the blocks `within` in another order that gives the same result."""
    if fault := changed_order(before, well_formed(after), [block.name for block in find(within, Block)], moved):
        raise Counterexample(fault)
    return after


def prove_dataflow(before: Program, after: Program, buffers: Collection[str], dissolved: Collection[str] = ()) -> Program:
    """`after`, if every read of these buffers gets the same value in it."""
    if fault := changed_dataflow(before, well_formed(after), buffers, dissolved):
        raise Counterexample(fault)
    # An update whose result nothing reads is in no flow, but it must still have something to update.
    updated = {block.target.buffer for block in find(holding(after, *buffers), Block) if block.reducer}
    for name in sorted(filter(after.is_temporary, updated & set(buffers))):
        if fault := unwritten_read(after, name):
            raise ScheduleError(fault)
    return after


def whole_number(value: Any, what: str, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= operator.index(value) < 2**31:
        raise ScheduleError(f"{what} must be a whole number from {least} to 2**31, not {value!r}")
    return operator.index(value)


def factor_list(factors: Any, inferred: bool) -> list[Any]:
    """Checks a list of factors, of which one may be None if it can be `inferred`."""
    if isinstance(factors, str) or not hasattr(factors, "__len__"):
        raise ScheduleError(f"the factors are a list, such as {[None, 8] if inferred else [8, 16, 1]}, not {factors!r}")
    checked = [None if one is None and inferred else whole_number(one, "a factor") for one in factors]
    if checked.count(None) > 1:
        raise ScheduleError("only one factor can be None")
    return checked
