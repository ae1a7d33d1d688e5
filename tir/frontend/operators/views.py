"""Operators that only give elements other indices."""

from collections.abc import Callable, Iterator, Sequence

from tir.frontend.operators.extents import count_of, estimate, normal
from tir.frontend.operators.graph import Tensor, View
from tir.frontend.operators.indices import Indices, Shape, generic, replaced, tidied
from tir.ir.arith import extreme, is_affine, row_major, simplify
from tir.ir.expr import Expr, all_of, any_of, op


def view(x: Tensor, shape: Sequence[Expr], source: Callable[[Indices], Indices]) -> Tensor:
    """`source` gives, for the indices of an element of the result, those that it has in `x`."""
    indices = tuple(source(generic(shape)))
    return View(
        tuple(shape), x.dtype, (x,), indices, needs=_staying_inside(indices, shape, x.shape)
    )


def _staying_inside(indices: Indices, shape: Sequence[Expr], source: Shape) -> tuple[Expr, ...]:
    """What the sizes must fulfil for a view to lie inside its source."""
    if all(isinstance(extent, int) for extent in (*shape, *source)):
        return ()
    tests = []
    for position, extent in zip(indices, source, strict=True):
        least, greatest = (_extreme(position, shape, is_upper) for is_upper in (False, True))
        if least is not None and greatest is not None:
            tests += [op(">=", least, 0), op("<", greatest, extent)]
    is_empty = any_of(op("<=", extent, 0) for extent in shape)
    return (simplify(op("or", is_empty, all_of(filter(is_affine, tests)))),)


def _extreme(position: Expr, shape: Sequence[Expr], greatest: bool) -> Expr | None:
    for axis, extent in enumerate(shape):
        bound = extreme(position, f"i.{axis}", 0, extent, greatest)
        if bound is None:
            return None
        position = bound
    return position


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    """Axis n of the result is axis `order[n]` of `x`."""
    order = list(order)
    if order == sorted(order):
        return x
    shape = tuple(x.shape[axis] for axis in order)
    own, inner = generic(shape), generic(x.shape)
    indices = tuple(own[order.index(axis)] for axis in range(x.rank))
    return View(shape, x.dtype, (x,), indices, tuple(inner[axis] for axis in order))


def inverse_order(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def moved(x: Tensor, axis: int, place: int) -> Tensor:
    """`x` with one axis in another place."""
    order = [other for other in range(x.rank) if other != axis % x.rank]
    order.insert(place % x.rank, axis % x.rank)
    return transposed(x, order)


def reshaped(x: Tensor, shape: Sequence[Expr]) -> Tensor:
    shape = tuple(map(normal, shape))
    while isinstance(x, View) and x.is_reshape and shape != x.shape:
        x = x.inputs[0]
    if shape == x.shape:
        return x
    if 0 in shape:
        return View(shape, x.dtype, (x,), (0,) * x.rank)
    indices, inverse = _same_position(shape, x.shape), _same_position(x.shape, shape)
    needs = (op("==", count_of(shape), count_of(x.shape)),)
    return View(shape, x.dtype, (x,), indices, inverse, is_reshape=True, needs=simplify(needs))


def _same_position(shape: Shape, other: Shape) -> tuple[Expr, ...]:
    """The indices in `other` at the row-major position of the generic ones of `shape`."""
    at, indices = generic(shape), []
    for own_axes, other_axes in _runs_of_equal_size(shape, other):
        position = row_major(at[own_axes], shape[own_axes])
        extents = other[other_axes]
        for axis, extent in enumerate(extents):
            part = position // count_of(extents[axis + 1 :]) if extent != 1 else 0
            indices.append(part if count_of(extents[:axis]) == 1 else part % extent)
    return tidied(tuple(indices), shape)


def _runs_of_equal_size(first: Shape, second: Shape) -> Iterator[tuple[slice, slice]]:
    """Cuts two shapes into the shortest runs of axes that have equal numbers of elements."""
    start = other_start = stop = other_stop = 0
    while stop < len(first) or other_stop < len(second):
        is_behind = estimate(first[start:stop]) <= estimate(second[other_start:other_stop])
        if other_stop == len(second) or (is_behind and stop < len(first)):
            stop += 1
        else:
            other_stop += 1
        if count_of(first[start:stop]) == count_of(second[other_start:other_stop]):
            yield slice(start, stop), slice(other_start, other_stop)
            start, other_start = stop, other_stop
    yield slice(start, stop), slice(other_start, other_stop)


def respelled(x: Tensor, shape: Shape) -> Tensor:
    """`x` with extents that are equal to its own at the sizes that may occur."""
    needs = tuple(op("==", *pair) for pair in zip(x.shape, shape, strict=True))
    return View(shape, x.dtype, (x,), tuple(generic(shape)), tuple(generic(x.shape)), needs=needs)


def flattened(x: Tensor) -> Tensor:
    return reshaped(x, [count_of(x.shape)])


def with_axis(x: Tensor, axis: int) -> Tensor:
    """`x` with a new axis of extent 1."""
    return reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def broadcast_to(x: Tensor, shape: Sequence[Expr], axes: Sequence[int] | None = None) -> Tensor:
    """`axes` are those of the result that the axes of `x` become. By default they are the last."""
    places = list(range(len(shape) - x.rank, len(shape)) if axes is None else axes)
    if count_of(shape) == count_of(x.shape) != 0:
        return reshaped(transposed(x, inverse_order(places)), shape)
    pairs = list(zip(places, x.shape, strict=True))
    return view(x, shape, lambda at: [0 if extent == 1 else at[axis] for axis, extent in pairs])


def sliced(x: Tensor, axis: int, start: Expr, extent: Expr, step: Expr = 1) -> Tensor:
    shape = replaced(x.shape, axis, normal(extent))
    if shape == x.shape and start == 0 and step == 1:
        return x
    return view(x, shape, lambda at: replaced(at, axis, at[axis] * step + start))


def picked(x: Tensor, axis: int, position: Expr) -> Tensor:
    """The part of `x` at one position on an axis, without that axis."""
    return reshaped(sliced(x, axis, position, 1), replaced(x.shape, axis))


def flipped(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        x = sliced(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def tiled(x: Tensor, shape: Sequence[Expr]) -> Tensor:
    """`x` again and again along each axis. The shape may have more axes in front."""

    def source(at: Indices) -> Indices:
        own = at[len(shape) - x.rank :]
        return [position % extent for position, extent in zip(own, x.shape, strict=True)]

    return view(x, shape, source)
