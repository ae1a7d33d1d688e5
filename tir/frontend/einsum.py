"""NumPy's einsum notation."""

import collections
import unicodedata

from tir.errors import ProgramError
from tir.frontend.operators.einsums import Labels, checked_types, product_program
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
    terms = left.split(",")
    if len(terms) != len(operands):
        raise ProgramError(
            f"{spec!r} has {len(terms)} operands, but {len(operands)} types were given"
        )

    ranks = [len(of.shape) for of in operands]
    batch_rank = max(map(_rank_of_ellipsis, terms, ranks))
    batch = tuple(f"b{at}" for at in range(batch_rank))
    inputs = [_labels(term, batch, ranks[at], f"operand {at}") for at, term in enumerate(terms)]
    extents = _extents(inputs, operands, batch)

    if not arrow:
        right = _implicit_result(terms)
    if batch and "..." not in right:
        raise ProgramError(
            f"the operands of {spec!r} have dimensions under `...`, but its result has no `...`"
        )
    output = _labels(right, batch, len(_letters(right)) + len(batch), "the result")
    for at, label in enumerate(output):
        if label not in extents:
            raise ProgramError(f"the result's subscript {label} is in no operand")
        if label in output[:at]:
            raise ProgramError(f"the result's subscript {label} is repeated")
    return product_program("einsum", operands, inputs, output, extents, out_dtype)


def _letters(term: str) -> str:
    return term.replace("...", "")


def _rank_of_ellipsis(term: str, rank: int) -> int:
    return rank - len(_letters(term)) if "..." in term else 0


def _implicit_result(terms: list[str]) -> str:
    """With no `->`, the result has the batch, and then the letters that occur once, sorted."""
    counts = collections.Counter("".join(map(_letters, terms)))
    return "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))


def _labels(term: str, batch: Labels, rank: int, whose: str) -> Labels:
    """An ellipsis takes the last labels of the batch, as broadcasting aligns from the right."""
    before, ellipsis, after = term.partition("...")
    for letter in before + after:
        if letter in ".->,":
            raise ProgramError(f"the subscripts of {whose}, {term!r}, have a stray {letter!r}")
        if letter.isascii() and not letter.isalpha():
            raise ProgramError(f"the subscripts of {whose} must be letters, not {letter!r}")
    unnamed = rank - len(before + after)
    if unnamed < 0 or (unnamed and not ellipsis):
        raise ProgramError(f"{whose} has {rank} dimensions, but its subscripts are {term!r}")
    own_batch = batch[len(batch) - unnamed :]
    return (*map(_loop_name, before), *own_batch, *map(_loop_name, after))


def _loop_name(letter: str) -> str:
    """A subscript may be a sign that Python does not allow in a name, or would rewrite."""
    is_allowed = letter.isidentifier() and unicodedata.normalize("NFKC", letter) == letter
    return letter if is_allowed else f"u{ord(letter)}"


def _extents(inputs: list[Labels], operands: list[BufferType], batch: Labels) -> dict[str, Expr]:
    """The extent of each label. Operands must agree on it, but that 1 is broadcast."""
    extents: dict[str, Expr] = {}
    for at, (labels, of) in enumerate(zip(inputs, operands, strict=True)):
        own: dict[str, Expr] = {}
        for label, extent in zip(labels, of.shape, strict=True):
            if own.setdefault(label, extent) != extent:
                raise ProgramError(
                    f"the diagonal {label} of operand {at} has the extents {own[label]} and"
                    f" {extent}"
                )
            if extents.get(label, 1) == 1:
                extents[label] = extent
            elif extent not in (1, extents[label]):
                what = "a dimension under `...`" if label in batch else f"subscript {label}"
                raise ProgramError(
                    f"{what} has the extent {extent} in operand {at}, but {extents[label]} in an"
                    " earlier one"
                )
    return extents
