"""Operators on sliding windows: pooling, convolution, and their gradients."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tir.analysis.facts import Facts
from tir.frontend.operators.elements import choose
from tir.frontend.operators.extents import count_of, estimate, normal
from tir.frontend.operators.graph import LaidOut, Tensor, Update, Write
from tir.frontend.operators.indices import Indices, LazyArray, broadcast
from tir.frontend.operators.maps import Padding, elementwise, full, iota, of_indices, padded
from tir.frontend.operators.reductions import product, reduced
from tir.frontend.operators.views import flipped, moved, reshaped, sliced, transposed, view
from tir.ir.arith import in_range, row_major, simplify, unravelled
from tir.ir.dtypes import DType, boolean, i64
from tir.ir.expr import Expr, all_of, op
from tir.ir.operators import identity

LEAST_CHANNELS = 8  # of a convolution's result, for vectors to run along them
MOST_OVERHANG = 16  # a bound below this is searched for


@dataclass(frozen=True)
class Window:
    """How windows slide along one axis. Window n starts at `n * stride - low`."""

    count: Expr  # of the windows
    size: Expr = 1
    stride: Expr = 1
    dilation: Expr = 1
    low: Expr = 0
    gap: int = 0  # fill between neighbouring elements, as in a transposed convolution

    def position(self, number: Expr, offset: Expr) -> Expr:
        """Counted from the start of the first window."""
        return number * self.stride + offset * self.dilation


def windows(x: Tensor, along: Sequence[Window], fill: object) -> Tensor:
    """The windows along the last axes of `x`. Their offsets follow as further axes."""
    front = x.rank - len(along)
    paddings = [Padding()] * front
    for extent, window in zip(x.shape[front:], along, strict=True):
        reach = window.position(window.count - 1, window.size - 1) + 1
        spread = extent + (extent - 1) * window.gap if extent != 0 else 0
        high = _overhang(normal(reach - window.low - spread))
        paddings.append(Padding(window.low, high, window.gap))

    def source(at: Indices) -> Indices:
        places = zip(along, at[front : x.rank], at[x.rank :], strict=True)
        return [
            *at[:front],
            *(window.position(number, offset) for window, number, offset in places),
        ]

    shape = (*x.shape[:front], *(one.count for one in along), *(one.size for one in along))
    return view(padded(x, paddings, full((), fill, x.dtype)), shape, source)


def _overhang(excess: Expr) -> Expr:
    """The padding for windows that end this far past their axis. It is a number if one will do."""
    if isinstance(excess, int):
        return max(excess, 0)
    enough = (most for most in range(MOST_OVERHANG) if Facts().proves(op("<=", excess, most)))
    return next(enough, op("maximum", excess, 0))


def pooled(x: Tensor, reducer: str, along: Sequence[Window], dtype: DType | None = None) -> Tensor:
    offsets = range(x.rank, x.rank + len(along))
    return reduced(windows(x, along, identity(reducer, x.dtype)), reducer, offsets, dtype)


def best_places(
    x: Tensor, reducer: str, along: Sequence[Window], takes_last_nan: bool = False
) -> list[Tensor]:
    """For each axis with windows, where in `x` each window has its first maximum or minimum.

    A NaN counts as one. The padding never does, even if all elements equal its fill.
    """
    values = windows(x, along, identity(reducer, x.dtype))
    is_real = windows(full(x.shape, True, boolean), along, False)
    best = reshaped(pooled(x, reducer, along), (*values.shape[: x.rank], *[1] * len(along)))
    sizes = values.shape[x.rank :]
    count = count_of(sizes)
    order = of_indices(sizes, i64, lambda at: row_major(at, sizes))

    def rank(value: Expr, extreme: Expr, is_inside: Expr, position: Expr) -> Expr:
        """The least one wins."""
        result = choose(op("and", is_inside, op("==", value, extreme)), position, count - 1)
        if not x.dtype.is_float:
            return result
        return choose(op("!=", value, value), -1 - position if takes_last_nan else position, result)

    ranks = elementwise(rank, i64, values, best, is_real, order)
    winner = reduced(ranks, "min", range(x.rank, values.rank))

    def place(axis: int, own_rank: Expr, number: Expr) -> Expr:
        offset = unravelled(op("maximum", own_rank, -1 - own_rank), sizes)[axis]
        window = along[axis]
        position = (window.position(number, offset) - window.low) // (window.gap + 1)
        last = x.shape[x.rank - len(along) + axis] - 1  # a window may have nothing but padding
        return op("minimum", op("maximum", position, 0), last)

    places = []
    for axis in range(len(along)):
        numbers = iota(winner.shape, x.rank - len(along) + axis)
        places.append(elementwise(functools.partial(place, axis), i64, winner, numbers))
    return places


def overlapped(terms: Tensor, shape: Sequence[Expr], along: Sequence[Window]) -> Tensor:
    """The transpose of `windows`: each element gets the sum of the terms that stand for it.

    The terms may have an extent of 1 for their offsets.
    """
    front = len(shape) - len(along)

    def write(inputs: Sequence[LazyArray], at: Indices) -> Write:
        total, term = inputs
        offsets, numbers = at[front : len(shape)], at[len(shape) :]
        tests: list[Expr] = []
        target = list(at[:front])
        for window, number, offset in zip(along, numbers, offsets, strict=True):
            target.append(window.position(number, offset) - window.low)
            tests += in_range(target[-1], 0, shape[len(target) - 1])
        own = broadcast([*at[:front], *numbers, *offsets], terms.shape)
        return Write(target, total[target] + term[own], all_of(tests))

    # The offsets go outside, since the windows at one offset are all apart.
    over = (*shape[:front], *(one.size for one in along), *(one.count for one in along))
    zeros = full(shape, 0, terms.dtype)
    return Update(zeros.shape, terms.dtype, (zeros, terms), tuple(map(normal, over)), write)


def convolution(
    x: Tensor, weights: Tensor, along: Sequence[Window], groups: Expr, dtype: DType
) -> Tensor:
    """`x` is [batch, channel, ...], and the weights are [result's channel, channel, ...]."""
    places, offsets = _labels(along)
    has_many_channels = estimate([weights.shape[0]]) >= LEAST_CHANNELS
    if has_many_channels and weights.shape[0] != groups:
        return _by_pixels(windows(x, along, 0), weights, groups, dtype)
    patches = _in_groups(windows(x, along, 0), 1, groups), ["n", "g", "c", *places, *offsets]
    if has_many_channels:  # depthwise: vectors go along the channels
        last = moved(weights, 0, -1)
        taps = LaidOut(last.shape, last.dtype, (last,)), ["c", *offsets, "g"]
        return moved(product([patches, taps], ["n", *places, "g"], dtype), -1, 1)
    filters = _in_groups(weights, 0, groups), ["g", "o", "c", *offsets]
    result = product([patches, filters], ["n", "g", "o", *places], dtype)
    return reshaped(result, (x.shape[0], weights.shape[0], *result.shape[3:]))


def _by_pixels(patches: Tensor, weights: Tensor, groups: Expr, dtype: DType) -> Tensor:
    """For each group, a matmul with a row for each pixel. The result has its channels last."""
    rank = weights.rank - 2
    pixels, offsets = (patches.shape[0], *patches.shape[2 : 2 + rank]), range(rank)
    patches = moved(patches, 1, -1)
    rows = reshaped(patches, (count_of(pixels), *patches.shape[1 + rank :]))
    channels, group = weights.shape[0], [] if groups == 1 else ["g"]
    if group:
        rows, weights = _in_groups(rows, 1 + rank, groups), _in_groups(weights, 0, groups)
    operands = [(rows, ["p", *offsets, *group, "c"]), (weights, [*group, "o", "c", *offsets])]
    result = product(operands, ["p", *group, "o"], dtype)
    return moved(reshaped(result, (*pixels, channels)), -1, 1)


def transposed_convolution(
    x: Tensor,
    weights: Tensor,
    along: Sequence[Window],
    extents: Sequence[Expr],
    groups: Expr,
    dtype: DType,
) -> Tensor:
    """The transpose of `convolution` with these weights, from a tensor with these last extents.

    With a stride of s, each element of the result meets only every s-th weight. So it is a plain
    convolution with a channel for each such phase, whose results are then interleaved.
    """
    strides = [window.stride for window in along]
    filters = _by_phases(weights, along, groups)
    plain = [
        Window(normal((window.low + extent - 1) // window.stride + 1), size, low=normal(size - 1))
        for window, extent, size in zip(along, extents, filters.shape[2:], strict=True)
    ]
    result = convolution(x, filters, plain, groups, dtype)

    rank, batch, channels = len(along), x.shape[0], weights.shape[1]
    result = reshaped(result, (batch, groups, *strides, channels, *result.shape[2:]))
    pairs = [axis for at in range(rank) for axis in (3 + rank + at, 2 + at)]
    lengths = [one.count * stride for one, stride in zip(plain, strides, strict=True)]
    result = transposed(result, [0, 1, 2 + rank, *pairs])
    result = reshaped(result, (batch, groups * channels, *lengths))
    for axis, (window, extent) in enumerate(zip(along, extents, strict=True), 2):
        result = sliced(result, axis, window.low, extent)
    return result


def _by_phases(weights: Tensor, along: Sequence[Window], groups: Expr) -> Tensor:
    """The filters of `transposed_convolution`, for the channels [group, phases..., channel]."""
    rank, paddings, halves = len(along), [Padding()] * 2, []
    for window in along:
        length = (window.size - 1) * window.dilation + 1
        taps = normal((length - 1) // window.stride + 1)
        paddings.append(Padding(0, normal(taps * window.stride - length), int(window.dilation) - 1))
        halves += [taps, window.stride]
    spread = _in_groups(padded(weights, paddings, full((), 0, weights.dtype)), 0, groups)
    taps_at, phases_at = range(3, 3 + 2 * rank, 2), range(4, 3 + 2 * rank, 2)
    split = flipped(reshaped(spread, (*spread.shape[:3], *halves)), taps_at)
    ordered = transposed(split, [0, *phases_at, 2, 1, *taps_at])
    filters = reshaped(ordered, (count_of(ordered.shape[: 2 + rank]), *ordered.shape[2 + rank :]))
    return LaidOut(filters.shape, filters.dtype, (filters,))


def weight_gradient(
    x: Tensor, gradient: Tensor, along: Sequence[Window], groups: Expr, dtype: DType
) -> Tensor:
    """The gradient of a convolution's weights, from that of its result."""
    places, offsets = _labels(along)
    results = _in_groups(gradient, 1, groups), ["n", "g", "o", *places]
    patches = _in_groups(windows(x, along, 0), 1, groups), ["n", "g", "c", *places, *offsets]
    total = product([results, patches], ["g", "o", "c", *offsets], dtype)
    return reshaped(total, (gradient.shape[1], *total.shape[2:]))


def _labels(along: Sequence[Window]) -> tuple[list[str], list[str]]:
    axes = range(len(along))
    return [f"place {axis}" for axis in axes], [f"offset {axis}" for axis in axes]


def _in_groups(x: Tensor, axis: int, groups: Expr) -> Tensor:
    each = simplify(x.shape[axis] // groups)
    return reshaped(x, (*x.shape[:axis], groups, each, *x.shape[axis + 1 :]))
