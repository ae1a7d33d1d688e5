"""PyTorch's convolutions and pooling, and their gradients."""

import functools
from collections.abc import Sequence
from typing import Any

from tir.frontend.operators import maps, views
from tir.frontend.operators.elements import toward_zero
from tir.frontend.operators.extents import count_of
from tir.frontend.operators.graph import Tensor
from tir.frontend.operators.indices import Indices
from tir.frontend.operators.reductions import reduced
from tir.frontend.operators.updates import combiner, scattered
from tir.frontend.operators.windows import (
    Window,
    best_places,
    convolution,
    overlapped,
    pooled,
    transposed_convolution,
    weight_gradient,
)
from tir.frontend.torch.table import INDEX_FAULT, Call, lowers
from tir.ir.arith import row_major
from tir.ir.dtypes import DType, i64
from tir.ir.expr import Expr, op

Extents = Sequence[Expr]


def _windows(counts: Extents, *settings: Extents) -> list[Window]:
    """The settings are sizes, strides, dilations and paddings. One entry stands for every axis."""
    sizes, strides, dilations, paddings = (
        list(one) * len(counts) if len(one) == 1 else one for one in settings
    )
    return list(map(Window, counts, sizes, strides or sizes, dilations, paddings))


@lowers("convolution")
def _convolution(
    call: Call,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    strides: Extents,
    paddings: Extents,
    dilations: Extents,
    is_transposed: bool,
    output_padding: Extents,
    groups: Expr,
) -> Tensor:
    working, places = call.dtype.computed_as, call.shape[2:]
    counts = x.shape[2:] if is_transposed else places
    along = _windows(counts, weights.shape[2:], strides, dilations, paddings)
    if is_transposed:
        total = transposed_convolution(x, weights, along, places, groups, working)
    else:
        total = convolution(x, weights, along, groups, working)
    if bias is not None:
        bias = views.broadcast_to(maps.converted(bias, working), total.shape, [1])
        total = maps.operated("+", working, total, bias)
    return maps.converted(total, call.dtype)


@lowers("convolution_backward")
def _convolution_backward(
    call: Call,
    gradient: Tensor,
    x: Tensor,
    weights: Tensor,
    bias_shape: Any,
    strides: Extents,
    paddings: Extents,
    dilations: Extents,
    is_transposed: bool,
    output_padding: Extents,
    groups: Expr,
    is_wanted: Sequence[bool],
) -> list[Tensor]:
    fine, coarse = (gradient, x) if is_transposed else (x, gradient)
    along = _windows(coarse.shape[2:], weights.shape[2:], strides, dilations, paddings)
    if is_transposed:
        of_x = convolution(gradient, weights, along, groups, x.dtype)
    else:
        of_x = transposed_convolution(gradient, weights, along, x.shape[2:], groups, x.dtype)
    of_bias = reduced(gradient, "sum", [0, *range(2, gradient.rank)])
    return [of_x, weight_gradient(fine, coarse, along, groups, weights.dtype), of_bias]


def _max_pool(
    rank: int,
    call: Call,
    x: Tensor,
    sizes: Extents,
    strides: Extents,
    paddings: Extents,
    dilations: Extents,
    ceil_mode: bool,
) -> list[Tensor]:
    along = _windows(call.shape[-rank:], sizes, strides, dilations, paddings)
    places = best_places(x, "max", along, takes_last_nan=True)
    flat = maps.elementwise(lambda *at: row_major(at, x.shape[-rank:]), i64, *places)
    return [pooled(x, "max", along), flat]


def _max_pool_backward(rank: int, call: Call, gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    front, length = x.shape[:-rank], count_of(x.shape[-rank:])
    positions = maps.in_bounds(rest[-1], length, INDEX_FAULT)
    places = [*(maps.iota(gradient.shape, axis) for axis in range(len(front))), positions]
    total = scattered(maps.full((*front, length), 0, x.dtype), places, gradient, combiner("sum"))
    return views.reshaped(total, x.shape)


def _divisors(
    along: Sequence[Window], extents: Extents, counts_padding: bool, given: int | None, dtype: DType
) -> Tensor:
    """What each window's sum is divided by. What overhangs the padding too never counts."""

    def count(at: Indices) -> Expr:
        total: Expr = 1
        for window, number, extent in zip(along, at, extents, strict=True):
            start, border = number * window.stride - window.low, window.low if counts_padding else 0
            stop = op("minimum", start + window.size, extent + border)
            total *= stop - op("maximum", start, -border)
        return total

    if given:
        return maps.full((), given, dtype)
    return maps.of_indices([window.count for window in along], dtype, count)


def _average_pool(
    rank: int,
    call: Call,
    x: Tensor,
    sizes: Extents,
    strides: Extents,
    paddings: Extents,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    working = x.dtype.computed_as
    along = _windows(call.shape[-rank:], sizes, strides, [1], paddings)
    divisors = _divisors(along, x.shape[-rank:], counts_padding, divisor, working)
    return _quotient(pooled(x, "sum", along, working), divisors, x.dtype)


def _quotient(total: Tensor, divisors: Tensor, dtype: DType) -> Tensor:
    def truncated(a: Expr, b: Expr) -> Expr:
        return toward_zero("//", a, b, dtype)

    if not dtype.is_float:
        return maps.elementwise(truncated, dtype, total, divisors)
    return maps.converted(maps.operated("/", total.dtype, total, divisors), dtype)


def _average_pool_backward(
    rank: int,
    call: Call,
    gradient: Tensor,
    x: Tensor,
    sizes: Extents,
    strides: Extents,
    paddings: Extents,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    working = x.dtype.computed_as
    along = _windows(gradient.shape[-rank:], sizes, strides, [1], paddings)
    divisors = _divisors(along, x.shape[-rank:], counts_padding, divisor, working)
    shares = _quotient(maps.converted(gradient, working), divisors, working)
    terms = views.reshaped(shares, (*shares.shape, *[1] * rank))
    return maps.converted(overlapped(terms, x.shape, along), x.dtype)


for _rank in (2, 3):
    _max, _average = f"max_pool{_rank}d", f"avg_pool{_rank}d"
    lowers(f"{_max}_with_indices")(functools.partial(_max_pool, _rank))
    lowers(f"{_max}_with_indices_backward")(functools.partial(_max_pool_backward, _rank))
    lowers(f"adaptive_{_max}_backward")(functools.partial(_max_pool_backward, _rank))
    lowers(_average)(functools.partial(_average_pool, _rank))
    lowers(f"{_average}_backward")(functools.partial(_average_pool_backward, _rank))
