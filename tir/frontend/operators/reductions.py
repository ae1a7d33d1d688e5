"""Reductions and products."""

from collections.abc import Hashable, Iterable, Sequence

from tir.frontend.operators.graph import Reduction, Tensor
from tir.frontend.operators.indices import generic
from tir.frontend.operators.maps import converted
from tir.ir.dtypes import DType, f32, f64
from tir.ir.expr import Expr, op

Labels = Iterable[Hashable]  # one for each axis, as in einsum


def reduced(x: Tensor, reducer: str, axes: Iterable[int], dtype: DType | None = None) -> Tensor:
    """The result lacks these axes. An argmax or an argmin counts their positions row by row."""
    summed = sorted(axes)
    kept = [axis for axis in range(x.rank) if axis not in summed]
    return _reduction(reducer, [(x, range(x.rank))], kept, summed, dtype or x.dtype)


def product(
    operands: Sequence[tuple[Tensor, Labels]],
    result: Labels,
    dtype: DType,
    summed: Labels | None = None,
) -> Tensor:
    """The sum of products over the labels that the result lacks. `summed` may give their order."""
    kept = list(result)
    if summed is None:
        summed = dict.fromkeys(one for _, labels in operands for one in labels if one not in kept)
    return _reduction("any" if dtype.kind == "b" else "sum", operands, kept, list(summed), dtype)


def _reduction(
    reducer: str,
    operands: Sequence[tuple[Tensor, Labels]],
    kept: Sequence[Hashable],
    summed: Sequence[Hashable],
    dtype: DType,
) -> Tensor:
    """Floats accumulate in 32 bits at least. The rounding that follows is a tensor of its own."""
    inputs = tuple(x for x, _ in operands)
    extents: dict[Hashable, Expr] = {}
    needs = []
    for x, labels in operands:
        for label, extent in zip(labels, x.shape, strict=True):
            if extents.get(label, 1) == 1:
                extents[label] = extent
            elif extent not in (1, extents[label]):
                needs.append(op("==", extent, extents[label]))
    shape, over = (tuple(extents[label] for label in labels) for labels in (kept, summed))
    at = dict(zip([*kept, *summed], [*generic(shape), *generic(over, "k")], strict=True))
    accesses = tuple(tuple(at[label] for label in labels) for _, labels in operands)
    accumulator = dtype
    if dtype.is_float:
        accumulator = f64 if f64 in (dtype, *(x.dtype for x in inputs)) else f32
    total = Reduction(shape, accumulator, inputs, reducer, over, accesses, needs=tuple(needs))
    return converted(total, dtype)
