"""JAX's primitives that take positions from data."""

from collections.abc import Sequence

from tir.errors import ProgramError
from tir.frontend.jax.values import Equation, shape_of
from tir.frontend.operators.elements import literal, operate
from tir.frontend.operators.graph import Selection, Tensor, Update, Write
from tir.frontend.operators.indices import Indices, LazyArray, Shape
from tir.frontend.operators.maps import elementwise
from tir.frontend.operators.updates import Combine, combiner, overwrite, with_part
from tir.ir.dtypes import i64, index, u64
from tir.ir.expr import TRUE, Expr, all_of, cast, dtype_of, op, select

SCATTERS: dict[str, Combine] = {
    "scatter": overwrite,
    "scatter-add": combiner("sum"),
    "scatter-sub": lambda old, new: operate("-", old, new),
    "scatter-mul": combiner("prod"),
    "scatter-min": combiner("min"),
    "scatter-max": combiner("max"),
}


def _clamped(start: Expr, last: Expr) -> Expr:
    """XLA moves a window that would leave its array back inside."""
    if last == 0:
        return 0
    if dtype_of(start) is u64:  # as an index, a large one would be negative
        start = op("minimum", start, last)
    return op("minimum", op("maximum", cast(start, index), 0), last)


def _fitting(window: Shape, whole: Shape) -> tuple[Expr, ...]:
    return tuple(op("<=", part, extent) for part, extent in zip(window, whole, strict=True))


def dynamic_slice(equation: Equation, x: Tensor, *starts: Tensor) -> Tensor:
    def choice(inputs: Sequence[LazyArray], at: Indices) -> Expr:
        axes = zip(inputs[1:], x.shape, equation.shape, at, strict=True)
        return inputs[0][[_clamped(start[()], a - b) + offset for start, a, b, offset in axes]]

    needs = _fitting(equation.shape, x.shape)
    return Selection(equation.shape, x.dtype, (x, *starts), choice, needs=needs)


def dynamic_update_slice(equation: Equation, x: Tensor, part: Tensor, *starts: Tensor) -> Tensor:
    def corner(start: Tensor, last: Expr) -> Tensor:
        return elementwise(lambda one: _clamped(one, last), i64, start)

    axes = zip(starts, x.shape, part.shape, strict=True)
    result = with_part(x, part, [corner(start, whole - own) for start, whole, own in axes])
    result.needs = _fitting(part.shape, x.shape)
    return result


class _Windows:
    """XLA's gathers and scatters: each index of a batch picks a window of the operand."""

    def __init__(self, equation: Equation, operand: Shape) -> None:
        self.mode = equation.params["mode"].name
        if self.mode not in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS"):
            raise ProgramError(
                f"the JAX primitive {equation.name} is not supported in the mode {self.mode}"
            )
        # Both kinds of dimension numbers have these fields, in this order, under other names.
        self.window_axes, unit_axes, self.started_axes, batched_axes, batch_axes = equation.params[
            "dimension_numbers"
        ]
        self.batching = list(zip(batched_axes, batch_axes, strict=True))
        self.lacking = (*unit_axes, *batched_axes)  # a window is one wide there, and has no axis
        self.operand = operand

    def along_operand(self, entries: Indices, missing: Expr) -> list[Expr]:
        """The entries of the window's axes, each at its axis of the operand."""
        own = (entries[axis] for axis in self.window_axes)
        return [missing if axis in self.lacking else next(own) for axis in range(len(self.operand))]

    def element(self, starts: LazyArray, sizes: Indices, at: Indices) -> tuple[Indices, Expr]:
        """An element's indices in the operand, and whether its window was in bounds."""
        batch = [position for axis, position in enumerate(at) if axis not in self.window_axes]
        inner = self.along_operand(at, 0)
        for axis, batch_axis in self.batching:
            inner[axis] = batch[batch_axis]
        in_bounds = []
        for component, axis in enumerate(self.started_axes):
            start, last = starts[[*batch, component]], self.operand[axis] - sizes[axis]
            in_bounds += [op(">=", start, 0), op("<=", start, last)]
            inner[axis] = _clamped(start, last) + inner[axis]
        return inner, all_of(in_bounds)


def gather(equation: Equation, x: Tensor, starts: Tensor) -> Tensor:
    windows, sizes = _Windows(equation, x.shape), shape_of(equation.params["slice_sizes"])

    def choice(inputs: Sequence[LazyArray], at: Indices) -> Expr:
        inner, is_inside = windows.element(inputs[1], sizes, at)
        if windows.mode != "FILL_OR_DROP":
            return inputs[0][inner]
        return select(is_inside, inputs[0][inner], literal(equation.params["fill_value"], x.dtype))

    return Selection(equation.shape, x.dtype, (x, starts), choice, needs=_fitting(sizes, x.shape))


def scatter(equation: Equation, x: Tensor, starts: Tensor, values: Tensor) -> Tensor:
    if equation.name == "scatter" and equation.params["update_jaxpr"] is not None:
        raise ProgramError("the JAX primitive scatter is not supported with a function of its own")
    windows, combine = _Windows(equation, x.shape), SCATTERS[equation.name]
    sizes = tuple(windows.along_operand(values.shape, 1))

    def write(inputs: Sequence[LazyArray], at: Indices) -> Write:
        inner, is_inside = windows.element(inputs[1], sizes, at)
        value = combine(inputs[0][inner], inputs[2][at])
        return Write(inner, value, TRUE if windows.mode == "CLIP" else is_inside)

    inputs, needs = (x, starts, values), _fitting(sizes, x.shape)
    return Update(x.shape, x.dtype, inputs, values.shape, write, needs=needs)
