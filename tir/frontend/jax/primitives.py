"""The table from JAX's primitives to tensor operators."""

import itertools
from collections.abc import Callable, Sequence

from tir.errors import ProgramError
from tir.frontend.jax import elements, indexing
from tir.frontend.jax.reductions import REDUCTIONS
from tir.frontend.jax.values import Equation, extent_of, shape_of
from tir.frontend.operators import maps, special, views
from tir.frontend.operators.graph import LaidOut, Tensor
from tir.ir.tiling import Layout


def _reshape(equation: Equation, x: Tensor) -> Tensor:
    order = equation.params.get("dimensions") or range(x.rank)
    is_squeeze = equation.name == "squeeze"  # whose dimensions are those that it removes
    return views.reshaped(x if is_squeeze else views.transposed(x, order), equation.shape)


def _slice(equation: Equation, x: Tensor) -> Tensor:
    starts = shape_of(equation.params["start_indices"])
    steps = shape_of(equation.params["strides"] or [1] * x.rank)
    for axis, extent in enumerate(equation.shape):
        x = views.sliced(x, axis, starts[axis], extent, steps[axis])
    return x


def _split(equation: Equation, x: Tensor) -> list[Tensor]:
    extents = shape_of(equation.params["sizes"])
    pairs = zip(itertools.accumulate(extents, initial=0), extents, strict=False)
    return [views.sliced(x, equation.params["axis"], start, extent) for start, extent in pairs]


def _unstack(equation: Equation, x: Tensor) -> list[Tensor]:
    axis = equation.params["axis"]
    return [views.picked(x, axis, at) for at in range(int(x.shape[axis]))]


def _stack(equation: Equation, *parts: Tensor) -> Tensor:
    axis = equation.params["axis"]
    return maps.concatenated([views.with_axis(part, axis) for part in parts], axis)


def _pad(equation: Equation, x: Tensor, fill: Tensor) -> Tensor:
    config = equation.params["padding_config"]
    paddings = [
        maps.Padding(extent_of(low), extent_of(high), int(gap)) for low, high, gap in config
    ]
    return maps.padded(x, paddings, fill)


def _select_n(equation: Equation, which: Tensor, *cases: Tensor) -> Tensor:
    if which.dtype.kind == "b":
        return maps.where(which, cases[-1], cases[0])
    return maps.chosen(which, cases)


def _convert(equation: Equation, x: Tensor) -> Tensor:
    return x if x.dtype is equation.dtype else elements.lower(equation, x)


def _digamma(equation: Equation, x: Tensor) -> Tensor:
    """Releases of JAX differ on its value at 0, so the one at hand is asked."""
    import jax

    with jax.ensure_compile_time_eval():
        return special.digamma(x, at_zero=float(jax.lax.digamma(0.0)))


def _polynomial(equation: Equation, x: Tensor, *coefficients: Tensor) -> Tensor:
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = _multiply_add(equation, total, x, coefficient)
    return views.broadcast_to(total, equation.shape)


def _multiply_add(equation: Equation, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return maps.operated("+", equation.dtype, maps.operated("*", equation.dtype, a, b), c)


def _layout_constraint(equation: Equation, x: Tensor) -> Tensor:
    layout = equation.params["layout"]
    if getattr(layout, "sub_byte_element_size_in_bits", 0):
        raise ProgramError(
            "the JAX primitive layout_constraint is not supported with an element size"
        )
    return LaidOut(x.shape, x.dtype, (x,), Layout(layout.major_to_minor, layout.tiling))


# Each takes the equation and its operands.
PRIMITIVES: dict[str, Callable[..., Tensor | Sequence[Tensor]]] = {
    **dict.fromkeys(elements.ELEMENTWISE, elements.lower),
    "convert_element_type": _convert,
    "select_n": _select_n,
    "fmuladd": _multiply_add,
    "polynomial": _polynomial,
    "lgamma": lambda e, x: special.log_gamma(x),
    "digamma": _digamma,
    "erf_inv": lambda e, x: special.inverse_erf(x),
    "empty": lambda e: maps.full(e.shape, 0, e.dtype),
    "empty2": lambda e: maps.full(e.shape, 0, e.dtype),
    "iota": lambda e: maps.iota(e.shape, e.params["dimension"], e.dtype),
    "dim_as_value": lambda e: maps.of_indices((), e.dtype, lambda _: extent_of(e.params["dim"])),
    "broadcast_in_dim": lambda e, x: views.broadcast_to(
        x, e.shape, e.params["broadcast_dimensions"]
    ),
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": lambda e, x: views.transposed(x, e.params["permutation"]),
    "rev": lambda e, x: views.flipped(x, e.params["dimensions"]),
    "tile": lambda e, x: views.tiled(x, e.shape),
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "concatenate": lambda e, *parts: maps.concatenated(parts, e.params["dimension"]),
    "stack": _stack,
    "pad": _pad,
    "gather": indexing.gather,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    **dict.fromkeys(indexing.SCATTERS, indexing.scatter),
    **REDUCTIONS,
    "layout_constraint": _layout_constraint,
}
