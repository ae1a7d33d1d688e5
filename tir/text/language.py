"""The words of the language: what `tir.<name>` means inside a program."""

import keyword
import unicodedata
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from tir.errors import ProgramError
from tir.ir.expr import Expr, Operand, Size, as_expr, op
from tir.ir.operators import MATH, REDUCERS, ROUNDING


@dataclass(frozen=True, slots=True)
class Function:
    """An elementwise function. Outside a program, it builds the expression."""

    name: str

    def check_count(self, args: Sized) -> None:
        if len(args) != (count := 2 if self.name in ("maximum", "minimum") else 1):
            raise ProgramError(
                f"{self.name} takes {count} argument{'s' * (count > 1)}, not {len(args)}"
            )

    def __call__(self, *args: Operand) -> Expr:
        self.check_count(args)
        return op(self.name, *map(as_expr, args))


@dataclass(frozen=True, slots=True)
class Form:
    """A word that only the parser gives a meaning to."""

    name: str

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        raise ProgramError(f"tir.{self.name} only has a meaning inside @tir.program or tir.parse")


REDUCTIONS = (*REDUCERS, "argmax", "argmin")
LOOPS = ("parallel", "vectorized", "unrolled")
ANNOTATIONS = (
    "prefetch",
    "bind",
    "pipeline",
    "tensorize",
)  # statements that speak of the loop they stand in
WORDS: dict[str, Any] = {
    **{name: Function(name) for name in (*MATH, *ROUNDING, "rounded", "maximum", "minimum")},
    **{
        name: Form(name)
        for name in (*REDUCTIONS, *LOOPS, "grid", "unravel", "alloc", "block", *ANNOTATIONS)
    },
    **{name: Form(name) for name in ("constant", "assume_finite")},
    "inf": float("inf"),
}


def identifier(name: object) -> str:
    """A name that survives being printed and parsed."""
    if (
        not isinstance(name, str)
        or not name.isidentifier()
        or keyword.iskeyword(name)
        or name == "__debug__"
    ):
        raise ProgramError(f"{name!r} is not a name that Python allows")
    return unicodedata.normalize("NFKC", name)


def sizes(*names: str) -> tuple[Size, ...]:
    """Symbolic sizes: `M, N = tir.sizes("M", "N")`, or `(N,) = tir.sizes("N")`."""
    return tuple(Size(identifier(name)) for name in names)
