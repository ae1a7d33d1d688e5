"""The lemma that a temporary of integers may be stored in any type that holds all its values."""

from dataclasses import replace
from typing import TypeVar

from tir.errors import ScheduleError
from tir.ir.dtypes import DType
from tir.ir.expr import Expr, Load, Op, cast
from tir.ir.intervals import is_within
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block, For, Unravel
from tir.ir.traversal import rewrite
from tir.ir.tree import rewrite_holding, touched

T = TypeVar("T")


def stored_as(program: Program, name: str, dtype: DType) -> Program:
    """Each store still converts to the old type first, and each load gives that type back.

    The proof trusts this program.
    """
    old = program.buffers[name]
    _require_room(program, old, dtype)

    def value(node: Load | Op) -> Expr | None:
        match node:
            case Load() if node.buffer == name:
                return cast(replace(node, dtype=dtype), old.dtype)
            case Op("cast", (Op("cast", (Load() as load,)) as inner,)) if load.buffer == name:
                if inner.dtype is old.dtype:  # so it changes no value
                    return cast(load, node.dtype)
        return None

    def reading(root: T) -> T:
        return rewrite(root, value)

    def statement(stmt: For | Block | Unravel) -> Stmt:
        if isinstance(stmt, For):
            return replace(stmt, start=reading(stmt.start), stop=reading(stmt.stop))
        if isinstance(stmt, Unravel):
            if name in touched(replace(stmt, body=())):
                raise ScheduleError(f"the extent of a fused loop depends on {name}")
            return stmt
        target = replace(stmt.target, indices=reading(stmt.target.indices))
        stored = reading(stmt.value)
        if target.buffer == name:
            if stmt.reducer:
                raise ScheduleError(f"block {stmt.name} updates {name}; widen a copy of it instead")
            target, stored = replace(target, dtype=dtype), cast(cast(stored, old.dtype), dtype)
        axes, where, when = reading((stmt.axes, stmt.where, stmt.when))
        return replace(stmt, target=target, value=stored, axes=axes, where=where, when=when)

    new = replace(old, dtype=dtype)
    temporaries = tuple(new if one is old else one for one in program.temporaries)
    return replace(rewrite_holding(program, name, statement, Stmt), temporaries=temporaries)


def holds_all(wide: DType, narrow: DType) -> bool:
    """Whether both are types of integers, and the first has each value of the second."""
    return wide.is_integer and narrow.is_integer and is_within(narrow.limits, wide.limits)


def _require_room(program: Program, old: Buffer, dtype: DType) -> None:
    if not program.is_temporary(old.name) or old.layout:
        raise ScheduleError(
            f"{old.name} must be a temporary with no layout; make a copy with cache_read"
        )
    if dtype is old.dtype or not holds_all(dtype, old.dtype):
        raise ScheduleError(
            f"{old.name} is {old.dtype}, and {dtype} is no wider type with all its values;"
            " both must be integers"
        )
