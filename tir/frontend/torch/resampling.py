"""PyTorch's operators whose windows depend on the ratio of two extents."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tir.errors import ProgramError
from tir.frontend.operators import maps, views
from tir.frontend.operators.elements import choose
from tir.frontend.operators.graph import Tensor
from tir.frontend.operators.indices import Indices
from tir.frontend.operators.reductions import reduced
from tir.frontend.operators.updates import combiner, scattered
from tir.frontend.torch.table import Call, lowers
from tir.ir.arith import product, row_major
from tir.ir.dtypes import boolean, i64
from tir.ir.expr import Expr, all_of, op


class _Axis(NamedTuple):
    """Window n starts at `n * extent / count`, rounded down, and ends at the next, rounded up."""

    extent: Expr
    number: int  # of the windows

    def start(self, window: Expr) -> Expr:
        return window * self.extent // self.number

    def stop(self, window: Expr) -> Expr:
        return ((window + 1) * self.extent + self.number - 1) // self.number

    @property
    def longest(self) -> Expr:
        if isinstance(self.extent, int):
            return max(int(self.stop(at) - self.start(at)) for at in range(self.number))
        return self.extent // self.number + 2


class _Windows(NamedTuple):
    """Each tensor has axes for the windows, and then for the offsets in them."""

    places: list[Tensor]  # on every axis of the operand; past a window's end, its last again
    is_inside: Tensor
    lengths: Tensor  # without the offsets


def _windows(x: Tensor, counts: Sequence[Expr]) -> _Windows:
    rank, front = len(counts), x.rank - len(counts)
    if not all(isinstance(count, int) and count for count in counts):
        raise ProgramError("the size of its result is 0 or symbolic")
    axes = [
        _Axis(extent, int(count)) for extent, count in zip(x.shape[front:], counts, strict=True)
    ]
    shape = (*x.shape[:front], *counts, *(axis.longest for axis in axes))

    def place(at: int, indices: Indices) -> Expr:
        window, offset = indices[front + at], indices[x.rank + at]
        return op("minimum", axes[at].start(window) + offset, axes[at].stop(window) - 1)

    def is_inside(indices: Indices) -> Expr:
        own = zip(axes, indices[front : x.rank], indices[x.rank :], strict=True)
        return all_of(op("<", axis.start(n) + offset, axis.stop(n)) for axis, n, offset in own)

    def length(indices: Indices) -> Expr:
        return product(axis.stop(n) - axis.start(n) for axis, n in zip(axes, indices, strict=True))

    places = [maps.iota(shape, axis) for axis in range(front)]
    places += [maps.of_indices(shape, i64, functools.partial(place, at)) for at in range(rank)]
    lengths = maps.of_indices(counts, x.dtype.computed_as, length)
    return _Windows(places, maps.of_indices(shape, boolean, is_inside), lengths)


def _average(rank: int, call: Call, x: Tensor, *_: Any) -> Tensor:
    windows, working = _windows(x, call.shape[-rank:]), x.dtype.computed_as
    terms = maps.where(
        windows.is_inside, maps.gathered(x, windows.places), maps.full((), 0, x.dtype)
    )
    total = reduced(terms, "sum", range(x.rank, terms.rank), working)
    return maps.converted(maps.operated("/", working, total, windows.lengths), x.dtype)


def _average_backward(rank: int, call: Call, gradient: Tensor, x: Tensor) -> Tensor:
    windows, working = _windows(x, gradient.shape[-rank:]), x.dtype.computed_as
    shares = maps.operated("/", working, maps.converted(gradient, working), windows.lengths)
    terms, zeros = (
        views.reshaped(shares, (*shares.shape, *[1] * rank)),
        maps.full(x.shape, 0, working),
    )
    total = scattered(zeros, windows.places, terms, combiner("sum"), windows.is_inside)
    return maps.converted(total, x.dtype)


def _maximum(rank: int, call: Call, x: Tensor, *_: Any) -> list[Tensor]:
    """The position is that of the first maximum, or else of the last NaN."""
    places = _windows(x, call.shape[-rank:]).places
    values, offsets = maps.gathered(x, places), range(x.rank, x.rank + rank)
    best = reduced(values, "max", offsets)

    def rank_of(value: Expr, extreme: Expr, *at: Expr) -> Expr:
        position = row_major(at, x.shape[-rank:])
        own = choose(op("==", value, extreme), position, product(x.shape[-rank:]))
        return choose(op("!=", value, value), -1 - position, own)

    beside = views.reshaped(best, (*best.shape, *[1] * rank))
    winner = reduced(
        maps.elementwise(rank_of, i64, values, beside, *places[-rank:]), "min", offsets
    )
    return [best, maps.elementwise(lambda one: op("maximum", one, -1 - one), i64, winner)]


for _rank in (2, 3):
    lowers(f"_adaptive_avg_pool{_rank}d_backward")(functools.partial(_average_backward, _rank))
    lowers(f"adaptive_max_pool{_rank}d")(functools.partial(_maximum, _rank))
lowers("_adaptive_avg_pool3d")(functools.partial(_average, 3))
