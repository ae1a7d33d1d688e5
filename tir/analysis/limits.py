"""Keeps a proof from running for ever. docs/primitives.md gives the limits."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from tir.analysis.alarm import alarm
from tir.analysis.difficulty import what_is_hard
from tir.analysis.formula import DIV, SET, isl
from tir.errors import Error
from tir.ir.stmt import Body, For
from tir.ir.traversal import find

T = TypeVar("T")

# isl does about a million operations a second. The heaviest step of a tensor-core matmul takes 0.3
# million, and lowering it 0.9.
MOST_OPERATIONS = 4_000_000
OPERATIONS_PER_LOOP = 50_000  # added to that, for work on a whole program
# A program holds the work of many steps, and one that they have led to should also parse and build.
STEPS_IN_A_PROGRAM = 8
MOST_OPTIONAL_OPERATIONS = 1_000_000  # for an answer that would only make code better
MOST_FACTOR = 2**30  # in a set with quotients
# On long numbers one operation can take any time. So a budget also ends after the CPU time that it
# would take at this rate, which is far below the usual one, and a few seconds more.
LEAST_OPERATIONS_PER_SECOND, SPARE_SECONDS = 160_000, 5

# Parts of the errors that isl's lexmax and its scheduler give for a few valid sets with remainders.
LEXMAX_FAULT = "involves some of the domain dimensions"
ISL_FAULTS = LEXMAX_FAULT, "unable to carry dependences"

# The budget of each thread that is proving. isl has one counter, so its limit is their sum.
_budgets: dict[int, int] = {}


@contextmanager
def proof_budget(
    error: type[Error], loops: int = 0, about: Body = (), steps: int = 1
) -> Iterator[None]:
    """Raises `error` instead of going past the limit, or past Python's on recursion.

    An inner budget draws on the outer. `about` holds the nests that the proofs concern, so that
    the error can name the hardest part of them.
    """
    thread = threading.get_ident()
    is_outermost = thread not in _budgets
    if is_outermost:
        _budgets[thread] = steps * MOST_OPERATIONS + OPERATIONS_PER_LOOP * loops
        _restart_counter()
    try:
        with alarm(_seconds_for(_budgets[thread])) if is_outermost else nullcontext():
            try:
                yield
            except Exception as cause:
                # Out of operations, islpy may also report a syntax error or return None, so only
                # the counter is believed.
                if not _is_spent():
                    if reason := _reason_to_refuse(cause, about):
                        raise error(reason) from None
                    raise
            if _is_spent():
                raise error(
                    f"the proofs need more than {_limit_reached(_budgets[thread])} of isl, which is"
                    f" the limit. {what_is_hard(about)}"
                ) from None
    finally:
        if is_outermost:
            del _budgets[thread]
            _restart_counter()


def program_budget(error: type[Error], body: Body) -> AbstractContextManager[None]:
    """The budget for checking or building a whole program."""
    return proof_budget(error, len(list(find(body, For))), body, STEPS_IN_A_PROGRAM)


def if_affordable(work: Callable[[], T], shares: int = 1) -> T | None:
    """The result of work that has a small budget of its own, or None if it needs more.

    isl cannot say how much of the budget around it was left, so that starts anew afterwards.
    """
    if _is_spent() or len(_budgets) > 1:  # other threads share the counter
        return work()
    operations = shares * MOST_OPTIONAL_OPERATIONS
    isl.DEFAULT_CONTEXT.reset_operations()
    isl.DEFAULT_CONTEXT.set_max_operations(operations)
    with alarm(_seconds_for(operations)):
        try:
            result = work()
            return None if _is_spent() else result
        except Exception:
            if _is_spent():
                return None
            raise
        finally:
            _restart_counter()


def give_up_on_vast_factors(points: Any) -> None:
    """Spends the budget at once if isl has made such factors in solving for a set's quotients.

    A search in that set would only run until its time is up, on ever longer numbers.
    """
    parts = (part.lift() for part in points.get_basic_sets() if part.dim(DIV))
    factors = (
        constraint.get_coefficient_val(SET, at).to_python()
        for part in parts
        for constraint in part.get_constraints()
        for at in range(part.dim(SET))
    )
    if _budgets and any(abs(factor) > MOST_FACTOR for factor in factors):
        isl.DEFAULT_CONTEXT.set_max_operations(1)


def _reason_to_refuse(cause: Exception, about: Body) -> str | None:
    """What to tell the user of a failure that their program caused. None for any other."""
    if isinstance(cause, RecursionError):
        return "its expressions nest too deeply; keep some of their parts in temporaries"
    if isinstance(cause, isl.Error) and any(fault in str(cause) for fault in ISL_FAULTS):
        return f"isl cannot solve these indices, so nothing is proved. {what_is_hard(about)}"
    return None


def _seconds_for(operations: int) -> float:
    return SPARE_SECONDS + operations / LEAST_OPERATIONS_PER_SECOND


def _limit_reached(operations: int) -> str:
    if isl.DEFAULT_CONTEXT.aborted():
        return f"{_seconds_for(operations):.0f} seconds"
    return f"{operations:,} operations"


def _restart_counter() -> None:
    isl.DEFAULT_CONTEXT.reset_operations()
    isl.DEFAULT_CONTEXT.set_max_operations(sum(_budgets.values()))


def _is_spent() -> bool:
    try:
        isl.Val.zero(isl.DEFAULT_CONTEXT)
    except isl.Error:
        return True
    return False
