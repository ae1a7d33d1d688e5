"""The words of the language: what `tir.<name>` means inside a program."""

import keyword
import math
import unicodedata
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from tir.errors import ProgramError
from tir.ir.dtypes import STRONG, DType
from tir.ir.expr import Expr, Operand, Size, as_expr, bitcast, op
from tir.ir.operators import OPERATORS, REDUCERS


@dataclass(frozen=True, slots=True)
class Function:
    """An elementwise function. Outside a program, it builds the expression."""

    name: str

    def check_count(self, args: Sized) -> None:
        count = OPERATORS[self.name].operands
        if len(args) != count:
            noun = "argument" if count == 1 else "arguments"
            raise ProgramError(f"{self.name} takes {count} {noun}, not {len(args)}")

    def __call__(self, *args: Operand) -> Expr:
        self.check_count(args)
        return op(self.name, *map(as_expr, args))


@dataclass(frozen=True, slots=True)
class BitCast:
    """`tir.bitcast(x, dtype)`. It is no `Function`, as one of its arguments is a type."""

    def operands(self, args: Sequence[Any]) -> tuple[Any, DType]:
        match args:
            case [value, DType() as dtype]:
                return value, dtype
        raise ProgramError("tir.bitcast takes a number and a type, as in tir.bitcast(A[i], u32)")

    def __call__(self, *args: Operand | DType) -> Expr:
        value, dtype = self.operands(args)
        return bitcast(as_expr(value), dtype)


@dataclass(frozen=True, slots=True)
class Form:
    """A word that only the parser gives a meaning to."""

    name: str

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        raise ProgramError(f"tir.{self.name} only has a meaning inside @tir.program or tir.parse")


REDUCTIONS = (*REDUCERS, "argmax", "argmin")
LOOPS = ("parallel", "vectorized", "unrolled")
# Statements that speak of the loop in which they stand.
ANNOTATIONS = ("prefetch", "bind", "pipeline", "tensorize")
_OTHER_FORMS = ("grid", "unravel", "alloc", "block", "constant", "assume_finite")
_FUNCTIONS = [row for row in OPERATORS.values() if row.precedence is None]

WORDS: dict[str, Any] = {
    **{dtype.name: dtype for dtype in STRONG},
    **{row.name: Function(row.name) for row in _FUNCTIONS},
    **{name: Form(name) for name in (*REDUCTIONS, *LOOPS, *ANNOTATIONS, *_OTHER_FORMS)},
    "bitcast": BitCast(),
    "inf": math.inf,
}


def _namesakes() -> dict[Any, Function]:
    found: dict[Any, Function] = {abs: Function("abs")}
    for row in _FUNCTIONS:
        word = Function(row.name)
        if isinstance(row.compute, np.ufunc):
            found[row.compute] = word
        if hasattr(np, row.name):
            found[getattr(np, row.name)] = word
        # Python's own floor and ceil give an int, where the words give a float.
        if hasattr(math, row.name) and row.family != "rounding":
            found[getattr(math, row.name)] = word
    return found


NAMESAKES = _namesakes()  # the functions of Python and NumPy that mean what a word does


def identifier(name: object) -> str:
    """A name that survives being printed and parsed."""
    if isinstance(name, str) and name.isidentifier():
        if not keyword.iskeyword(name) and name != "__debug__":
            return unicodedata.normalize("NFKC", name)
    raise ProgramError(f"{name!r} is not a name that Python allows")


def sizes(*names: str) -> tuple[Size, ...]:
    """Symbolic sizes: `M, N = tir.sizes("M", "N")`, or `(N,) = tir.sizes("N")`."""
    return tuple(Size(identifier(name)) for name in names)
