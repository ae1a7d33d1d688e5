"""Programs made by code."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import overload

from tir.errors import ProgramError
from tir.ir.dtypes import DType
from tir.ir.expr import Expr, Load, Operand, Scalar, Var, as_expr, condition, op
from tir.ir.layouts import BufferType
from tir.ir.limits import check_size
from tir.ir.program import Buffer, Program
from tir.ir.tree import touched
from tir.text import reductions
from tir.text.draft import Draft
from tir.text.language import REDUCTIONS


class Builder:
    """Builds a program whose rank or statements are not known until code runs.

    >>> b = tir.Builder("row_sums")
    >>> A, S = b.arg("A", f32[M, N]), b.arg("S", f32[M])
    >>> with b.grid(i=M) as (i,):
    ...     b.reduce(S[i], "sum", lambda k: A[i, k], k=N)
    >>> program = b.finish()
    """

    def __init__(self, name: str) -> None:
        self._draft = Draft(name)

    @overload
    def arg(self, name: str, of: BufferType) -> Buffer: ...
    @overload
    def arg(self, name: str, of: DType) -> Scalar: ...
    def arg(self, name: str, of: BufferType | DType) -> Buffer | Scalar:
        """Adds an argument."""
        return self._draft.arg(name, of)

    def alloc(self, name: str, of: BufferType) -> Buffer:
        """Adds a temporary."""
        return self._draft.alloc(name, of)

    def assume(self, test: Operand) -> None:
        """Adds an `assert` on the sizes."""
        self._draft.assume(_test(test))

    def loop(self, name: str, start: Operand, stop: Operand) -> AbstractContextManager[Var]:
        """Opens a loop."""
        return self._draft.loop(name, start, stop)

    @contextmanager
    def grid(self, /, **extents: Operand) -> Iterator[tuple[Var, ...]]:
        """Opens one loop from 0 for each keyword."""
        with self._draft.grid(extents) as loops:
            yield tuple(loops.values())

    def when(self, test: Operand) -> AbstractContextManager[None]:
        """Opens an `if`. As in Python, the test is made once, whatever is stored inside."""
        test = _test(test)
        if touched(test):
            test = self._draft.frozen_test(test)
        return self._draft.guarded(test)

    def let(self, name: str, value: Operand) -> Load:
        """Evaluates an expression here, into a temporary of rank 0."""
        return self._draft.let(name, value)

    def store(self, target: Load, value: Operand, name: str | None = None) -> None:
        """Adds the block `target = value`. With `target + term` as the value, it is an update."""
        self._draft.add(name, target, as_expr(value))

    def reduce(
        self, target: Load, reducer: str, term: Callable[..., Operand], /, **extents: Operand
    ) -> None:
        """Adds `target = tir.<reducer>(term(k, ...) for k in range(...) ...)`.

        Each keyword gives one loop of the reduction.
        """
        if reducer not in REDUCTIONS or not isinstance(target, Load):
            raise ProgramError(
                f"reduce takes an element of a buffer and one of {', '.join(REDUCTIONS)}"
            )

        def checked_term(loops: dict[str, Var]) -> Expr:
            value = as_expr(term(*loops.values()))
            check_size(value)
            return value

        terms = reductions.grid_terms(self._draft, extents, checked_term)
        reductions.assign(self._draft, target, reducer, terms, None)

    @staticmethod
    def op(name: str, *args: Operand) -> Expr:
        """Builds what Python's operators cannot.

        Those are "==", "!=", "and", "or", "not", and "select" (test, then, else).
        """
        readers = _OPERANDS.get(name)
        if readers is None or len(args) != len(readers):
            raise ProgramError(f"there is no operator {name!r} of {len(args)} operands")
        return op(name, *(read(arg) for read, arg in zip(readers, args, strict=True)))

    def finish(self) -> Program:
        """Checks the program and returns it."""
        return self._draft.finish()


def _test(test: Operand) -> Expr:
    if isinstance(test, bool):
        raise ProgramError(
            f"this condition is Python's {test}, as == and != compare the expressions themselves;"
            ' write op("==", a, b)'
        )
    test = as_expr(test)
    check_size(test)
    return condition(test)


# How `Builder.op` reads each operand of its operators.
_OPERANDS: dict[str, tuple[Callable[[Operand], Expr], ...]] = {
    "==": (as_expr, as_expr),
    "!=": (as_expr, as_expr),
    "and": (_test, _test),
    "or": (_test, _test),
    "not": (_test,),
    "select": (_test, as_expr, as_expr),
}
