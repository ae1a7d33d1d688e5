"""Statements and programs. A program is loops around blocks; every guard sits on a block."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TypeAlias

from tir.dtypes import DType, index, promote
from tir.errors import ProgramError
from tir.expr import (
    Expr,
    Load,
    Node,
    Op,
    Operand,
    Scalar,
    Var,
    as_expr,
    as_operand,
    cast,
    conjuncts,
    dtype_of,
    per_node,
    remembered_hash,
)
from tir.operators import REDUCERS
from tir.tiling import Layout

LoopKind: TypeAlias = str  # "serial", "parallel", "vectorized", "unrolled", or the axis that the loop is bound to
BLOCK_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREAD_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
THREAD_GROUPS = {"warp": 32, "warpgroup": 128}  # runs of this many threads along threadIdx.x
BOUND = (*BLOCK_AXES, *THREAD_AXES, *THREAD_GROUPS)
MOST_STAGES = 64
SCOPES = ("global", "local", "shared")


def new_id() -> int:
    """Not a counter: a program may have come, pickled, from a process that counted too."""
    return int.from_bytes(os.urandom(8))


class Stmt(Node):
    __slots__ = ()

    def __repr__(self) -> str:
        from tir.printer import statement

        return statement(self)


Body: TypeAlias = tuple[Stmt, ...]


@dataclass(frozen=True, slots=True, repr=False)
class For(Stmt):
    """`var` differs from every enclosing loop's. Its bounds read nothing that its body writes."""

    var: str
    start: Expr
    stop: Expr
    body: Body
    kind: LoopKind = "serial"
    prefetches: tuple[tuple[str, int], ...] = ()  # a buffer, and how many iterations ahead
    stages: int = 1  # of its pipeline
    intrinsic: str | None = None  # that stands for its whole nest
    id: int = field(default_factory=new_id, compare=False)  # what a handle holds; unique in a program

    @property
    def extent(self) -> Expr:
        from tir.arith import simplify

        return simplify(self.stop - self.start)

    @property
    def axis(self) -> str | None:
        """The hardware axis that the loop runs along."""
        return THREAD_AXES[0] if self.kind in THREAD_GROUPS else self.kind if self.kind in BOUND else None


@dataclass(frozen=True, slots=True, repr=False)
class Unravel(Stmt):
    """The original loops of a split or fusion that isl cannot express, such as `i * N + j`.

    `pieces` are the loops directly around it. Their row-major position, if it is in range, is that of `vars` in `extents`.
    """

    pieces: tuple[str, ...]
    vars: tuple[str, ...]
    extents: tuple[Expr, ...]
    body: Body
    id: int = field(default_factory=new_id, compare=False)


@dataclass(frozen=True, slots=True)
class Axis(Node):
    """A block's variable, and its value in terms of the loops."""

    name: str
    value: Expr


@dataclass(frozen=True, slots=True, repr=False)
class Block(Stmt):
    """One store: `target = value`, or with a reducer, `target = combine(target, value)` in the target's type.

    `where` and the axes' values speak of the loops; `target`, `value` and `when` speak of the axes.
    If `over` names axes, the block is a whole reduction over them, with the init that `tir.inits` places.
    """

    name: str
    axes: tuple[Axis, ...]
    target: Load
    value: Expr
    reducer: str | None = None
    over: tuple[str, ...] = ()
    where: tuple[Expr, ...] = ()  # which executions exist
    when: tuple[Expr, ...] = ()  # which of them store; it may read data, and does not hold back the init

    def __post_init__(self) -> None:
        """Gives each meaning one spelling, however the block came to be."""
        value, reducer, dtype = self.value, self.reducer, self.target.dtype
        if reducer is None and isinstance(value, Op) and value.dtype is dtype and not dtype.is_half and self.target in value.args:
            reducer = next((name for name, combine in REDUCERS.items() if combine == value.name), None)
            if reducer in ("any", "all") and dtype.kind != "b":
                reducer = None
            value = value.args[value.args[0] == self.target] if reducer else value
        if reducer and promote(dtype_of(value), dtype) is not dtype:
            value = cast(value, dtype)
        if reducer:
            value = as_operand(value, REDUCERS[reducer], dtype)
        for name, tidy in (
            ("value", value),
            ("reducer", reducer),
            ("where", conjuncts(*self.where)),
            ("when", conjuncts(*self.when)),
        ):
            object.__setattr__(self, name, tidy)

    __hash__ = remembered_hash

    @property
    def bindings(self) -> dict[str, Expr]:
        return {axis.name: axis.value for axis in self.axes}


def plain_axes(names: tuple[str, ...] | list[str]) -> tuple[Axis, ...]:
    """Axes that are the loops themselves."""
    return tuple(Axis(name, Var(name)) for name in names)


@dataclass(frozen=True, slots=True)
class IndexMap(Node):
    """An injective map from a buffer's indices to where the element is stored."""

    vars: tuple[str, ...]
    indices: tuple[Expr, ...]
    pad_value: Expr | None = None  # what the holes of an argument hold
    xla: Layout | None = None  # if that is where the map comes from; it is then a constraint, which no step changes


@dataclass(frozen=True, slots=True)
class Buffer(Node):
    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    scope: str = "global"
    layout: IndexMap | None = None
    align: tuple[tuple[int, int, int], ...] = ()  # an axis of the storage, and a factor and an offset for its stride
    real: tuple[Expr, ...] = ()  # if it is padded, the shape without that; nothing is proved from this alone
    swizzle: int = 0  # in shared memory, the bytes within which 16-byte chunks change places from one 128 bytes to the next
    data: bytes = field(default=b"", repr=False)  # of a constant: its elements, row by row, low byte first

    def __getitem__(self, indices: Operand | tuple[Operand, ...]) -> Load:
        given = tuple(map(as_expr, indices if isinstance(indices, tuple) else (indices,)))
        if len(given) != len(self.shape):
            raise ProgramError(f"{self.name} has {len(self.shape)} dimensions, but {len(given)} indices were given")
        for one in given:
            if not dtype_of(one).is_integer:
                raise ProgramError(f"an index of {self.name} must be an integer, but `{one}` is {dtype_of(one)}")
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

    def is_temporary(self, name: str) -> bool:
        return name in self.buffers and all(param.name != name for param in (*self.params, *self.constants))

    def specialize(self, /, **sizes: int) -> Program:
        """The program with these sizes fixed; the others stay symbolic."""
        from tir.specialize import specialize

        return specialize(self, sizes)

    def __repr__(self) -> str:
        from tir.printer import program

        return program(self)

    def _repr_html_(self) -> str:
        from tir.listing import program_listing

        return program_listing(self)._repr_html_()
