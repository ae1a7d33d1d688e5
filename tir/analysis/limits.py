"""Keeps a proof from running for ever."""

from collections.abc import Iterator
from contextlib import contextmanager

from tir.analysis.formula import isl
from tir.errors import Error

MOST_OPERATIONS = 20_000_000  # of isl, for one step, or to check or lower one loop nest


@contextmanager
def proof_budget(error: type[Error], nests: int = 1) -> Iterator[None]:
    """Raises `error` instead of going past the limit, or past Python's on recursion."""
    context = isl.DEFAULT_CONTEXT
    context.reset_operations()
    context.set_max_operations(MOST_OPERATIONS * max(nests, 1))
    try:
        yield
    except isl.Error as cause:
        if "maximal number of operations" not in str(cause):
            raise
        raise error(
            f"its proof needs more than {MOST_OPERATIONS:,} operations of isl, which is the limit; use fewer // and %"
        ) from None
    except RecursionError:
        raise error("its expressions nest too deeply; keep some of their parts in temporaries") from None
    finally:
        context.set_max_operations(0)
