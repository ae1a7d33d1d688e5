"""Layouts: where a buffer's elements are stored. Proofs ignore them; lowering applies them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tir.errors import ProgramError
from tir.ir.arith import extreme, simplify
from tir.ir.deferred import BUFFER_TYPE
from tir.ir.dtypes import DType, index
from tir.ir.expr import Expr, Operand, Var, as_expr, cast, dtype_of, is_const, literal, op
from tir.ir.limits import check_size
from tir.ir.program import Buffer, IndexMap
from tir.ir.tiling import Layout
from tir.ir.traversal import size_names
from tir.ir.tree import claim, substitute


@dataclass(frozen=True, slots=True)
class BufferType:
    """What `f32[M, N]` gives."""

    dtype: DType
    shape: tuple[Expr, ...]
    layout: IndexMap | None = None

    def with_layout(
        self, index_map: Callable[..., Any] | Layout | str, pad_value: Operand | None = None
    ) -> BufferType:
        """The same type, with the element at `indices` stored at `index_map(*indices)`.

        In place of a function, it takes one of XLA's layouts, or the text of one.
        """
        return replace(self, layout=trace_layout(index_map, self, pad_value))


@BUFFER_TYPE.define
def _buffer_type(dtype: DType, shape: Operand | tuple[Operand, ...]) -> BufferType:
    extents = tuple(map(as_expr, shape if isinstance(shape, tuple) else (shape,)))
    for extent in extents:
        is_out_of_range = isinstance(extent, int) and not 0 <= extent < 2**62
        if dtype_of(extent) is not index or is_out_of_range:
            raise ProgramError(
                f"a dimension must be a size or a whole number from 0 to 2**62, not {extent}"
            )
    return BufferType(dtype, extents)


def trace_layout(
    function: Callable[..., Any] | Layout | str, of: BufferType | Buffer, pad_value: Operand | None
) -> IndexMap:
    """Applies a Python function or one of XLA's layouts to variables, to see what it does."""
    rank = len(of.shape)
    if isinstance(function, Layout | str):
        layout = Layout.parse(function) if isinstance(function, str) else function
        taken = set(size_names(of.shape))
        names = [claim(f"i{axis}", taken) for axis in range(rank)]
        _, place = layout.place(of.shape, list(map(Var, names)))
        return replace(index_map(names, place, of, pad_value), xla=layout)
    if not callable(function):
        raise ProgramError(
            "a layout is a function of the indices, such as lambda i, j: (j, i), or a Layout, not"
            f" {function!r}"
        )
    names = index_names(function, rank)
    if len(names) != rank:
        raise ProgramError(
            f"the buffer has {rank} dimensions, but the layout takes {len(names)} indices"
        )
    return index_map(names, function(*map(Var, names)), of, pad_value)


def index_names(function: Callable[..., Any], rank: int) -> list[str]:
    """The positional parameters that a function needs. A `*rest` takes as many as are left."""
    names: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"i{axis}" for axis in range(len(names), rank)]
        elif parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
            if parameter.default is parameter.empty:
                names.append(parameter.name)
    return names


def index_map(
    names: list[str], result: Any, of: BufferType | Buffer, pad_value: Operand | None
) -> IndexMap:
    indices = tuple(map(literal, result if isinstance(result, tuple | list) else (result,)))
    check_size(*indices)
    fill = None if pad_value is None else cast(literal(pad_value), of.dtype)
    if any(dtype_of(one) is not index for one in indices) or not (fill is None or is_const(fill)):
        raise ProgramError("a layout must give whole numbers, and its pad_value must be a constant")
    taken = set(size_names(indices))
    own = tuple(claim(name, taken) for name in names)
    return IndexMap(own, substitute(indices, dict(zip(names, map(Var, own), strict=True))), fill)


def stored_shape(buffer: Buffer) -> tuple[Expr, ...]:
    """The shape of a buffer's storage, holes included."""
    if buffer.layout is None:
        return buffer.shape
    if buffer.layout.xla is not None:
        return simplify(buffer.layout.xla.place(buffer.shape, [0] * len(buffer.shape))[0])
    shape = []
    for place in buffer.layout.indices:
        last: Expr | None = place
        for var, extent in zip(buffer.layout.vars, buffer.shape, strict=True):
            if last is not None:
                last = extreme(last, var, 0, extent, greatest=True)
        if last is None:
            raise ProgramError(
                f"the layout of {buffer.name} has the index `{place}`, whose greatest value is not"
                " plain to see."
            )
        shape.append(simplify(op("maximum", last + 1, 0)))
    return tuple(shape)
