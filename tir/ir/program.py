"""Programs, and the buffers that they declare."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType

from tir.errors import ProgramError, unknown
from tir.ir.deferred import TEXT_OF
from tir.ir.dtypes import DType, index
from tir.ir.expr import (
    Expr,
    Load,
    Operand,
    Scalar,
    Size,
    as_expr,
    cast,
    conjuncts,
    dtype_of,
    is_const,
    number,
)
from tir.ir.nodes import Node, per_node
from tir.ir.stmt import Body
from tir.ir.tiling import Layout
from tir.ir.traversal import rewrite, size_names

SCOPES = ("global", "local", "shared")


@dataclass(frozen=True, slots=True)
class IndexMap(Node):
    """An injective map from a buffer's indices to where the element is stored."""

    vars: tuple[str, ...]
    indices: tuple[Expr, ...]
    pad_value: Expr | None = None  # what the holes of an argument hold
    # The layout that the map was made from, if any. It is a constraint, which no step changes.
    xla: Layout | None = None


@dataclass(frozen=True, slots=True)
class Buffer(Node):
    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    scope: str = "global"
    layout: IndexMap | None = None
    # For some axes of the storage: the axis, and a factor and an offset for its stride.
    align: tuple[tuple[int, int, int], ...] = ()
    # If it is padded, the shape without the padding. Nothing is proved from this alone.
    real: tuple[Expr, ...] = ()
    # In shared memory: the span in bytes within which chunks of 16 bytes change places, differently
    # in each run of 128 bytes.
    swizzle: int = 0
    # The elements of a constant, row by row, low byte first.
    data: bytes = field(default=b"", repr=False)

    def __getitem__(self, indices: Operand | tuple[Operand, ...]) -> Load:
        given = tuple(map(as_expr, indices if isinstance(indices, tuple) else (indices,)))
        if len(given) != len(self.shape):
            raise ProgramError(
                f"{self.name} has {len(self.shape)} dimensions, but {len(given)} indices were given"
            )
        for one in given:
            if not dtype_of(one).is_integer:
                raise ProgramError(
                    f"an index of {self.name} must be an integer, but `{one}` is {dtype_of(one)}"
                )
        return Load(self.name, tuple(cast(one, index) for one in given), self.dtype)


@dataclass(frozen=True, slots=True, repr=False)
class Program(Node):
    """An immutable loop program. `str(program)` is text that `tir.parse` reads back."""

    name: str
    params: tuple[Buffer | Scalar, ...]
    temporaries: tuple[Buffer, ...]
    assumptions: tuple[Expr, ...]
    body: Body
    constants: tuple[Buffer, ...] = ()  # to proofs, they are arguments that nothing writes
    finite: tuple[str, ...] = ()  # the arguments that a step has assumed to hold no inf and no NaN

    @property
    @per_node
    def buffers(self) -> Mapping[str, Buffer]:
        """The arguments, the constants, then the temporaries, by name."""
        named = (*self.params, *self.constants, *self.temporaries)
        return MappingProxyType({one.name: one for one in named if isinstance(one, Buffer)})

    @property
    @per_node
    def _temporary_names(self) -> frozenset[str]:
        return frozenset(buffer.name for buffer in self.temporaries)

    def is_temporary(self, name: str) -> bool:
        return name in self._temporary_names

    def specialize(self, /, **sizes: int) -> Program:
        """The program with these sizes fixed; the others stay symbolic."""
        return _specialized(self, sizes)

    def _repr_html_(self) -> str:
        from tir.ir.listing import Listing  # Pygments is slow to load

        return Listing(TEXT_OF.function(self, marked=()))._repr_html_()


def _specialized(program: Program, sizes: Mapping[str, int]) -> Program:
    known, values = size_names(program), {}
    for name, value in sizes.items():
        if name not in known:
            raise ProgramError(unknown("size", name, known))
        is_whole = hasattr(value, "__index__") and not isinstance(value, bool)
        if not is_whole or not 0 <= operator.index(value) < 2**62:
            raise ProgramError(f"size {name} must be a whole number from 0 to 2**62, not {value!r}")
        values[name] = operator.index(value)
    fixed = rewrite(program, lambda size: values.get(size.name), Size)
    given = ", ".join(f"{name}={value}" for name, value in values.items())
    for stated, test in zip(program.assumptions, fixed.assumptions, strict=True):
        if is_const(test) and not number(test):
            raise ProgramError(f"{given} breaks `assert {stated}`")

    def clamp(buffer: Buffer) -> Buffer:
        """A temporary whose extent is negative is empty."""
        shape = tuple(max(one, 0) if isinstance(one, int) else one for one in buffer.shape)
        if shape != buffer.shape and not program.is_temporary(buffer.name):
            raise ProgramError(
                f"with {given}, {buffer.name} would have the shape {list(buffer.shape)}"
            )
        return replace(buffer, shape=shape)

    return replace(rewrite(fixed, clamp, Buffer), assumptions=conjuncts(*fixed.assumptions))
