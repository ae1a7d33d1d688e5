"""JAX's reductions, products and primitives on windows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tir.errors import ProgramError
from tir.frontend.jax.values import Equation, shape_of
from tir.frontend.operators import maps, views
from tir.frontend.operators.elements import log_add_exp
from tir.frontend.operators.graph import Tensor
from tir.frontend.operators.indices import Shape
from tir.frontend.operators.reductions import product, reduced
from tir.frontend.operators.updates import combiner, cumulative, scanned, scattered
from tir.frontend.operators.windows import Window, best_places, convolution, pooled

REDUCERS = {
    "reduce_sum": "sum",
    "reduce_prod": "prod",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "any",
    "reduce_and": "all",
    "argmax": "argmax",
    "argmin": "argmin",
}
RUNNING = {"cumsum": "sum", "cumprod": "prod", "cummax": "max", "cummin": "min"}
SELECTING = {"ge": "max", "le": "min"}  # by the comparison that picks an element of a window


def _reduce(equation: Equation, x: Tensor) -> Tensor:
    if equation.name in ("reduce_and", "reduce_or") and x.dtype.kind != "b":
        raise ProgramError(f"the JAX primitive {equation.name} is not supported on {x.dtype}")
    return reduced(x, REDUCERS[equation.name], equation.params["axes"], equation.dtype)


def _cumulate(equation: Equation, x: Tensor) -> Tensor:
    axis = equation.params["axis"]
    backwards = [axis] if equation.params["reverse"] else []
    x = views.flipped(x, backwards)
    if equation.name in RUNNING:
        return views.flipped(cumulative(x, axis, RUNNING[equation.name]), backwards)
    total = scanned(maps.converted(x, x.dtype.computed_as), axis, log_add_exp)
    return views.flipped(maps.converted(total, x.dtype), backwards)


def _dot_general(equation: Equation, left: Tensor, right: Tensor) -> Tensor:
    """The result has the batch dimensions, then the left operand's others, then the right one's."""
    _check_product(equation, left, right)
    contracting, batch = equation.params["dimension_numbers"]  # each has the axes of both operands
    result = [f"batch {at}" for at in range(len(batch[0]))]
    summed = [f"summed {at}" for at in range(len(contracting[0]))]
    operands = []
    for side, x in enumerate((left, right)):
        shared = dict(zip(batch[side], result, strict=False))
        shared.update(zip(contracting[side], summed, strict=True))
        labels = [shared.get(axis, f"free {side} {axis}") for axis in range(x.rank)]
        result += [label for axis, label in enumerate(labels) if axis not in shared]
        operands.append((x, labels))
    return product(operands, result, equation.dtype, summed)


def _check_product(equation: Equation, *operands: Tensor) -> None:
    unsupported = f"the JAX primitive {equation.name} is not supported"
    if not _leaves_types_alone(equation, operands):
        raise ProgramError(f"{unsupported} with the algorithm {equation.params['precision']}")
    if not equation.dtype.is_float and any(x.dtype.is_float for x in operands):
        raise ProgramError(f"{unsupported} from floats to {equation.dtype}")


def _leaves_types_alone(equation: Equation, operands: Sequence[Tensor]) -> bool:
    """Whether a product's `precision` is a pair of levels, or an algorithm that repeats its types.

    `jax.nn.dot_product_attention` asks for such an algorithm: F16_F16_F32.
    """
    precision = equation.params["precision"]
    if precision is None:
        return True
    if isinstance(precision, tuple) and all(hasattr(level, "name") for level in precision):
        return True
    types = [*(x.dtype for x in operands), equation.dtype.computed_as]
    return getattr(precision, "name", "") == "_".join(dtype.name for dtype in types).upper()


def _windows(
    equation: Equation, counts: Shape, sizes: Shape, dilations: Any, spreads: Any
) -> list[Window]:
    """A spread of n puts n - 1 elements of fill between neighbours."""
    params, ones = equation.params, [1] * len(counts)
    lows = shape_of(low for low, _ in params["padding"])
    gaps = [int(spread) - 1 for spread in spreads or ones]
    strides, dilations = shape_of(params["window_strides"]), shape_of(dilations or ones)
    return list(map(Window, counts, sizes, strides, dilations, lows, gaps))


def _convolve(equation: Equation, x: Tensor, weights: Tensor) -> Tensor:
    _check_product(equation, x, weights)
    params, orders = equation.params, equation.params["dimension_numbers"]
    x, weights = views.transposed(x, orders.lhs_spec), views.transposed(weights, orders.rhs_spec)
    groups = params["feature_group_count"]
    if params["batch_group_count"] > 1:  # the groups move from the batch to the channels
        groups, (batch, channels, *places) = params["batch_group_count"], x.shape
        x = views.moved(views.reshaped(x, (groups, batch // groups, channels, *places)), 0, 1)
        x = views.reshaped(x, (x.shape[0], groups * channels, *places))
    counts = tuple(equation.shape[axis] for axis in orders.out_spec[2:])
    dilations = params["rhs_dilation"], params["lhs_dilation"]
    along = _windows(equation, counts, weights.shape[2:], *dilations)
    result = convolution(x, weights, along, groups, equation.dtype)
    return views.transposed(result, views.inverse_order(orders.out_spec))


def _pool_windows(equation: Equation, counts: Shape) -> list[Window]:
    params = equation.params
    dilations = params.get("window_dilation"), params.get("base_dilation")
    return _windows(equation, counts, shape_of(params["window_dimensions"]), *dilations)


def _pool(reducer: str, equation: Equation, x: Tensor) -> Tensor:
    return pooled(x, reducer, _pool_windows(equation, equation.shape))


def _reduce_window(equation: Equation, x: Tensor, *others: Tensor) -> Tensor:
    """JAX uses this when the first value is traced. As XLA requires, it must be neutral."""
    steps = [step.primitive.name for step in equation.params["jaxpr"].eqns]
    reducers = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}
    if x.dtype.kind == "b":
        reducers = {"or": "any", "and": "all"}
    if len(others) != 1 or len(steps) != 1 or steps[0] not in reducers:
        raise ProgramError(
            "the JAX primitive reduce_window is supported only for a sum, a product or an extreme"
        )
    reducer = reducers[steps[0]]
    return maps.elementwise(combiner(reducer), x.dtype, _pool(reducer, equation, x), others[0])


def _select_and_scatter_add(equation: Equation, source: Tensor, x: Tensor) -> Tensor:
    """The gradient of pooling an extreme."""
    reducer = SELECTING[equation.params["select_prim"].name]
    places = best_places(x, reducer, _pool_windows(equation, source.shape))
    return scattered(maps.full(x.shape, 0, x.dtype), places, source, combiner("sum"))


def _select_and_gather_add(equation: Equation, tangent: Tensor, x: Tensor) -> Tensor:
    """The derivative of pooling an extreme."""
    reducer = SELECTING[equation.params["select_prim"].name]
    return maps.gathered(tangent, best_places(x, reducer, _pool_windows(equation, equation.shape)))


REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(REDUCERS, _reduce),
    **dict.fromkeys([*RUNNING, "cumlogsumexp"], _cumulate),
    **{f"reduce_window_{one}": functools.partial(_pool, one) for one in ("sum", "max", "min")},
    "reduce_window": _reduce_window,
    "select_and_scatter_add": _select_and_scatter_add,
    "select_and_gather_add": _select_and_gather_add,
    "dot_general": _dot_general,
    "conv_general_dilated": _convolve,
}
