"""Arrays as expressions of their indices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from tir.frontend.operators.extents import without_divisions
from tir.ir.arith import Ranges, interval, simplify
from tir.ir.expr import Expr, Var
from tir.ir.tree import substitute

T = TypeVar("T")
Shape = tuple[Expr, ...]  # each extent is spelled as `extents.normal` spells it
Indices = Sequence[Expr]


def generic(shape: Sequence[Expr], stem: str = "i") -> list[Expr]:
    """The indices of any one element.

    Their names are not identifiers, so they clash with none of the program's.
    """
    return [0 if extent == 1 else Var(f"{stem}.{axis}") for axis, extent in enumerate(shape)]


def extents_of(shape: Sequence[Expr], over: Sequence[Expr] = ()) -> dict[str, Expr]:
    """The extents of the generic indices of `shape`, and of those of `over` with the stem k."""
    own = {f"i.{axis}": extent for axis, extent in enumerate(shape)}
    return own | {f"k.{axis}": extent for axis, extent in enumerate(over)}


def ranges_of(shape: Sequence[Expr], over: Sequence[Expr] = ()) -> Ranges:
    extents = extents_of(shape, over).items()
    return {name: (0, max(interval(extent)[1] - 1, 0)) for name, extent in extents}


def tidied(root: T, shape: Sequence[Expr], over: Sequence[Expr] = ()) -> T:
    """Simplifies expressions of the generic indices."""
    if not all(isinstance(extent, int) for extent in (*shape, *over)):
        root = without_divisions(root, extents_of(shape, over))
    return simplify(root, ranges_of(shape, over))


@dataclass(frozen=True)
class LazyArray:
    """An array that need not be stored: its element at the `generic` indices."""

    element: Expr

    def __getitem__(self, indices: Indices) -> Expr:
        return at_indices(self.element, indices)


def at_indices(root: T, indices: Indices, stem: str = "i") -> T:
    """Puts these indices in the place of the generic ones."""
    return substitute(root, {f"{stem}.{axis}": position for axis, position in enumerate(indices)})


def broadcast(at: Indices, shape: Shape) -> Indices:
    """The indices in an operand that is stretched by NumPy's rules."""
    own = at[len(at) - len(shape) :]
    return [0 if extent == 1 else position for position, extent in zip(own, shape, strict=True)]


def replaced(items: Sequence[T], axis: int, *new: T) -> tuple[T, ...]:
    """A shape or some indices, with other entries, or none, in the place of one."""
    return (*items[:axis], *new, *items[axis + 1 :])
