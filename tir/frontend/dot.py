"""XLA's and JAX's general dot product."""

import operator
from collections.abc import Sequence

from tir.errors import ProgramError
from tir.frontend.operators.einsums import checked_types, product_program
from tir.ir.dtypes import DType
from tir.ir.layouts import BufferType
from tir.ir.program import Program

Pair = tuple[Sequence[int], Sequence[int]]  # dimensions of the left operand, and of the right


def dot_general(
    lhs: BufferType,
    rhs: BufferType,
    dimension_numbers: tuple[Pair, Pair],
    *,
    out_dtype: DType | None = None,
) -> Program:
    """The program for `jax.lax.dot_general`.

    `dimension_numbers` is `((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))`.
    The result's dimensions are the batch, then the left operand's others, then the right one's.
    """
    types = checked_types([lhs, rhs])
    try:
        contracting, batch = map(_as_integers, dimension_numbers)
    except (TypeError, ValueError):
        raise ProgramError(
            f"dimension_numbers is written (([1], [0]), ([], [])), not {dimension_numbers!r}"
        ) from None
    _check_dimensions("lhs", lhs, [*contracting[0], *batch[0]])
    _check_dimensions("rhs", rhs, [*contracting[1], *batch[1]])
    _check_extents("contracting", lhs, rhs, contracting)
    _check_extents("batch", lhs, rhs, batch)

    left = _labels(lhs, "i", contracting[0], batch[0])
    right = _labels(rhs, "j", contracting[1], batch[1])
    extents = dict(zip((*left, *right), (*lhs.shape, *rhs.shape), strict=True))
    batch_labels = [left[dimension] for dimension in batch[0]]
    free_labels = [label for label in extents if label not in left or label not in right]
    output = (*batch_labels, *free_labels)
    return product_program("dot_general", types, [left, right], output, extents, out_dtype)


def _as_integers(pair: Pair) -> Pair:
    left, right = pair
    return list(map(operator.index, left)), list(map(operator.index, right))


def _check_dimensions(side: str, of: BufferType, dimensions: Sequence[int]) -> None:
    rank = len(of.shape)
    for at, dimension in enumerate(dimensions):
        if not 0 <= dimension < rank:
            raise ProgramError(f"{side} has no dimension {dimension}: its rank is {rank}")
        if dimension in dimensions[:at]:
            raise ProgramError(f"dimension {dimension} of {side} is named twice")


def _check_extents(kind: str, lhs: BufferType, rhs: BufferType, pair: Pair) -> None:
    lefts, rights = pair
    if len(lefts) != len(rights):
        raise ProgramError(f"lhs has {len(lefts)} {kind} dimensions, but rhs has {len(rights)}")
    for left, right in zip(lefts, rights, strict=True):
        if lhs.shape[left] != rhs.shape[right]:
            raise ProgramError(
                f"{kind} dimension {left} of lhs is {lhs.shape[left]}, but dimension {right} of"
                f" rhs is {rhs.shape[right]}"
            )


def _labels(
    of: BufferType, stem: str, contracting: Sequence[int], batch: Sequence[int]
) -> tuple[str, ...]:
    """Both operands call contracting dimensions k0, k1... and those of the batch b0, b1..."""
    labels = [f"{stem}{dimension}" for dimension in range(len(of.shape))]
    for at, dimension in enumerate(contracting):
        labels[dimension] = f"k{at}"
    for at, dimension in enumerate(batch):
        labels[dimension] = f"b{at}"
    return tuple(labels)
