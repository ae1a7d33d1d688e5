"""PyTorch's operators that make tensors, or only move their elements."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from tir.errors import ProgramError
from tir.frontend.operators import maps, views
from tir.frontend.operators.extents import count_of
from tir.frontend.operators.graph import Tensor
from tir.frontend.operators.indices import Indices, replaced
from tir.frontend.operators.updates import scattered, with_part
from tir.frontend.torch.table import Call, as_tensor, axis_of, lowers
from tir.frontend.torch.values import extent_of, memory_order, shape_of
from tir.ir.arith import interval, simplify
from tir.ir.dtypes import f64, i64
from tir.ir.expr import Expr, bitcast, cast, op, rounded, select

# Making


def _filled(call: Call, value: Any) -> Tensor:
    return views.broadcast_to(as_tensor(value, call.dtype), call.shape)


lowers("scalar_tensor prims.scalar_tensor")(lambda call, value, *_: _filled(call, value))
lowers("full.default full_like")(lambda call, _, value, *rest: _filled(call, value))
lowers("new_full")(lambda call, like, _, value, *rest: _filled(call, value))
lowers("ones.default ones_like new_ones")(lambda call, *_: _filled(call, 1))
lowers(
    "zeros.default zeros_like new_zeros empty.memory_format empty_like new_empty empty_strided"
    " _efficientzerotensor new_empty_strided empty_permuted prims.empty_strided"
    " prims.empty_permuted"
)(lambda call, *_: _filled(call, 0))


@lowers("prims.iota")
def _iota(call: Call, length: Expr, start: Expr, step: Expr, *_: Any) -> Tensor:
    return maps.of_indices(call.shape, call.dtype, lambda at: at[0] * step + start)


@lowers("arange.start_step")
def _arange(call: Call, start: Any, stop: Any, step: Any, *_: Any) -> Tensor:
    working = f64 if call.dtype.is_float else i64
    inputs = maps.iota(call.shape, 0, working), as_tensor(step, working), as_tensor(start, working)
    values = maps.elementwise(lambda at, by, first: rounded(at * by) + first, working, *inputs)
    return maps.converted(values, call.dtype)


# Views

lowers("alias detach lift_fresh prims.view_of")(lambda call, x: x)
lowers(
    "view.default _unsafe_view _reshape_alias squeeze unsqueeze prims.reshape prims.squeeze"
    " prims.collapse prims.collapse_view prims.split_dim"
)(lambda call, x, *_: views.reshaped(x, call.shape))
lowers("expand")(lambda call, x, *_: views.broadcast_to(x, call.shape))
lowers("prims.broadcast_in_dim")(lambda call, x, _, axes: views.broadcast_to(x, call.shape, axes))
lowers("repeat")(lambda call, x, _: views.tiled(x, call.shape))
lowers("t")(lambda call, x: views.transposed(x, range(x.rank)[::-1]))


@lowers("permute prims.transpose")
def _permute(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    return views.transposed(x, [dim % x.rank for dim in dims])


@lowers("transpose.int")
def _transpose(call: Call, x: Tensor, *dims: int) -> Tensor:
    first, second = (axis_of(dim, x.rank) for dim in dims)
    swap = {first: second, second: first}
    return views.transposed(x, [swap.get(axis, axis) for axis in range(x.rank)])


@lowers("flip prims.rev")
def _flip(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    return views.flipped(x, [dim % x.rank for dim in dims if x.rank])


def _from_start(position: Expr, extent: Expr) -> Expr:
    """A negative position counts from the end."""
    return simplify(select(op("<", position, 0), position + extent, position))


def _slice_start(start: Expr | None, extent: Expr) -> Expr:
    """A start past the end needs no clamping, as its slice is empty."""
    position = _from_start(0 if start is None else start, extent)
    return position if interval(position)[0] >= 0 else simplify(op("maximum", position, 0))


@lowers("slice.Tensor")
def _slice(call: Call, x: Tensor, dim: int, start: Expr | None, stop: Any, step: Expr) -> Tensor:
    axis = dim % x.rank
    return views.sliced(x, axis, _slice_start(start, x.shape[axis]), call.shape[axis], step)


@lowers("select.int")
def _select(call: Call, x: Tensor, dim: int, position: Expr) -> Tensor:
    return views.picked(x, dim % x.rank, _from_start(position, x.shape[dim]))


@lowers("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes")
def _split(call: Call, x: Tensor, sizes: Any, dim: int) -> list[Tensor]:
    extents = [extent_of(part.shape[dim]) for part in call.result]
    pairs = zip(itertools.accumulate(extents, initial=0), extents, strict=False)
    return [views.sliced(x, dim % x.rank, start, extent) for start, extent in pairs]


@lowers("unbind.int")
def _unbind(call: Call, x: Tensor, dim: int) -> list[Tensor]:
    return [views.picked(x, dim % x.rank, at) for at in range(len(call.result))]


@lowers("unfold")
def _unfold(call: Call, x: Tensor, dim: int, size: Expr, step: Expr) -> Tensor:
    if not x.rank:
        return views.broadcast_to(x, call.shape)
    axis = dim % x.rank
    return views.view(x, call.shape, lambda at: replaced(at[:-1], axis, at[axis] * step + at[-1]))


@lowers("diagonal.default")
def _diagonal(call: Call, x: Tensor, offset: int, *dims: int) -> Tensor:
    shifts = {dims[0] % x.rank: max(-offset, 0), dims[1] % x.rank: max(offset, 0)}

    def source(at: Indices) -> Indices:
        others = iter(at)
        return [at[-1] + shifts[axis] if axis in shifts else next(others) for axis in range(x.rank)]

    return views.view(x, call.shape, source)


@lowers("view.dtype prims.view_of_dtype")
def _reinterpret(call: Call, x: Tensor, dtype: torch.dtype) -> Tensor:
    return maps.elementwise(lambda one: bitcast(cast(one, x.dtype), call.dtype), call.dtype, x)


def _in_memory(call: Call, x: Tensor, offset: Expr | None) -> tuple[Tensor, Expr]:
    """The elements of `x` as they lie in memory, and where among them this offset is."""
    example = call.examples[0]
    order, own_offset = memory_order(example), extent_of(example.storage_offset())
    size = example.untyped_storage().nbytes() // example.element_size()
    if order is None or own_offset != 0 or extent_of(size) != count_of(x.shape):
        raise ProgramError("it reads the memory around a tensor")
    return views.flattened(views.transposed(x, order)), offset or 0


def _strided(at: Indices, strides: Sequence[Expr], start: Expr) -> Expr:
    return sum((position * stride for position, stride in zip(at, strides, strict=True)), start)


@lowers("as_strided prims.as_strided")
def _as_strided(call: Call, x: Tensor, _: Any, strides: Sequence[Expr], offset: Any) -> Tensor:
    memory, start = _in_memory(call, x, offset)
    return views.view(memory, call.shape, lambda at: [_strided(at, strides, start)])


# Joining and overwriting


@lowers("as_strided_scatter prims.as_strided_scatter")
def _as_strided_scatter(
    call: Call, x: Tensor, part: Tensor, _: Any, strides: Sequence[Expr], offset: Any
) -> Tensor:
    memory, start = _in_memory(call, x, offset)
    places = maps.of_indices(part.shape, i64, lambda at: _strided(at, strides, start))
    order = memory_order(call.examples[0]) or ()
    changed = scattered(memory, [places], maps.converted(part, x.dtype))
    in_order = views.reshaped(changed, [x.shape[axis] for axis in order])
    return views.transposed(in_order, views.inverse_order(order))


@lowers("cat.default prims.cat")
def _cat(call: Call, parts: Sequence[Tensor], dim: int) -> Tensor:
    """An empty tensor of rank 1 may stand among tensors of any rank."""
    rank = len(call.shape)
    kept = [maps.converted(part, call.dtype) for part in parts if part.rank == rank]
    return maps.concatenated(kept, dim % rank)


@lowers("constant_pad_nd")
def _pad(call: Call, x: Tensor, borders: Sequence[Expr], value: Any) -> Tensor:
    last_first = list(map(maps.Padding, borders[::2], borders[1::2]))
    paddings = [maps.Padding()] * (x.rank - len(last_first)) + last_first[::-1]
    return maps.padded(x, paddings, as_tensor(value, x.dtype))


@lowers("slice_scatter")
def _slice_scatter(
    call: Call, x: Tensor, part: Tensor, dim: int, start: Expr | None, stop: Any, step: Expr
) -> Tensor:
    axis = dim % x.rank
    if not isinstance(step, int):
        raise ProgramError("its step is symbolic")
    corner = replaced([0] * x.rank, axis, _slice_start(start, x.shape[axis]))
    steps = replaced([1] * x.rank, axis, step)
    part = maps.converted(part, x.dtype)
    return with_part(x, part, [as_tensor(one, i64) for one in corner], steps)


@lowers("select_scatter")
def _select_scatter(call: Call, x: Tensor, part: Tensor, dim: int, position: Expr) -> Tensor:
    return _slice_scatter(call, x, views.with_axis(part, dim % x.rank), dim, position, None, 1)


@lowers("diagonal_scatter")
def _diagonal_scatter(call: Call, x: Tensor, part: Tensor, offset: int, *dims: int) -> Tensor:
    diagonal = Call(call.operator, call.examples, call.examples[1])
    shape = shape_of(call.examples[0].shape)
    places = [_diagonal(diagonal, maps.iota(shape, axis), offset, *dims) for axis in range(x.rank)]
    return scattered(x, places, maps.converted(part, x.dtype))
