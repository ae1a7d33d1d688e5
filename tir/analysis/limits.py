"""Keeps a proof from running for ever. docs/primitives.md gives the limit."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tir.analysis.formula import isl
from tir.errors import Error

# isl does about a million operations a second. The heaviest step of a tensor-core matmul takes 0.3
# million, lowering it 0.9.
MOST_OPERATIONS = 4_000_000
OPERATIONS_PER_LOOP = 50_000  # more, for work on a whole program

# its lexmax says so of a few valid sets with several remainders
ISL_FAULT = "involves some of the domain dimensions"

_budgets: dict[int, int] = {}  # by thread; all share isl's one counter


@contextmanager
def proof_budget(error: type[Error], loops: int = 0) -> Iterator[None]:
    """Raises `error` instead of going past the limit, or past Python's on recursion.

    An inner budget draws on the outer.
    """
    context, thread = isl.DEFAULT_CONTEXT, threading.get_ident()
    if is_outermost := thread not in _budgets:
        _budgets[thread] = MOST_OPERATIONS + OPERATIONS_PER_LOOP * loops
        context.reset_operations()
        context.set_max_operations(sum(_budgets.values()))
    try:
        # Out of operations, islpy may also report a syntax error or return None, so only the
        # counter is believed.
        try:
            yield
        except Exception as cause:
            if not _is_spent():
                if isinstance(cause, RecursionError):
                    raise error(
                        "its expressions nest too deeply; keep some of their parts in temporaries"
                    ) from None
                if isinstance(cause, isl.Error) and ISL_FAULT in str(cause):
                    raise error(
                        "isl cannot solve these indices, so nothing is proved; use fewer // and %"
                    ) from None
                raise
        if _is_spent():
            raise error(
                f"the proofs need more than {_budgets[thread]:,} operations of isl, which is the"
                " limit; use fewer // and %, or fewer blocks in one loop"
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
