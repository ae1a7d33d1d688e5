"""A product of operands, summed over the labels that the result lacks, as a program."""

import functools
import operator
from collections.abc import Mapping, Sequence
from contextlib import contextmanager

from tir.errors import ProgramError
from tir.frontend.operators.sums import Sum, loops, write_long_sum
from tir.ir.dtypes import DType, boolean, f32, promote
from tir.ir.expr import Expr, Size, Var, cast
from tir.ir.layouts import BufferType
from tir.ir.program import Buffer, Program
from tir.ir.traversal import find
from tir.ir.tree import claim
from tir.text import reductions
from tir.text.draft import Draft

Labels = tuple[str, ...]
Operand = tuple[Buffer, Labels]
ASSUMED_EXTENT = 1024  # of a symbolic size, when the order of the products is chosen


def checked_types(types: Sequence[object]) -> list[BufferType]:
    for at, one in enumerate(types):
        if not isinstance(one, BufferType):
            raise ProgramError(
                f"operand {at} needs a type such as f32[M, K], not a {type(one).__name__}; for"
                " arrays, see jit"
            )
    return [one for one in types if isinstance(one, BufferType)]


def product_program(
    name: str,
    types: Sequence[BufferType],
    inputs: Sequence[Labels],
    output: Labels,
    extents: Mapping[str, Expr],
    out_dtype: DType | None,
) -> Program:
    """A dimension of size 1 whose label has another extent is broadcast."""
    if out_dtype is not None and (not isinstance(out_dtype, DType) or out_dtype.weak):
        raise ProgramError(f"out_dtype must be a type such as tir.f32, not {out_dtype!r}")
    dtype = out_dtype or functools.reduce(promote, (one.dtype for one in types))
    accumulator, draft = f32 if dtype.is_half else dtype, Draft(name)
    taken = {str(size) for one in types for size in find(one.shape, Size)}
    names = [
        claim("ABCDEFGH"[at] if len(types) <= 8 else f"A{at}", taken) for at in range(len(types))
    ]
    buffers = [
        draft.arg(own, of)
        for own, of in zip(
            [*names, claim("Out", taken)],
            [*types, dtype[tuple(extents[one] for one in output)]],
            strict=True,
        )
    ]
    *given, result = (buffer for buffer in buffers if isinstance(buffer, Buffer))
    operands = list(zip(given, inputs, strict=True))
    for positions in _order(inputs, output, extents)[:-1]:
        factors, operands = (
            [operands[at] for at in positions],
            [one for at, one in enumerate(operands) if at not in positions],
        )
        needed = {*output, *(label for _, labels in operands for label in labels)}
        kept = tuple(label for label in _labels(factors) if label in needed)
        operands.append(
            (draft.alloc("T", accumulator[tuple(extents[label] for label in kept)]), kept)
        )
        _multiply(draft, operands[-1], factors, extents, accumulator)
    _multiply(draft, (result, output), operands, extents, accumulator)
    return draft.finish()


def _order(
    inputs: Sequence[Labels], output: Labels, extents: Mapping[str, Expr]
) -> list[tuple[int, ...]]:
    """Which operands to multiply at each step; their product joins the end of the list."""
    if len(inputs) < 3:
        return [tuple(range(len(inputs)))]
    import opt_einsum

    symbols = {label: opt_einsum.get_symbol(at) for at, label in enumerate(extents)}
    spelled = ["".join(symbols[label] for label in labels) for labels in (*inputs, output)]
    shapes = [
        tuple(
            max(n, 1) if isinstance(n := extents[label], int) else ASSUMED_EXTENT
            for label in labels
        )
        for labels in inputs
    ]
    return [
        tuple(sorted(step))
        for step in opt_einsum.contract_path(
            f"{','.join(spelled[:-1])}->{spelled[-1]}", *shapes, shapes=True
        )[0]
    ]


def _labels(factors: Sequence[Operand]) -> Labels:
    return tuple(dict.fromkeys(label for _, labels in factors for label in labels))


def _multiply(
    draft: Draft,
    result: Operand,
    factors: Sequence[Operand],
    extents: Mapping[str, Expr],
    accumulator: DType,
) -> None:
    def term(at: Mapping[str, Var]) -> Expr:
        loads = [
            buffer[
                tuple(
                    at[label] if n == extents[label] else 0
                    for label, n in zip(labels, buffer.shape, strict=True)
                )
            ]
            for buffer, labels in factors
        ]
        return functools.reduce(operator.mul, (cast(load, accumulator) for load in loads))

    buffer, kept = result
    outer = {label: extents[label] for label in kept}
    summed = {label: extents[label] for label in _labels(factors) if label not in kept}
    whole = Sum(
        buffer[tuple(map(Var, kept))], term({label: Var(label) for label in extents}), outer, summed
    )
    if whole.is_long():
        write_long_sum(draft, whole)
        return
    with loops(draft, outer) as at:

        @contextmanager
        def terms(inner: Draft) -> reductions.Opened:
            with loops(inner, summed) as own:
                yield term(at | own), 0

        target = buffer[tuple(at.values())]
        if summed:
            reductions.assign(
                draft, target, "any" if accumulator is boolean else "sum", terms, None
            )
        else:
            draft.add(None, target, term(at))
