"""The table of PyTorch's operators that have loops of their own. Other modules fill it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from tir.errors import ProgramError
from tir.frontend.operators import maps
from tir.frontend.operators.graph import Tensor
from tir.frontend.operators.indices import Shape
from tir.frontend.torch.values import element_type, shape_of
from tir.ir.dtypes import DType
from tir.ir.expr import Value

# It takes the `Call`, and then the operator's arguments in the order of its schema, defaults
# included. Tensors have become ours, and symbolic integers expressions.
Lowering = Callable[..., Tensor | Sequence[Tensor | None]]
F = TypeVar("F", bound=Lowering)

LOWERINGS: dict[Any, Lowering] = {}
# The tables that name a failed check; see `maps.checked`.
INDEX_FAULT, DIVISOR_FAULT = "tensor_index", "zero_divisor"


@dataclass(frozen=True)
class Call:
    """One use of an operator, as PyTorch has traced it."""

    operator: Any
    examples: Sequence[Any]  # of the arguments: tensors without data, and plain values
    result: Any  # the same

    @property
    def first_result(self) -> torch.Tensor:
        found = self.result[0] if isinstance(self.result, tuple | list) else self.result
        assert isinstance(found, torch.Tensor)
        return found

    @property
    def shape(self) -> Shape:
        return shape_of(self.first_result.shape)

    @property
    def dtype(self) -> DType:
        return element_type(self.first_result.dtype)


def lowers(names: str) -> Callable[[F], F]:
    """Enters a function for operators such as `add`, `add.Tensor` or `prims.add`.

    With no overload, it serves all that have a tensor for a result and change no argument.
    """

    def enter(lowering: F) -> F:
        for name in names.split():
            LOWERINGS.update(dict.fromkeys(_overloads(name), lowering))
        return lowering

    return enter


def _overloads(name: str) -> Iterable[Any]:
    space = torch.ops.prims if name.startswith("prims.") else torch.ops.aten
    stem, _, overload = name.removeprefix("prims.").partition(".")
    packet = getattr(space, stem)
    if overload:
        return [getattr(packet, overload)]
    every = (getattr(packet, one) for one in packet.overloads())
    return [
        one
        for one in every
        if not one._schema.is_mutable and "Tensor" in "".join(map(_type, one._schema.returns))
    ]


def _type(argument: Any) -> str:
    return str(argument.type)


def as_tensor(value: Any, dtype: DType) -> Tensor:
    """A tensor, a number or a symbolic size, as a tensor of this type."""
    if isinstance(value, Tensor):
        return maps.converted(value, dtype)
    if isinstance(value, Value):
        return maps.of_indices((), dtype, lambda _: value)
    if not isinstance(value, int | float):
        raise ProgramError(f"programs do not have numbers like {value!r}")
    return maps.full((), value, dtype)


def axis_of(dim: int, rank: int) -> int:
    """PyTorch counts from the end too, and lets a tensor of rank 0 have the dimension 0."""
    return dim % max(rank, 1)
