"""The kinds of tensor that operators make. A graph of them exists only inside a front end."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from tir.frontend.operators.extents import estimate, normal
from tir.frontend.operators.indices import Indices, LazyArray, Shape
from tir.ir.dtypes import DType
from tir.ir.expr import TRUE, Expr
from tir.ir.tiling import Layout

# One element of a tensor, from its inputs and its indices.
Choice = Callable[[Sequence[LazyArray], Indices], Expr]


@dataclass(eq=False, repr=False)
class Tensor:
    shape: Shape
    dtype: DType
    inputs: tuple[Tensor, ...]
    _: KW_ONLY
    name: str = ""  # of its temporary, if it gets one
    is_finished: bool = False  # `named` has seen it
    needs: tuple[Expr, ...] = ()  # what must hold of the symbolic sizes
    loops: tuple[Counter, ...] = ()  # in whose bodies it is computed, outermost first

    def __post_init__(self) -> None:
        self.shape = tuple(map(normal, self.shape))
        self.loops = self.loops or max((one.loops for one in self.inputs), key=len, default=())

    @property
    def rank(self) -> int:
        return len(self.shape)

    @functools.cached_property
    def size(self) -> int:
        """The number of its elements, if every symbolic size is large."""
        return estimate(self.shape)


@dataclass(eq=False, repr=False)
class Formula(Tensor):
    """An argument, or a function of the indices alone."""

    element: Expr  # at the generic indices


@dataclass(eq=False, repr=False)
class Constant(Tensor):
    array: np.ndarray[Any, Any]
    is_table: bool = False  # it stays a buffer, even if a formula could give its elements


@dataclass(eq=False, repr=False)
class View(Tensor):
    """Its input under other indices."""

    indices: tuple[Expr, ...]  # in the input, of the element at the generic indices
    # If it has each element of the input just once: its own indices for the input's generic ones.
    inverse: tuple[Expr, ...] | None = None
    is_reshape: bool = False


@dataclass(eq=False, repr=False)
class Elementwise(Tensor):
    function: Callable[..., Expr]  # of one element of each input, which NumPy's rules broadcast


@dataclass(eq=False, repr=False)
class Selection(Tensor):
    """It chooses between elements, or lets data choose, so it counts as a computation."""

    choice: Choice
    is_dear: bool = False  # it is stored, unless it comes to a formula of the indices


@dataclass(eq=False, repr=False)
class LaidOut(Tensor):
    """Its input, in a buffer of its own, which may have a layout."""

    layout: Layout | None = None


@dataclass(eq=False, repr=False)
class Reduction(Tensor):
    """A reduction of the product of its inputs."""

    reducer: str
    over: Shape
    # For each input, its indices: in the generic ones, and those of `over` with the stem k.
    accesses: tuple[tuple[Expr, ...], ...]

    @property
    def is_product(self) -> bool:
        return len(self.inputs) > 1


class Write(NamedTuple):
    indices: Indices
    value: Expr
    guard: Expr = TRUE


@dataclass(eq=False, repr=False)
class Update(Tensor):
    """Its first input, after one write for each point of `over`, in order."""

    over: Shape
    # It is given the tensor as it is so far in the place of the first input.
    write: Callable[[Sequence[LazyArray], Indices], Write]
    choice: Choice | None = None  # the same as a selection, for where it cannot work in place


@dataclass(eq=False, repr=False)
class Counter(Tensor):
    """A loop's variable. The first input is the number of iterations."""


@dataclass(eq=False, repr=False)
class Carried(Tensor):
    """A value as an iteration finds it. The inputs are the loop's counter and the first value."""


@dataclass(eq=False, repr=False)
class Loop(Tensor):
    """Has no elements. The inputs are the counter, the `Carried` values, and their next values."""


@dataclass(eq=False, repr=False)
class Final(Tensor):
    """A value after its loop. The inputs are the `Loop` and the `Carried` value."""


def named(name: str, results: Iterable[Tensor]) -> None:
    """Names the tensors that an operator has just made, unless they have names of their own."""
    pending = list(results)
    while pending:
        tensor = pending.pop()
        if not tensor.is_finished:
            tensor.name, tensor.is_finished = tensor.name or name, True
            pending += tensor.inputs


def in_order(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that the outputs need, each after its inputs."""
    done: dict[Tensor, None] = {}
    pending = list(reversed(outputs))
    while pending:
        missing = [source for source in pending[-1].inputs if source not in done]
        if missing:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)
