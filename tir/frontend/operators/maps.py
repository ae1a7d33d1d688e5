"""Operators that compute or choose each element of their result on its own."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tir.frontend.operators import elements
from tir.frontend.operators.extents import is_below, normal
from tir.frontend.operators.graph import Constant, Elementwise, Formula, Selection, Tensor
from tir.frontend.operators.indices import (
    Indices,
    LazyArray,
    Shape,
    broadcast,
    extents_of,
    generic,
    ranges_of,
    replaced,
)
from tir.ir.arith import in_range, is_affine, simplify
from tir.ir.dtypes import DType, i64, index
from tir.ir.expr import Expr, Load, Scalar, all_of, cast, op, select
from tir.ir.program import Buffer
from tir.ir.tree import touched

MOST_CHOICES = 16  # operands that one expression chooses between; it tests them one by one


class Padding(NamedTuple):
    """Of one axis. A negative border cuts elements off."""

    low: Expr = 0
    high: Expr = 0
    gap: int = 0  # between neighbouring elements


def argument(param: Buffer | Scalar) -> Tensor:
    if isinstance(param, Scalar):
        return Formula((), param.dtype, (), param, name=param.name)
    element = param[tuple(generic(param.shape))]
    return Formula(param.shape, param.dtype, (), element, name=param.name)


def constant(array: np.ndarray[Any, Any], dtype: DType) -> Tensor:
    return Constant(array.shape, dtype, (), array, name="constant")


def full(shape: Sequence[Expr], value: object, dtype: DType) -> Tensor:
    return Formula(tuple(shape), dtype, (), elements.literal(value, dtype))


def of_indices(shape: Sequence[Expr], dtype: DType, value: Callable[[Indices], Expr]) -> Tensor:
    """The tensor whose elements are a function of their indices, or of the sizes."""
    return Formula(tuple(shape), dtype, (), elements.convert(value(generic(shape)), dtype))


def iota(shape: Sequence[Expr], axis: int, dtype: DType = i64) -> Tensor:
    return of_indices(shape, dtype, lambda at: at[axis])


def common_shape(tensors: Iterable[Tensor]) -> tuple[Shape, tuple[Expr, ...]]:
    """The shape to which NumPy's rules stretch some tensors, and what that needs of the sizes."""
    shape: list[Expr] = []
    needs: list[Expr] = []
    for extents in itertools.zip_longest(*(x.shape[::-1] for x in tensors), fillvalue=1):
        first, *others = dict.fromkeys(extent for extent in extents if extent != 1) or [1]
        shape.insert(0, first)
        needs += [op("==", first, other) for other in others]
    return tuple(shape), tuple(needs)


def elementwise(function: Callable[..., Expr], dtype: DType, *inputs: Tensor) -> Tensor:
    """The function is tried at once, so that a refusal comes while its cause is known."""
    function(*(Load(f"operand.{at}", (), x.dtype) for at, x in enumerate(inputs)))
    shape, needs = common_shape(inputs)
    return Elementwise(shape, dtype, inputs, function, needs=needs)


def operated(name: str, dtype: DType, *inputs: Tensor) -> Tensor:
    """One of the language's operators, for each element."""
    return elementwise(functools.partial(elements.operate, name), dtype, *inputs)


def converted(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype is dtype:
        return x
    return Elementwise(x.shape, dtype, (x,), lambda one: elements.convert(one, dtype), name="cast")


def where(test: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    def function(is_true: Expr, if_false: Expr, if_true: Expr) -> Expr:
        return elements.choose(is_true, if_true, if_false)

    return elementwise(function, then.dtype, test, otherwise, then)


def _groups(tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    return [tensors[at : at + MOST_CHOICES] for at in range(0, len(tensors), MOST_CHOICES)]


def chosen(which: Tensor, cases: Sequence[Tensor], first: int = 0, step: int = 1) -> Tensor:
    """Case n where `which` is `first + n * step` or more. Many cases make a tree."""
    if len(cases) > MOST_CHOICES:
        span = step * MOST_CHOICES
        groups = enumerate(_groups(cases))
        branches = [chosen(which, group, first + at * span, step) for at, group in groups]
        return chosen(which, branches, first, span)

    def function(selector: Expr, result: Expr, *later: Expr) -> Expr:
        for at, case in enumerate(later, 1):
            result = elements.choose(op(">=", selector, first + at * step), case, result)
        return result

    return elementwise(function, cases[0].dtype, which, *cases)


def concatenated(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Many parts make a tree, whose branches can be stored."""
    if len(parts) > MOST_CHOICES:
        return concatenated([concatenated(group, axis) for group in _groups(parts)], axis)
    starts = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))

    def choice(inputs: Sequence[LazyArray], at: Indices) -> Expr:
        # It is built from the last part back to the first.
        result: Expr | None = None
        for number in reversed(range(len(parts))):
            if parts[number].shape[axis] != 0:
                value = inputs[number][replaced(at, axis, at[axis] - starts[number])]
                is_inside = op("<", at[axis], starts[number + 1])
                result = value if result is None else select(is_inside, value, result)
        assert result is not None
        return result

    shape = replaced(parts[0].shape, axis, starts[-1])
    pairs = (zip(shape, replaced(part.shape, axis, shape[axis]), strict=True) for part in parts)
    needs = tuple(op("==", a, b) for pair in pairs for a, b in pair if a != b)
    return Selection(shape, parts[0].dtype, tuple(parts), choice, needs=needs)


def padded(x: Tensor, paddings: Sequence[Padding], fill: Tensor) -> Tensor:
    if all(padding == Padding() for padding in paddings):
        return x
    axes = list(zip(x.shape, paddings, strict=True))

    def choice(inputs: Sequence[LazyArray], at: Indices) -> Expr:
        tests: list[Expr] = []
        inner = []
        for position, (extent, (low, high, gap)) in zip(at, axes, strict=True):
            if (low, high, gap) != Padding():
                tests += in_range(position, low, low + extent * (gap + 1))
                tests.append(op("==", (position - low) % (gap + 1), 0))
            inner.append((position - low) // (gap + 1))
        return select(all_of(tests), inputs[0][inner], inputs[1][()])

    shape = [
        low + high + (extent + (extent - 1) * gap if extent != 0 else 0)
        for extent, (low, high, gap) in axes
    ]
    return Selection(tuple(shape), x.dtype, (x, fill), choice)


def gathered(x: Tensor, positions: Sequence[Tensor]) -> Tensor:
    """`x[positions]` as in NumPy, with a tensor for each axis. They must be in bounds."""

    def choice(inputs: Sequence[LazyArray], at: Indices) -> Expr:
        indices = indices_from(positions, inputs[1:], at)
        value = inputs[0][indices]
        return elements.choose(ignored(indices, value), value, elements.literal(0, x.dtype))

    shape, needs = common_shape(positions)
    return Selection(shape, x.dtype, (x, *positions), choice, needs=needs)


def indices_from(positions: Sequence[Tensor], arrays: Sequence[LazyArray], at: Indices) -> Indices:
    pairs = zip(positions, arrays, strict=True)
    return [cast(array[broadcast(at, tensor.shape)], index) for tensor, array in pairs]


def ignored(indices: Indices, element: Expr) -> Expr:
    """A test that always holds, and reads those of the indices that an element does not.

    An axis of extent 1, or a broadcast one, ignores its index. That must be `checked` all the same.
    """
    unread = [position for position in indices if touched(position) - touched(element)]
    return all_of(op(">=", position, 0) for position in unread)


def checked(x: Tensor, is_valid: Callable[[Expr], Expr], fault: str) -> Tensor:
    """`x`, but the kernel fails if an element is not valid.

    A program can fail in just one way, so such an element is read from outside a table of zeros.
    The error names that table, which is called `fault`.
    """
    table = Constant((2,), i64, (), np.zeros(2, np.int64), is_table=True, name=fault)

    def choice(inputs: Sequence[LazyArray], at: Indices) -> Expr:
        values, zeros = inputs
        test = simplify(is_valid(values[at]), ranges_of(x.shape))
        outside = zeros[[cast(zeros[[0]], index) + 2]]
        return elements.choose(test, values[at], cast(outside, x.dtype))

    return Selection(x.shape, x.dtype, (x, table), choice, is_dear=True)


def in_bounds(positions: Tensor, extent: Expr, fault: str) -> Tensor:
    """`checked` positions on an axis."""

    def is_inside(position: Expr) -> Expr:
        is_plain = is_affine(position) and not isinstance(position, int)
        if is_plain and is_below(position, normal(extent), extents_of(positions.shape)):
            return all_of([])
        return all_of(in_range(position, 0, extent))

    return checked(positions, is_inside, fault)
