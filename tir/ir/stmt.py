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

# "serial", "parallel", "vectorized", "unrolled", or the axis that the loop is bound to.
LoopKind: TypeAlias = str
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
    id: int = field(default_factory=new_id, compare=False)  # what a handle holds; unique

    @property
    def extent(self) -> Expr:
        return simplify(self.stop - self.start)

    @property
    def axis(self) -> str | None:
        """The hardware axis that the loop runs along."""
        if self.kind in THREAD_GROUPS:
            return THREAD_AXES[0]
        return self.kind if self.kind in BOUND else None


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
    # Which of them store. It may read data, and does not hold back the init.
    when: tuple[Expr, ...] = ()

    def __post_init__(self) -> None:
        """Gives each meaning one spelling, however the block came to be."""
        value, reducer, dtype = self.value, self.reducer, self.target.dtype
        if reducer is None:
            reducer, value = _as_update(self.target, value)
        if reducer:
            if promote(dtype_of(value), dtype) is not dtype:
                value = cast(value, dtype)
            value = as_operand(value, REDUCERS[reducer], dtype)
        object.__setattr__(self, "value", value)
        object.__setattr__(self, "reducer", reducer)
        object.__setattr__(self, "where", conjuncts(*self.where))
        object.__setattr__(self, "when", conjuncts(*self.when))

    __hash__ = remembered_hash

    @property
    def bindings(self) -> dict[str, Expr]:
        return {axis.name: axis.value for axis in self.axes}


def _as_update(target: Load, value: Expr) -> tuple[str | None, Expr]:
    """The reducer and the term of a store like `target = target + term`; else None and `value`."""
    dtype = target.dtype
    if not isinstance(value, Op) or value.dtype is not dtype or dtype.is_half:
        return None, value
    if target not in value.args:
        return None, value
    reducer = next((name for name, combine in REDUCERS.items() if combine == value.name), None)
    if reducer is None or (reducer in ("any", "all") and dtype.kind != "b"):
        return None, value
    first, second = value.args
    return reducer, second if first == target else first


def plain_axes(names: tuple[str, ...] | list[str]) -> tuple[Axis, ...]:
    """Axes that are the loops themselves."""
    return tuple(Axis(name, Var(name)) for name in names)
