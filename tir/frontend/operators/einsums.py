"""A product of operands, summed over the labels that the result lacks, as a program."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tir.errors import ProgramError
from tir.frontend.operators.nests import Extents, write_reduction, write_store
from tir.frontend.operators.sums import Sum, write_long_sum
from tir.ir.dtypes import DType, boolean, f32, promote
from tir.ir.expr import Expr, Load, Var, cast
from tir.ir.layouts import BufferType
from tir.ir.program import Buffer, Program
from tir.ir.traversal import size_names
from tir.text.draft import Draft
from tir.text.names import Names

Labels = tuple[str, ...]  # one for each dimension; each becomes the name of a loop
ASSUMED_EXTENT = 1024  # of a symbolic size, when the order of the products is chosen
LETTERS = "ABCDEFGH"  # name the operands, unless there are more


class _Labelled(NamedTuple):
    buffer: Buffer
    labels: Labels

    def element(self, extents: Extents) -> Load:
        """A dimension of extent 1 whose label has another extent is broadcast."""
        dimensions = zip(self.labels, self.buffer.shape, strict=True)
        indices = [Var(label) if extent == extents[label] else 0 for label, extent in dimensions]
        return self.buffer[tuple(indices)]


def checked_types(types: Sequence[object]) -> list[BufferType]:
    checked = []
    for position, of in enumerate(types):
        if not isinstance(of, BufferType):
            raise ProgramError(
                f"operand {position} needs a type such as f32[M, K], not a {type(of).__name__}; for"
                " arrays, see jit"
            )
        checked.append(of)
    return checked


def product_program(
    name: str,
    types: Sequence[BufferType],
    inputs: Sequence[Labels],
    output: Labels,
    extents: Extents,
    out_dtype: DType | None,
) -> Program:
    """`inputs` has the labels of each operand, `output` those of the result."""
    if out_dtype is not None and (not isinstance(out_dtype, DType) or out_dtype.weak):
        raise ProgramError(f"out_dtype must be a type such as tir.f32, not {out_dtype!r}")
    dtype = out_dtype or functools.reduce(promote, (of.dtype for of in types))
    accumulator = f32 if dtype.is_half else dtype

    def shape_of(labels: Labels) -> tuple[Expr, ...]:
        return tuple(extents[label] for label in labels)

    draft = Draft(name)
    *buffers, result = _add_arguments(draft, types, dtype[shape_of(output)])
    operands = list(map(_Labelled, buffers, inputs))
    for positions in _order(inputs, output, extents)[:-1]:
        factors = [operands[at] for at in positions]
        operands = [operand for at, operand in enumerate(operands) if at not in positions]
        still_needed = {*output, *_labels_of(operands)}
        kept = tuple(label for label in _labels_of(factors) if label in still_needed)
        product = _Labelled(draft.alloc("T", accumulator[shape_of(kept)]), kept)
        _write_product(draft, product, factors, extents, accumulator)
        operands.append(product)
    _write_product(draft, _Labelled(result, output), operands, extents, accumulator)
    return draft.finish()


def _add_arguments(
    draft: Draft, operands: Sequence[BufferType], result: BufferType
) -> list[Buffer]:
    count = len(operands)
    stems = list(LETTERS[:count]) if count <= len(LETTERS) else [f"A{at}" for at in range(count)]
    names = Names(size_names([of.shape for of in operands]))
    buffers = []
    for stem, of in zip([*stems, "Out"], [*operands, result], strict=True):
        buffers.append(draft.arg(names.claim(stem), of))
    return buffers


def _order(inputs: Sequence[Labels], output: Labels, extents: Extents) -> list[tuple[int, ...]]:
    """Which operands to multiply at each step. Their product joins the end of the list."""
    if len(inputs) < 3:
        return [tuple(range(len(inputs)))]
    import opt_einsum  # slow to load, and seldom needed

    symbols = {label: opt_einsum.get_symbol(at) for at, label in enumerate(extents)}

    def spelled(labels: Labels) -> str:
        return "".join(symbols[label] for label in labels)

    def estimate(label: str) -> int:
        extent = extents[label]
        return max(extent, 1) if isinstance(extent, int) else ASSUMED_EXTENT

    spec = f"{','.join(map(spelled, inputs))}->{spelled(output)}"
    shapes = [tuple(map(estimate, labels)) for labels in inputs]
    steps, _ = opt_einsum.contract_path(spec, *shapes, shapes=True)
    return [tuple(sorted(step)) for step in steps]


def _labels_of(operands: Iterable[_Labelled]) -> Labels:
    return tuple(dict.fromkeys(label for operand in operands for label in operand.labels))


def _write_product(
    draft: Draft,
    result: _Labelled,
    factors: Sequence[_Labelled],
    extents: Extents,
    accumulator: DType,
) -> None:
    target = result.element(extents)
    elements = [cast(factor.element(extents), accumulator) for factor in factors]
    term = functools.reduce(operator.mul, elements)
    outer = {label: extents[label] for label in result.labels}
    summed = {label: extents[label] for label in _labels_of(factors) if label not in outer}
    whole = Sum(target, term, outer, summed)
    if whole.is_long():
        write_long_sum(draft, whole)
    elif summed:
        reducer = "any" if accumulator is boolean else "sum"
        write_reduction(draft, target, reducer, term, outer, summed)
    else:
        write_store(draft, target, term, outer)
