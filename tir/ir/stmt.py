"""Statements: loops around blocks. Every guard sits on a block."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TypeAlias

from tir.ir.arith import simplify
from tir.ir.dtypes import promote
from tir.ir.expr import Expr, Load, Op, Var, as_operand, cast, conjuncts, dtype_of
from tir.ir.nodes import Node, Stmt, remembered_hash
from tir.ir.operators import REDUCERS

LoopKind: TypeAlias = (
    str  # "serial", "parallel", "vectorized", "unrolled", or the axis that the loop is bound to
)
BLOCK_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREAD_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
THREAD_GROUPS = {"warp": 32, "warpgroup": 128}  # runs of this many threads along threadIdx.x
BOUND = (*BLOCK_AXES, *THREAD_AXES, *THREAD_GROUPS)
MOST_STAGES = 64


def new_id() -> int:
    """Not a counter: a program may have come, pickled, from a process that counted too."""
    return int.from_bytes(os.urandom(8))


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
    id: int = field(
        default_factory=new_id, compare=False
    )  # what a handle holds; unique in a program

    @property
    def extent(self) -> Expr:
        return simplify(self.stop - self.start)

    @property
    def axis(self) -> str | None:
        """The hardware axis that the loop runs along."""
        return (
            THREAD_AXES[0]
            if self.kind in THREAD_GROUPS
            else self.kind
            if self.kind in BOUND
            else None
        )


@dataclass(frozen=True, slots=True, repr=False)
class Unravel(Stmt):
    """The original loops of a split or fusion that isl cannot express, such as `i * N + j`.

    `pieces` are the loops directly around it. Their row-major position, if it is in range, is that
    of `vars` in `extents`.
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
    """One store: `target = value`, or with a reducer, `target = combine(target, value)` in the
    target's type.

    `where` and the axes' values speak of the loops; `target`, `value` and `when` speak of the axes.
    If `over` names axes, the block is a whole reduction over them, with the init that `inits`
    places.
    """

    name: str
    axes: tuple[Axis, ...]
    target: Load
    value: Expr
    reducer: str | None = None
    over: tuple[str, ...] = ()
    where: tuple[Expr, ...] = ()  # which executions exist
    when: tuple[
        Expr, ...
    ] = ()  # which of them store; it may read data, and does not hold back the init

    def __post_init__(self) -> None:
        """Gives each meaning one spelling, however the block came to be."""
        value, reducer, dtype = self.value, self.reducer, self.target.dtype
        if (
            reducer is None
            and isinstance(value, Op)
            and value.dtype is dtype
            and not dtype.is_half
            and self.target in value.args
        ):
            reducer = next(
                (name for name, combine in REDUCERS.items() if combine == value.name), None
            )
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
