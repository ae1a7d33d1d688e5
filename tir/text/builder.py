"""Programs made by code."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import overload

from tir.errors import ProgramError
from tir.ir.arith import is_affine, row_major
from tir.ir.dtypes import DType
from tir.ir.expr import Expr, Load, Operand, Scalar, Var, all_of, as_expr, condition, conjuncts, op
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

    def grid(self, /, **extents: Operand) -> AbstractContextManager[tuple[Var, ...]]:
        """Opens one loop from 0 for each keyword."""
        return _grid(self._draft, extents)

    def when(self, test: Operand) -> AbstractContextManager[None]:
        """Opens an `if`."""
        if touched(
            test := _test(test)
        ):  # it is made once, but what is affine stays in sight of the proofs
            test = all_of([*filter(is_affine, conjuncts(test)), self.let("test", test)])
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
        """Adds `target = tir.<reducer>(term(k, ...) for k in range(...) ...)`, with one loop for
        each keyword.
        """
        if reducer not in REDUCTIONS or not isinstance(target, Load):
            raise ProgramError(
                f"reduce takes an element of a buffer and one of {', '.join(REDUCTIONS)}"
            )

        @contextmanager
        def terms(draft: Draft) -> reductions.Opened:
            with _grid(draft, extents) as loops:
                check_size(value := as_expr(term(*loops)))
                yield value, row_major(loops, map(as_expr, extents.values()))

        reductions.assign(self._draft, target, reducer, terms, None)

    @staticmethod
    def op(name: str, *args: Operand) -> Expr:
        """What Python's operators cannot build: "==", "!=", "and", "or", "not", and "select" (test,
        then, else).
        """
        if len(args) != {"==": 2, "!=": 2, "and": 2, "or": 2, "not": 1, "select": 3}.get(name):
            raise ProgramError(f"there is no operator {name!r} of {len(args)} operands")
        tests = {"select": 1, "==": 0, "!=": 0}.get(name, len(args))
        return op(name, *map(_test, args[:tests]), *map(as_expr, args[tests:]))

    def finish(self) -> Program:
        """Checks the program and returns it."""
        return self._draft.finish()


def _test(test: Operand) -> Expr:
    if isinstance(test, bool):
        raise ProgramError(
            f"this condition is Python's {test}, as == and != compare the expressions themselves;"
            ' write op("==", a, b)'
        )
    check_size(test := as_expr(test))
    return condition(test)


@contextmanager
def _grid(draft: Draft, extents: dict[str, Operand]) -> Iterator[tuple[Var, ...]]:
    with ExitStack() as stack:
        yield tuple(
            stack.enter_context(draft.loop(name, 0, extent)) for name, extent in extents.items()
        )
