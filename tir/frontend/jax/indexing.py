"""Arrays as expressions of their indices, and the JAX primitives that only move elements."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tir.errors import ProgramError
from tir.frontend.jax.elements import literal
from tir.frontend.jax.graph import Node, Shape
from tir.ir.arith import Ranges, in_range, row_major, simplify
from tir.ir.dtypes import index, u64
from tir.ir.expr import Expr, Var, all_of, cast, dtype_of, op, select
from tir.ir.tree import substitute

Indices = Sequence[Expr]
VIEWS = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev", "tile")


def generic(shape: Sequence[int], stem: str = "i") -> list[Expr]:
    """The indices of any one element.

    Their names are not identifiers, so they clash with none of the program's.
    """
    return [0 if extent == 1 else Var(f"{stem}.{axis}") for axis, extent in enumerate(shape)]


def ranges_of(shape: Sequence[int], stem: str = "i") -> Ranges:
    return {f"{stem}.{axis}": (0, max(extent - 1, 0)) for axis, extent in enumerate(shape)}


@dataclass(frozen=True)
class LazyArray:
    """An array that need not be stored: its element at the `generic` indices."""

    element: Expr

    def __getitem__(self, indices: Indices) -> Expr:
        values = {f"i.{axis}": position for axis, position in enumerate(indices)}
        return substitute(self.element, values)


def source_indices(view: Node, at: Indices) -> Indices:
    """The indices, in a view's input, of the element that the view has here."""
    shape, params = view.inputs[0].shape, view.params
    axes = range(len(shape))
    match view.primitive:
        case "broadcast_in_dim":
            return broadcast([at[axis] for axis in params["broadcast_dimensions"]], shape)
        case "slice":
            starts = params["start_indices"]
            steps = params["strides"] or [1] * len(shape)
            return [at[axis] * int(steps[axis]) + int(starts[axis]) for axis in axes]
        case "rev":
            flipped = params["dimensions"]
            return [shape[axis] - 1 - at[axis] if axis in flipped else at[axis] for axis in axes]
        case "tile":
            added_rank = len(at) - len(shape)
            return [at[added_rank + axis] % shape[axis] for axis in axes]
    order = _order(view)
    if view.primitive != "transpose":
        at = _reshaped(at, view.shape, [shape[axis] for axis in order])
    return [at[order.index(axis)] for axis in axes]


def is_invertible(view: Node) -> bool:
    """Whether a node is a view that has each element of its input just once."""
    may_be = view.primitive in ("broadcast_in_dim", "reshape", "squeeze", "transpose")
    return may_be and view.size == view.inputs[0].size > 0


def view_indices(view: Node, at: Indices) -> Indices:
    """Where an invertible view has this element of its input."""
    order, shape = _order(view), view.inputs[0].shape
    return _reshaped([at[axis] for axis in order], [shape[axis] for axis in order], view.shape)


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


def _reshaped(at: Indices, shape: Sequence[int], new_shape: Sequence[int]) -> Indices:
    """The indices in `new_shape` that have the same row-major position as `at` has in `shape`."""
    position = row_major(generic(shape), shape)
    indices = []
    for axis, extent in enumerate(new_shape):
        stride = math.prod(new_shape[axis + 1 :])
        # It is simplified in the generic indices, whose ranges are known.
        generic_index = simplify(position // stride % extent, ranges_of(shape))
        indices.append(LazyArray(generic_index)[at])
    return indices


def broadcast(at: Indices, shape: Shape) -> Indices:
    """The indices in an operand, which is stretched where its extent is 1, or if its rank is 0."""
    return [0 if extent == 1 else position for position, extent in zip(at, shape, strict=False)]


def _concatenate(node: Node, inputs: Sequence[LazyArray], at: Indices) -> Expr:
    is_stack = node.primitive == "stack"
    axis = node.params["axis" if is_stack else "dimension"]
    before, position, after = at[:axis], at[axis], at[axis + 1 :]
    # The choice is built from the last part back to the first.
    chosen: Expr | None = None
    stop = node.shape[axis]
    for part, array in zip(reversed(node.inputs), reversed(inputs), strict=True):
        start = stop - (1 if is_stack else part.shape[axis])
        if start == stop:
            continue
        inner = [*before, *after] if is_stack else [*before, position - start, *after]
        value = array[inner]
        chosen = value if chosen is None else select(op("<", position, stop), value, chosen)
        stop = start
    assert chosen is not None
    return chosen


def _pad(node: Node, inputs: Sequence[LazyArray], at: Indices) -> Expr:
    operand, padding = inputs
    shape = node.inputs[0].shape
    tests, inner = [], []
    for axis, (low, _, gap) in enumerate(node.params["padding_config"]):
        start, step = int(low), int(gap) + 1
        offset = at[axis] - start
        tests.append(op(">=", at[axis], start))
        tests.append(op("<", at[axis], start + shape[axis] * step))
        tests.append(op("==", offset % step, 0))
        inner.append(offset // step)
    return select(all_of(tests), operand[inner], padding[()])


def _clamped(start: Expr, last: int) -> Expr:
    """XLA moves a window that would leave its array back inside."""
    if last == 0:
        return 0
    if dtype_of(start) is u64:  # as an index, a large one would be negative
        start = op("minimum", start, last)
    return op("minimum", op("maximum", cast(start, index), 0), last)


def _window_start(starts: Sequence[LazyArray], whole: Shape, window: Shape) -> Indices:
    return [_clamped(start[()], whole[axis] - window[axis]) for axis, start in enumerate(starts)]


def _dynamic_slice(node: Node, inputs: Sequence[LazyArray], at: Indices) -> Expr:
    operand, *starts = inputs
    corner = _window_start(starts, node.inputs[0].shape, node.shape)
    return operand[[start + offset for start, offset in zip(corner, at, strict=True)]]


def _dynamic_update_slice(node: Node, inputs: Sequence[LazyArray], at: Indices) -> Expr:
    operand, update, *starts = inputs
    window = node.inputs[1].shape
    corner = _window_start(starts, node.shape, window)
    offsets = [position - start for position, start in zip(at, corner, strict=True)]
    tests: list[Expr] = []
    for offset, extent in zip(offsets, window, strict=True):
        tests += in_range(offset, 0, extent)
    return select(all_of(tests), update[offsets], operand[at])


def _gather(node: Node, inputs: Sequence[LazyArray], at: Indices) -> Expr:
    """XLA's gather: each index of the result's batch picks a window of the operand."""
    operand, starts = inputs
    shape = node.inputs[0].shape
    dims = node.params["dimension_numbers"]
    mode = node.params["mode"].name
    if mode not in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS"):
        raise ProgramError(f"the JAX primitive gather is not supported in the mode {mode}")

    # The element's place in its window. The result lacks the dimensions in which that is one wide.
    batch = [position for axis, position in enumerate(at) if axis not in dims.offset_dims]
    offsets = (at[axis] for axis in dims.offset_dims)
    lacking = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
    inner: list[Expr] = [0 if axis in lacking else next(offsets) for axis in range(len(shape))]

    # The window's place in the operand.
    batching = zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True)
    for axis, batch_axis in batching:
        inner[axis] = batch[batch_axis]
    in_bounds = []
    for component, axis in enumerate(dims.start_index_map):
        start = starts[[*batch, component]]
        last = shape[axis] - int(node.params["slice_sizes"][axis])
        in_bounds += [op(">=", start, 0), op("<=", start, last)]
        inner[axis] = _clamped(start, last) + inner[axis]

    if mode != "FILL_OR_DROP":
        return operand[inner]
    return select(all_of(in_bounds), operand[inner], literal(node.params["fill_value"], node.dtype))


# These choose between elements, or let data choose, so they count as computations and not as views.
SELECTIONS: dict[str, Callable[[Node, Sequence[LazyArray], Indices], Expr]] = {
    "concatenate": _concatenate,
    "stack": _concatenate,
    "pad": _pad,
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
}
