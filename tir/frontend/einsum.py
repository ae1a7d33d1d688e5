"""NumPy's einsum notation."""

import collections
import unicodedata

from tir.errors import ProgramError
from tir.frontend.operators.products import Labels, checked_types, product_program
from tir.ir.dtypes import DType
from tir.ir.expr import Expr
from tir.ir.layouts import BufferType
from tir.ir.program import Program


def einsum(spec: str, *types: BufferType, out_dtype: DType | None = None) -> Program:
    """The program for `numpy.einsum(spec, ...)` on operands of these types.

    Its arguments are the operands, then the result.

    Operands are cast to the accumulator's type, which is `out_dtype`, or f32 for a 16-bit float,
    before they are multiplied. Three or more are multiplied in pairs, in the order that opt_einsum
    finds.
    """
    if not isinstance(spec, str):
        raise ProgramError(f'einsum takes text such as "ik,kj->ij", not a {type(spec).__name__}')
    operands = checked_types(types)
    left, arrow, right = "".join(spec.split()).partition("->")
    if len(terms := left.split(",")) != len(operands):
        raise ProgramError(
            f"{spec!r} has {len(terms)} operands, but {len(operands)} types were given"
        )
    spread = max(
        len(of.shape) - len(term.replace("...", "")) if "..." in term else 0
        for term, of in zip(terms, operands, strict=True)
    )
    batch = tuple(f"b{at}" for at in range(spread))
    inputs = [
        _labels(term, batch, len(of.shape), f"operand {at}")
        for at, (term, of) in enumerate(zip(terms, operands, strict=True))
    ]
    extents = _extents(inputs, operands)
    if not arrow:
        counts = collections.Counter(left.replace("...", "").replace(",", ""))
        right = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    if batch and "..." not in right:
        raise ProgramError(
            f"the operands of {spec!r} have dimensions under `...`, but its result has no `...`"
        )
    output = _labels(
        right, batch, len(right.replace("...", "")) + spread * ("..." in right), "the result"
    )
    for at, label in enumerate(output):
        if label not in extents or label in output[:at]:
            raise ProgramError(
                f"the result's subscript {label} is"
                f" {'repeated' if label in extents else 'in no operand'}"
            )
    return product_program("einsum", operands, inputs, output, extents, out_dtype)


def _labels(term: str, batch: Labels, rank: int, whose: str) -> Labels:
    """An ellipsis stands for the last of the batch's labels, as broadcasting lines dimensions up
    from the right.
    """
    before, ellipsis, after = term.partition("...")
    for letter in before + after:
        if letter in ".->,":
            raise ProgramError(f"the subscripts of {whose}, {term!r}, have a stray {letter!r}")
        if letter.isascii() and not letter.isalpha():
            raise ProgramError(f"the subscripts of {whose} must be letters, not {letter!r}")
    if (count := rank - len(before + after)) < 0 or (count and not ellipsis):
        raise ProgramError(f"{whose} has {rank} dimensions, but its subscripts are {term!r}")
    return (*map(_loop_name, before), *batch[len(batch) - count :], *map(_loop_name, after))


def _loop_name(letter: str) -> str:
    return (
        letter
        if letter.isidentifier() and unicodedata.normalize("NFKC", letter) == letter
        else f"u{ord(letter)}"
    )


def _extents(inputs: list[Labels], operands: list[BufferType]) -> dict[str, Expr]:
    extents: dict[str, Expr] = {}
    for at, (labels, of) in enumerate(zip(inputs, operands, strict=True)):
        own: dict[str, Expr] = {}
        for label, extent in zip(labels, of.shape, strict=True):
            what = (
                f"subscript {label}"
                if not label.startswith("b") or label == "b"
                else "a dimension under `...`"
            )
            if own.setdefault(label, extent) != extent:
                raise ProgramError(
                    f"the diagonal {label} of operand {at} has the extents {own[label]} and"
                    f" {extent}"
                )
            if extents.get(label, 1) == 1:
                extents[label] = extent
            elif extent not in (1, extents[label]):
                raise ProgramError(
                    f"{what} has the extent {extent} in operand {at}, but {extents[label]} in an"
                    " earlier one"
                )
    return extents
