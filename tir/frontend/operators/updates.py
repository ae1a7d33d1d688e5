"""Operators that change some elements of a tensor: scatters, and scans along an axis."""

from collections.abc import Callable, Sequence

from tir.analysis.sums import most_iterations
from tir.frontend.operators.elements import operate
from tir.frontend.operators.extents import normal
from tir.frontend.operators.graph import Tensor, Update, Write
from tir.frontend.operators.indices import Indices, LazyArray, broadcast, replaced
from tir.frontend.operators.maps import common_shape, converted, ignored, indices_from
from tir.frontend.operators.sums import CHUNK
from tir.ir.arith import in_range
from tir.ir.dtypes import DType, f64, index
from tir.ir.expr import TRUE, Expr, all_of, cast, op, select
from tir.ir.operators import REDUCERS

Combine = Callable[[Expr, Expr], Expr]  # an element's next value, from its own and a new one


def overwrite(old: Expr, new: Expr) -> Expr:
    return new


def combiner(reducer: str) -> Combine:
    return lambda old, new: operate(REDUCERS[reducer], old, new)


def scattered(
    x: Tensor,
    positions: Sequence[Tensor],
    values: Tensor,
    combine: Combine = overwrite,
    mask: Tensor | None = None,
) -> Tensor:
    """`x` after `x[positions] = values` as in NumPy, with a tensor of positions for each axis.

    Where the mask is false, nothing is written. Elsewhere the positions must be in bounds.
    """

    def write(inputs: Sequence[LazyArray], at: Indices) -> Write:
        target = indices_from(positions, inputs[2 : 2 + x.rank], at)
        value = combine(inputs[0][target], inputs[1][broadcast(at, values.shape)])
        is_written = inputs[-1][broadcast(at, mask.shape)] if mask else TRUE
        return Write(target, value, op("and", is_written, ignored(target, inputs[0][target])))

    others = (values, *positions, *([mask] if mask else []))
    over, needs = common_shape(others)
    return Update(x.shape, x.dtype, (x, *others), over, write, needs=needs)


def with_part(
    x: Tensor, part: Tensor, corner: Sequence[Tensor], steps: Sequence[int] | None = None
) -> Tensor:
    """`x` with a part in the place of as many elements from a corner on, which must fit."""
    strides = steps or [1] * x.rank

    def starts(inputs: Sequence[LazyArray]) -> list[Expr]:
        return [cast(start[()], index) for start in inputs[2:]]

    def write(inputs: Sequence[LazyArray], at: Indices) -> Write:
        axes = zip(starts(inputs), at, strides, strict=True)
        return Write([start + offset * step for start, offset, step in axes], inputs[1][at])

    def choice(inputs: Sequence[LazyArray], at: Indices) -> Expr:
        tests: list[Expr] = []
        inner = []
        for position, start, extent, step in zip(
            at, starts(inputs), part.shape, strides, strict=True
        ):
            offset = position - start
            tests += in_range(offset, 0, extent * step)
            if step > 1:
                tests.append(op("==", offset % step, 0))
            inner.append(offset // step if step > 1 else offset)
        return select(all_of(tests), inputs[1][inner], inputs[0][at])

    return Update(x.shape, x.dtype, (x, part, *corner), part.shape, write, choice)


def scanned(x: Tensor, axis: int, combine: Combine) -> Tensor:
    """Each element, combined with the result for the one before it on an axis."""

    def write(inputs: Sequence[LazyArray], at: Indices) -> Write:
        (total,) = inputs
        following = replaced(at, axis, at[axis] + 1)
        return Write(following, combine(total[at], total[following]))

    if x.shape[axis] in (0, 1):
        return x
    return Update(x.shape, x.dtype, (x,), replaced(x.shape, axis, normal(x.shape[axis] - 1)), write)


def cumulative(x: Tensor, axis: int, reducer: str) -> Tensor:
    """A long running sum of floats is kept in f64, so that it does not drift."""
    accumulator: DType = x.dtype.computed_as
    if x.dtype.is_float and reducer == "sum" and most_iterations([x.shape[axis]]) > CHUNK:
        accumulator = f64
    return converted(scanned(converted(x, accumulator), axis, combiner(reducer)), x.dtype)
