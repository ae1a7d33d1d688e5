"""PyTorch's operators that take positions from tensors."""

import functools
from collections.abc import Sequence
from typing import Any

from tir.errors import ProgramError
from tir.frontend.operators import maps, views
from tir.frontend.operators.elements import choose
from tir.frontend.operators.graph import Tensor
from tir.frontend.operators.indices import Shape, replaced
from tir.frontend.operators.updates import combiner, cumulative, overwrite, scattered
from tir.frontend.torch.table import INDEX_FAULT, Call, as_tensor, axis_of, lowers
from tir.ir.dtypes import boolean, i64
from tir.ir.expr import Expr, op
from tir.ir.operators import identity

REDUCERS = {
    "sum": "sum",
    "add": "sum",
    "mean": "sum",
    "prod": "prod",
    "multiply": "prod",
    "amax": "max",
    "amin": "min",
}


def _checked(positions: Tensor, extent: Expr, wraps: bool = False) -> Tensor:
    """If the operator `wraps`, a negative position counts from the end."""
    if extent == 0 and 0 not in positions.shape:
        raise ProgramError("it indexes an empty axis")
    positions = maps.converted(positions, i64)
    if wraps:
        positions = maps.elementwise(
            lambda at: choose(op("<", at, 0), at + extent, at), i64, positions
        )
    return maps.in_bounds(positions, extent, INDEX_FAULT)


def _places(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[Tensor], Shape]:
    """For `x[indices]`: the positions on each axis, and the shape of what they pick."""
    given = {axis: one for axis, one in enumerate(indices) if one is not None}
    if any(one.dtype.kind != "i" for one in given.values()):
        raise ProgramError("a mask decides how many elements it takes")
    common, _ = maps.common_shape(given.values())
    others = [axis for axis in range(x.rank) if axis not in given]
    # As in NumPy, the axes of the indices go first unless those stand side by side.
    start = min(given) if max(given) - min(given) < len(given) else 0
    shape = tuple(x.shape[axis] for axis in others)
    shape = (*shape[:start], *common, *shape[start:])
    places = {
        axis: maps.iota(shape, at if at < start else at + len(common))
        for at, axis in enumerate(others)
    }
    for axis, positions in given.items():
        padded = (*positions.shape, *[1] * (len(others) - start))
        places[axis] = views.reshaped(_checked(positions, x.shape[axis], wraps=True), padded)
    return [places[axis] for axis in range(x.rank)], shape


@lowers("index.Tensor _unsafe_index.Tensor")
def _index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return maps.gathered(x, _places(x, indices)[0])


@lowers("index_put.default _unsafe_index_put")
def _index_put(
    call: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulates: bool
) -> Tensor:
    combine = combiner("sum") if accumulates else overwrite
    values = maps.converted(values, x.dtype)
    masks = [(axis, one) for axis, one in enumerate(indices) if one is not None]
    if len(masks) == 1 and masks[0][1].dtype is boolean and values.size == 1:
        ((axis, mask),) = masks
        mask = views.reshaped(mask, (*mask.shape, *[1] * (x.rank - axis - mask.rank)))
        return maps.where(
            mask, maps.elementwise(combine, x.dtype, x, views.reshaped(values, ())), x
        )
    places, shape = _places(x, indices)
    values = views.reshaped(values, values.shape[max(values.rank - len(shape), 0) :])
    return scattered(x, places, values, combine)


def _at_least_1d(x: Tensor) -> Tensor:
    return x if x.rank else views.reshaped(x, (1,))


def _along(x: Tensor, dim: int, positions: Tensor) -> list[Tensor]:
    """The places that `gather` reads and `scatter` writes."""
    axis = axis_of(dim, x.rank)
    plain = [maps.iota(positions.shape, other) for other in range(x.rank)]
    return list(replaced(plain, axis, _checked(positions, x.shape[axis])))


@lowers("gather.default")
def _gather(call: Call, x: Tensor, dim: int, positions: Tensor, *_: Any) -> Tensor:
    if 0 in call.shape:
        return maps.full(call.shape, 0, x.dtype)
    x = _at_least_1d(x)
    return views.reshaped(maps.gathered(x, _along(x, dim, _at_least_1d(positions))), call.shape)


def _rows(x: Tensor, dim: int, positions: Tensor) -> list[Tensor]:
    """The places of the slices that `index_select` reads."""
    axis, positions = axis_of(dim, x.rank), _at_least_1d(positions)
    shape = replaced(x.shape, axis, *positions.shape)
    checked = _checked(positions, x.shape[axis])
    own = views.reshaped(checked, (*positions.shape, *[1] * (x.rank - axis - 1)))
    before = [maps.iota(shape, other) for other in range(axis)]
    after = [maps.iota(shape, other) for other in range(axis + positions.rank, len(shape))]
    return [*before, own, *after]


@lowers("index_select.default")
def _index_select(call: Call, x: Tensor, dim: int, positions: Tensor) -> Tensor:
    x = _at_least_1d(x)
    return views.reshaped(maps.gathered(x, _rows(x, dim, positions)), call.shape)


@lowers("embedding")
def _embedding(call: Call, table: Tensor, positions: Tensor, *_: Any) -> Tensor:
    """PyTorch's decomposition would let a negative position count from the end."""
    return _index_select(call, table, 0, positions)


def _combined(
    x: Tensor, places: Sequence[Tensor], values: Tensor, how: str | None, includes_self: bool
) -> Tensor:
    if how is None:
        return scattered(x, places, values)
    reducer = REDUCERS[how]
    if x.dtype is boolean:
        reducer = "any" if reducer in ("sum", "max") else "all"
    if not includes_self:
        x = scattered(x, places, maps.full((), identity(reducer, x.dtype), x.dtype))
    wide = x.dtype.computed_as
    total = scattered(
        maps.converted(x, wide), places, maps.converted(values, wide), combiner(reducer)
    )
    if how == "mean":
        start, one = maps.full(x.shape, int(includes_self), i64), maps.full((), 1, i64)
        counts = maps.operated("maximum", i64, scattered(start, places, one, combiner("sum")), one)
        total = maps.operated(
            "/" if wide.is_float else "//", wide, total, maps.converted(counts, wide)
        )
    return maps.converted(total, x.dtype)


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def _scatter(
    call: Call,
    x: Tensor,
    dim: int,
    positions: Tensor,
    source: Any,
    how: str | None = None,
    includes_self: bool = True,
) -> Tensor:
    if 0 in positions.shape:
        return x
    x, positions, values = _at_least_1d(x), _at_least_1d(positions), as_tensor(source, x.dtype)
    for axis in range(values.rank):
        values = views.sliced(values, axis, 0, positions.shape[axis])
    result = _combined(x, _along(x, dim, positions), values, how, includes_self)
    return views.reshaped(result, call.shape)


lowers("scatter_add.default")(functools.partial(_scatter, how="sum"))


@lowers("index_reduce")
def _index_reduce(
    call: Call,
    x: Tensor,
    dim: int,
    positions: Tensor,
    source: Tensor,
    how: str | None = None,
    includes_self: bool = True,
) -> Tensor:
    x = _at_least_1d(x)
    result = _combined(x, _rows(x, dim, positions), source, how, includes_self)
    return views.reshaped(result, call.shape)


# Their decompositions too would let a negative position count from the end.
lowers("index_copy.default")(_index_reduce)


@lowers("index_add.default")
def _index_add(
    call: Call, x: Tensor, dim: int, positions: Tensor, source: Tensor, alpha: Any
) -> Tensor:
    if not isinstance(alpha, int | float) or alpha != 1:
        source = maps.operated("*", x.dtype, source, as_tensor(alpha, x.dtype))
    return _index_reduce(call, x, dim, positions, source, "sum")


@lowers("take")
def _take(call: Call, x: Tensor, positions: Tensor) -> Tensor:
    """PyTorch's decomposition would read a position of rank 0 while it traces."""
    return _index(call, views.flattened(x), [positions])


@lowers("put")
def _put(call: Call, x: Tensor, positions: Tensor, source: Tensor, accumulates: bool) -> Tensor:
    flat, values = views.flattened(x), views.flattened(source)
    result = _index_put(call, flat, [views.flattened(positions)], values, accumulates)
    return views.reshaped(result, x.shape)


@lowers("masked_scatter")
def _masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    flat_mask, values = (
        views.flattened(views.broadcast_to(mask, call.shape)),
        views.flattened(source),
    )
    counts = cumulative(maps.converted(flat_mask, i64), 0, "sum")
    positions = maps.elementwise(lambda count: op("maximum", count - 1, 0), i64, counts)
    taken = maps.gathered(values, [_checked(positions, values.shape[0])])
    return maps.where(mask, views.reshaped(taken, call.shape), views.broadcast_to(x, call.shape))


@lowers("repeat_interleave.Tensor")
def _repeat_interleave(call: Call, counts: Tensor, *_: Any) -> Tensor:
    """A position's element is the number of runs that have ended by then."""
    (length,) = call.shape
    ends = cumulative(maps.converted(counts, i64), 0, "sum")
    is_inside = maps.elementwise(lambda end: op("<", end, length), boolean, ends)
    zeros, one = maps.full(call.shape, 0, i64), maps.full((), 1, i64)
    starts = scattered(zeros, [ends], one, combiner("sum"), is_inside)
    return maps.converted(cumulative(starts, 0, "sum"), call.dtype)
