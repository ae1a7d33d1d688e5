"""What a user holds in place of a loop or a block, since every step makes a new program."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tir.ir.expr import Expr, Var, as_expr, op


def as_index(value: Any) -> Expr:
    """A loop stands for its variable."""
    return Var(value.name) if isinstance(value, LoopHandle) else as_expr(value)


def _operator(name: str) -> Callable[[Any, Any], Expr]:
    return lambda loop, other: op(name, as_index(loop), as_index(other))


def _reflected(name: str) -> Callable[[Any, Any], Expr]:
    return lambda loop, other: op(name, as_index(other), as_index(loop))


@dataclass(frozen=True, slots=True)
class LoopHandle:
    """Refers to a loop for as long as steps leave it in being.

    In arithmetic it stands for the loop's variable, as in `31 - ki`.
    """

    name: str = field(compare=False)
    id: int

    stands_for_index = True
    __add__, __radd__ = _operator("+"), _reflected("+")
    __sub__, __rsub__ = _operator("-"), _reflected("-")
    __mul__, __rmul__ = _operator("*"), _reflected("*")
    __floordiv__, __mod__ = _operator("//"), _operator("%")

    def __neg__(self) -> Expr:
        return -Var(self.name)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class BlockHandle:
    """Refers to a block. Its name does as well."""

    name: str

    def __repr__(self) -> str:
        return f"block {self.name}"


def loops_among(result: object) -> tuple[LoopHandle, ...]:
    """The loops that a step returned: one, or a sequence of nothing else.

    A trace gives each a variable. It finds blocks, and any other loops, again by their names.
    """
    items = result if isinstance(result, list | tuple) else [result]
    loops = tuple(item for item in items if isinstance(item, LoopHandle))
    return loops if len(loops) == len(items) else ()
