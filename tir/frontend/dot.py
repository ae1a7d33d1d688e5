"""XLA's and JAX's general dot product."""

import operator
from collections.abc import Sequence

from tir.errors import ProgramError
from tir.frontend.operators.products import checked_types, product_program
from tir.ir.dtypes import DType
from tir.ir.layouts import BufferType
from tir.ir.program import Program

Pair = tuple[Sequence[int], Sequence[int]]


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
        (a, b), (c, d) = (
            [[operator.index(one) for one in side] for side in pair] for pair in dimension_numbers
        )
    except (TypeError, ValueError):
        raise ProgramError(
            f"dimension_numbers is written (([1], [0]), ([], [])), not {dimension_numbers!r}"
        ) from None
    labels = [
        [f"{stem}{at}" for at in range(len(of.shape))] for stem, of in zip("ij", types, strict=True)
    ]
    for side, of, used in (("lhs", lhs, a + c), ("rhs", rhs, b + d)):
        for at, dimension in enumerate(used):
            if not 0 <= dimension < len(of.shape):
                raise ProgramError(
                    f"{side} has no dimension {dimension}: its rank is {len(of.shape)}"
                )
            if dimension in used[:at]:
                raise ProgramError(f"dimension {dimension} of {side} is named twice")
    for kind, stem, left, right in (("contracting", "k", a, b), ("batch", "b", c, d)):
        if len(left) != len(right):
            raise ProgramError(f"lhs has {len(left)} {kind} dimensions, but rhs has {len(right)}")
        for at, (one, other) in enumerate(zip(left, right, strict=True)):
            if lhs.shape[one] != rhs.shape[other]:
                raise ProgramError(
                    f"{kind} dimension {one} of lhs is {lhs.shape[one]}, but dimension {other} of"
                    f" rhs is {rhs.shape[other]}"
                )
            labels[0][one] = labels[1][other] = f"{stem}{at}"
    extents = {
        label: extent
        for own, of in zip(labels, types, strict=True)
        for label, extent in zip(own, of.shape, strict=True)
    }
    output = (
        *(f"b{at}" for at in range(len(c))),
        *(label for label in extents if label[0] in "ij"),
    )
    return product_program(
        "dot_general", types, list(map(tuple, labels)), output, extents, out_dtype
    )
