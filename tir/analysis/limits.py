"""Keeps a proof from running for ever, and an expression from growing too large. docs/primitives.md lists the limits."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tir.analysis.formula import isl
from tir.dtypes import index
from tir.errors import Error, ProgramError
from tir.expr import Expr, Load, Op
from tir.operators import COMPARISONS
from tir.printer import ATOM, PRECEDENCE

# isl does about a million operations a second. The heaviest step of a tensor-core matmul takes 0.3 million, lowering it 0.9.
MOST_OPERATIONS = 4_000_000
OPERATIONS_PER_LOOP = 50_000  # more, for work on a whole program
MOST_BLOCKS = 1000
MOST_REDUCTIONS = 5  # in one another's terms; each level multiplies the times that the innermost is read
MOST_DEPTH, MOST_NODES = 500, 10_000  # of one expression, written out
MOST_BRACKETS = 150  # Python reads no more than 200
MOST_CASES = 128  # of an index, from abs, minimum, maximum and conditionals
MOST_HELPERS = 200  # that call one another

ISL_FAULT = "involves some of the domain dimensions"  # its lexmax says so of a few valid sets with several remainders

_budgets: dict[int, int] = {}  # by thread; all share isl's one counter


@contextmanager
def proof_budget(error: type[Error], loops: int = 0) -> Iterator[None]:
    """Raises `error` instead of going past the limit, or past Python's on recursion. An inner budget draws on the outer."""
    context, thread = isl.DEFAULT_CONTEXT, threading.get_ident()
    if is_outermost := thread not in _budgets:
        _budgets[thread] = MOST_OPERATIONS + OPERATIONS_PER_LOOP * loops
        context.reset_operations()
        context.set_max_operations(sum(_budgets.values()))
    try:
        # Out of operations, islpy may also report a syntax error or return None, so only the counter is believed.
        try:
            yield
        except Exception as cause:
            if not _is_spent():
                if isinstance(cause, RecursionError):
                    raise error("its expressions nest too deeply; keep some of their parts in temporaries") from None
                if isinstance(cause, isl.Error) and ISL_FAULT in str(cause):
                    raise error("isl cannot solve these indices, so nothing is proved; use fewer // and %") from None
                raise
        if _is_spent():
            raise error(
                f"the proofs need more than {_budgets[thread]:,} operations of isl, which is the limit; "
                "use fewer // and %, or fewer blocks in one loop"
            ) from None
    finally:
        if is_outermost:
            del _budgets[thread]
            context.reset_operations()
            context.set_max_operations(sum(_budgets.values()))


def _is_spent() -> bool:
    try:
        isl.Val.zero(isl.DEFAULT_CONTEXT)
    except isl.Error:
        return True
    return False


class _Measure(NamedTuple):
    depth: int
    nodes: int
    brackets: int  # how deep they may nest in the printed text
    cases: int  # into which isl would cut it; isl's counter misses most of the time that those take


def check_size(*exprs: Expr) -> None:
    """Refuses an expression past the limits. It neither recurses nor visits a shared part twice, so it is safe on any."""
    measures: dict[int, _Measure] = {}
    pending = list(exprs)
    while pending:
        node = pending[-1]
        parts = node.args if isinstance(node, Op) else node.indices if isinstance(node, Load) else ()
        if missing := [part for part in parts if id(part) not in measures]:
            pending += missing
            continue
        inner = [measures[id(part)] for part in parts]
        measures[id(pending.pop())] = own = _Measure(
            1 + max((one.depth for one in inner), default=0),
            1 + sum(one.nodes for one in inner),
            max((one.brackets + _is_bracketed(node, at) for at, one in enumerate(inner)), default=0),
            _cases(node, [one.cases for one in inner]),
        )
        is_proved = isinstance(node, Load) or (isinstance(node, Op) and node.name in COMPARISONS)
        for found, most, what in (
            (own.depth, MOST_DEPTH, "nests more than {} deep"),
            (own.nodes, MOST_NODES, "has more than {:,} parts"),
            (own.brackets, MOST_BRACKETS, "needs brackets more than {} deep"),
            (max(one.cases for one in inner) if is_proved and inner else 0, MOST_CASES, "has an index of more than {} cases"),
        ):
            if found > most:
                raise ProgramError(f"an expression {what.format(most)}, which is the limit; keep parts of it in temporaries")


def _is_bracketed(node: Expr, at: int) -> bool:
    if not isinstance(node, Op) or node.name not in PRECEDENCE:
        return True
    part, chains = node.args[at], {"select": 2, "**": 1}.get(node.name, 0)
    return isinstance(part, Op) and PRECEDENCE.get(part.name, ATOM) < PRECEDENCE[node.name] + (at != chains)


def _cases(node: Expr, inner: list[int]) -> int:
    if not isinstance(node, Op) or node.dtype is not index or node.name == "cast":
        return 1
    if node.name == "select":
        return inner[1] + inner[2]
    return math.prod(inner) * (1 + (node.name == "abs")) + (node.name in ("minimum", "maximum"))
