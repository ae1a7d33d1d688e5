"""Keeps a proof from running for ever, and an expression from outgrowing the stack. docs/primitives.md lists the limits."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tir.analysis.formula import isl
from tir.errors import Error, ProgramError
from tir.expr import Expr, Load, Op

# isl does about a million operations a second. The heaviest step of a tensor-core matmul takes 0.3 million, lowering it 0.9.
MOST_OPERATIONS = 4_000_000
OPERATIONS_PER_LOOP = 50_000  # more, for work on a whole program
MOST_BLOCKS = 1000
MOST_DEPTH, MOST_NODES = 500, 10_000  # of one expression, written out
FRAMES_PER_LEVEL, PLAIN_DEPTH = 12, 32  # Python's default stack has room for the latter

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
                raise
        if _is_spent():
            raise error(
                f"the proofs need more than {_budgets[thread]:,} operations of isl, which is the limit; use fewer // and %"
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


def make_room(depth: int) -> None:
    """Raises Python's limit on recursion for a deep expression. It stays raised, as even `==` on the program recurses."""
    if depth > PLAIN_DEPTH:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + FRAMES_PER_LEVEL * MOST_DEPTH))


def check_size(*exprs: Expr) -> None:
    """Refuses an expression past the limits. It neither recurses nor visits a shared part twice, so it is safe on any."""
    measures: dict[int, tuple[int, int]] = {}
    pending = list(exprs)
    while pending:
        node = pending[-1]
        parts = node.args if isinstance(node, Op) else node.indices if isinstance(node, Load) else ()
        if missing := [part for part in parts if id(part) not in measures]:
            pending += missing
            continue
        depth = 1 + max((measures[id(part)][0] for part in parts), default=0)
        nodes = 1 + sum(measures[id(part)][1] for part in parts)
        if depth > MOST_DEPTH or nodes > MOST_NODES:
            excess = f"nests more than {MOST_DEPTH} deep" if depth > MOST_DEPTH else f"has more than {MOST_NODES:,} parts"
            raise ProgramError(f"an expression {excess}, which is the limit; use a reduction, or keep parts of it in temporaries")
        measures[id(pending.pop())] = depth, nodes
    make_room(max((measures[id(expr)][0] for expr in exprs), default=0))
