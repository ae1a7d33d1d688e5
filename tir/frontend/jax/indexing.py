"""Arrays as formulas of their indices, and the JAX primitives that only move elements."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tir.errors import ProgramError
from tir.frontend.jax.elements import literal
from tir.frontend.jax.graph import Node, Shape
from tir.ir.arith import Ranges, row_major, simplify
from tir.ir.dtypes import index, u64
from tir.ir.expr import Expr, Var, all_of, cast, dtype_of, op, select
from tir.ir.tree import substitute

Indices = Sequence[Expr]
VIEWS = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev", "tile")


def generic(shape: Sequence[int], stem: str = "i") -> list[Expr]:
    """The indices of any one element.

    Their names are no identifiers, so they meet none of the program's.
    """
    return [0 if extent == 1 else Var(f"{stem}.{axis}") for axis, extent in enumerate(shape)]


def ranges_of(shape: Sequence[int], stem: str = "i") -> Ranges:
    return {f"{stem}.{axis}": (0, max(extent - 1, 0)) for axis, extent in enumerate(shape)}


@dataclass(frozen=True)
class Formula:
    """An array that need not be stored: its element at the `generic` indices."""

    element: Expr

    def __getitem__(self, indices: Indices) -> Expr:
        return substitute(self.element, {f"i.{axis}": one for axis, one in enumerate(indices)})


def source_indices(view: Node, at: Indices) -> Indices:
    """Which element of its input a view has here."""
    shape, params = view.inputs[0].shape, view.params
    match view.primitive:
        case "broadcast_in_dim":
            return [
                0 if extent == 1 else at[axis]
                for extent, axis in zip(shape, params["broadcast_dimensions"], strict=True)
            ]
        case "slice":
            steps = params["strides"] or [1] * len(shape)
            return [
                one * int(step) + int(start)
                for one, step, start in zip(at, steps, params["start_indices"], strict=True)
            ]
        case "rev":
            return [
                shape[axis] - 1 - one if axis in params["dimensions"] else one
                for axis, one in enumerate(at)
            ]
        case "tile":
            return [
                one % extent for one, extent in zip(at[len(at) - len(shape) :], shape, strict=True)
            ]
    order = _order(view)
    found = (
        at
        if view.primitive == "transpose"
        else _reshaped(at, view.shape, [shape[axis] for axis in order])
    )
    return [found[order.index(axis)] for axis in range(len(shape))]


def is_invertible(view: Node) -> bool:
    """Whether a node is a view that has each element of its input once, where `view_indices`
    says.
    """
    kinds = ("broadcast_in_dim", "reshape", "squeeze", "transpose")
    return view.primitive in kinds and math.prod(view.shape) == math.prod(view.inputs[0].shape) > 0


def view_indices(view: Node, at: Indices) -> Indices:
    """Where a view has this element of its input."""
    order = _order(view)
    return _reshaped(
        [at[axis] for axis in order], [view.inputs[0].shape[axis] for axis in order], view.shape
    )


def _order(view: Node) -> list[int]:
    """The input's dimensions, in the order in which a view runs through them."""
    plain = list(range(len(view.inputs[0].shape)))
    match view.primitive:
        case "broadcast_in_dim":
            return sorted(plain, key=lambda axis: view.params["broadcast_dimensions"][axis])
        case "transpose":
            return list(view.params["permutation"])
        case "reshape":
            return list(view.params.get("dimensions") or plain)
    return plain


def _reshaped(at: Indices, shape: Sequence[int], wanted: Sequence[int]) -> Indices:
    position, ranges = row_major(generic(shape), shape), ranges_of(shape)
    found = [
        simplify(position // math.prod(wanted[axis + 1 :]) % extent, ranges)
        for axis, extent in enumerate(wanted)
    ]
    return [Formula(one)[at] for one in found]


def broadcast(at: Indices, shape: Shape) -> Indices:
    """An elementwise primitive stretches operands of rank 0, and dimensions of extent 1."""
    return [0 if extent == 1 else one for one, extent in zip(at, shape, strict=False)]


def _concatenate(node: Node, inputs: Sequence[Formula], at: Indices) -> Expr:
    is_stack = node.primitive == "stack"
    axis = node.params["axis" if is_stack else "dimension"]
    found: Expr | None = None
    stop = node.shape[axis]
    for part, formula in zip(node.inputs[::-1], inputs[::-1], strict=True):
        if extent := 1 if is_stack else part.shape[axis]:
            value = formula[
                [*at[:axis], *([] if is_stack else [at[axis] - (stop - extent)]), *at[axis + 1 :]]
            ]
            found, stop = (
                value if found is None else select(op("<", at[axis], stop), value, found),
                stop - extent,
            )
    assert found is not None
    return found


def _pad(node: Node, inputs: Sequence[Formula], at: Indices) -> Expr:
    tests, inner = [], []
    for one, extent, (low, _, gap) in zip(
        at, node.inputs[0].shape, node.params["padding_config"], strict=True
    ):
        offset, step = one - int(low), int(gap) + 1
        tests += [
            op(">=", one, int(low)),
            op("<", one, int(low) + extent * step),
            op("==", offset % step, 0),
        ]
        inner.append(offset // step)
    return select(all_of(tests), inputs[0][inner], inputs[1][()])


def _clamped(start: Expr, last: int) -> Expr:
    """XLA moves a window that would leave its array back inside."""
    start = op("minimum", start, last) if dtype_of(start) is u64 else start
    return op("minimum", op("maximum", cast(start, index), 0), last) if last else 0


def _dynamic_slice(node: Node, inputs: Sequence[Formula], at: Indices) -> Expr:
    axes = zip(at, inputs[1:], node.inputs[0].shape, node.shape, strict=True)
    return inputs[0][[_clamped(start[()], whole - part) + one for one, start, whole, part in axes]]


def _dynamic_update_slice(node: Node, inputs: Sequence[Formula], at: Indices) -> Expr:
    tests, inner = [], []
    for one, start, whole, part in zip(
        at, inputs[2:], node.shape, node.inputs[1].shape, strict=True
    ):
        offset = one - _clamped(start[()], whole - part)
        tests += [op(">=", offset, 0), op("<", offset, part)]
        inner.append(offset)
    return select(all_of(tests), inputs[1][inner], inputs[0][at])


def _gather(node: Node, inputs: Sequence[Formula], at: Indices) -> Expr:
    numbers, mode, shape = (
        node.params["dimension_numbers"],
        node.params["mode"].name,
        node.inputs[0].shape,
    )
    if mode not in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS"):
        raise ProgramError(f"the JAX primitive gather is not supported in the mode {mode}")
    batch = [one for axis, one in enumerate(at) if axis not in numbers.offset_dims]
    offsets = (at[axis] for axis in numbers.offset_dims)
    single = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    inner: list[Expr] = [0 if axis in single else next(offsets) for axis in range(len(shape))]
    for axis, source in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        inner[axis] = batch[source]
    tests = []
    for position, axis in enumerate(numbers.start_index_map):
        start, last = (
            inputs[1][[*batch, position]],
            shape[axis] - int(node.params["slice_sizes"][axis]),
        )
        tests += [op(">=", start, 0), op("<=", start, last)]
        inner[axis] = _clamped(start, last) + inner[axis]
    if mode != "FILL_OR_DROP":
        return inputs[0][inner]
    return select(all_of(tests), inputs[0][inner], literal(node.params["fill_value"], node.dtype))


# These choose between elements, or let data choose, so they count as computations and not as views.
SELECTIONS: dict[str, Callable[[Node, Sequence[Formula], Indices], Expr]] = {
    "concatenate": _concatenate, "stack": _concatenate, "pad": _pad, "gather": _gather,
    "dynamic_slice": _dynamic_slice, "dynamic_update_slice": _dynamic_update_slice,
}  # fmt: skip
