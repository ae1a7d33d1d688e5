"""A jaxpr as a graph of values: calls are inlined, and each node has one result."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tir.errors import ProgramError
from tir.ir.dtypes import DType, f32, f64, from_numpy
from tir.ir.stack import recursive

# These primitives only call a jaxpr.
CALLS = {
    "jit",
    "remat2",
    "closed_call",
    "eval_jaxpr",
    "custom_jvp_call",
    "custom_vjp_call",
    "xla_metadata_call",
}
# These give their operands back.
IDENTITIES = {
    "stop_gradient",
    "copy",
    "name",
    "optimization_barrier",
    "device_put",
    "sharding_constraint",
    "xla_metadata_value",
}
ACCUMULATING = ("dot_general", "reduce_sum", "reduce_prod", "reduce_max", "reduce_min")
MOST_CHOICES = 16  # operands that one expression chooses between; it tests them one by one

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Node:
    """A primitive's result, or a leaf: an "argument" or a "constant"."""

    primitive: str
    shape: Shape
    numpy_type: Any
    inputs: tuple["Node", ...] = field(default=(), repr=False)
    params: Mapping[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        """Refuses a type that programs lack. It is never asked of a node that no output needs."""
        return element_type(self.numpy_type, f"the result of {self.primitive}")


def element_type(numpy_type: Any, what: str) -> DType:
    if isinstance(numpy_type, np.dtype) and (dtype := from_numpy(numpy_type)):
        return dtype
    raise ProgramError(f"{what} has the type {numpy_type}, which programs do not have")


def converted(node: Node, numpy_type: Any) -> Node:
    if node.numpy_type == numpy_type:
        return node
    return Node("convert_element_type", node.shape, numpy_type, (node,))


@recursive
def results(called: Any, arguments: Sequence[Node]) -> list[Node]:
    """The results of a jaxpr, closed or not."""
    jaxpr = getattr(called, "jaxpr", called)
    nodes = dict(zip(jaxpr.invars, arguments, strict=True))
    for var, value in zip(jaxpr.constvars, getattr(called, "consts", ()), strict=True):
        nodes[var] = _constant(var, value)

    def read(var: Any) -> Node:
        is_literal = hasattr(var, "val")
        return _constant(var, var.val) if is_literal else nodes[var]

    for equation in jaxpr.eqns:
        inputs = tuple(map(read, equation.invars))
        nodes.update(zip(equation.outvars, _equation(equation, inputs), strict=True))
    return list(map(read, jaxpr.outvars))


def _constant(var: Any, value: Any) -> Node:
    return Node("constant", var.aval.shape, var.aval.dtype, (), {"value": value})


def _equation(equation: Any, inputs: tuple[Node, ...]) -> Sequence[Node]:
    """The results of one equation of a jaxpr."""
    name, params = equation.primitive.name, equation.params
    if name in CALLS:
        return results(params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"], inputs)
    if equation.effects:
        raise ProgramError(
            f"the JAX primitive {name} has a side effect, which a program cannot have"
        )
    if name in IDENTITIES:
        return inputs
    nodes = [Node(name, var.aval.shape, var.aval.dtype, inputs, params) for var in equation.outvars]
    if name in ("split", "unstack"):
        return _as_slices(inputs[0], nodes, params)
    return list(map(_decomposed, nodes))


def _decomposed(node: Node) -> Node:
    """The same value, from the primitives and parameters that the later steps expect."""
    match node.primitive:
        case "convert_element_type":
            return converted(node.inputs[0], node.numpy_type)
        case "concatenate" | "stack":
            return _concatenation_tree(node)
        case "select_n":
            return _selection_tree(replace(node, params={"first_case": 0, "cases_per_input": 1}))
        case "fmuladd":
            return _multiply_add(node, *node.inputs)
        case "polynomial":
            x, *coefficients, total = node.inputs
            for coefficient in reversed(coefficients):
                total = _multiply_add(node, total, x, coefficient)
            return total
        case name if name in ACCUMULATING:
            return _with_wide_accumulator(node)
    return node


def _multiply_add(like: Node, a: Node, b: Node, c: Node) -> Node:
    """`a * b + c`, with the shape and the type of `like`."""
    product = Node("mul", like.shape, like.numpy_type, (a, b))
    return Node("add", like.shape, like.numpy_type, (product, c))


def _groups(nodes: tuple[Node, ...]) -> list[tuple[Node, ...]]:
    return [nodes[at : at + MOST_CHOICES] for at in range(0, len(nodes), MOST_CHOICES)]


def _with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _concatenation_tree(node: Node) -> Node:
    """A concatenation or a stack of many operands becomes a tree, whose branches can be stored."""
    if len(node.inputs) <= MOST_CHOICES:
        return node
    is_stack = node.primitive == "stack"
    axis = node.params["axis" if is_stack else "dimension"]
    branches = []
    for group in _groups(node.inputs):
        extent = len(group) if is_stack else sum(part.shape[axis] for part in group)
        branches.append(replace(node, shape=_with_extent(node.shape, axis, extent), inputs=group))
    root = Node("concatenate", node.shape, node.numpy_type, tuple(branches), {"dimension": axis})
    return _concatenation_tree(root)


def _selection_tree(node: Node) -> Node:
    """A `select_n` of many cases becomes a tree, whose branches can be stored.

    Operand n after a node's selector has the cases from `first_case + n * cases_per_input` on.
    """
    selector, cases = node.inputs[0], node.inputs[1:]
    if len(cases) <= MOST_CHOICES:
        return node
    cases_per_branch = node.params["cases_per_input"] * MOST_CHOICES
    branches = []
    for position, group in enumerate(_groups(cases)):
        params = {**node.params, "first_case": position * cases_per_branch}
        branches.append(replace(node, inputs=(selector, *group), params=params))
    params = {"first_case": 0, "cases_per_input": cases_per_branch}
    return _selection_tree(replace(node, inputs=(selector, *branches), params=params))


def _as_slices(whole: Node, pieces: Sequence[Node], params: Mapping[str, Any]) -> list[Node]:
    """The results of `split` or `unstack`, as views of the whole."""
    axis = params["axis"]
    extents = map(operator.index, params.get("sizes", [1] * len(pieces)))
    starts = [0] * len(whole.shape)
    views = []
    for piece, extent in zip(pieces, extents, strict=True):
        shape = _with_extent(whole.shape, axis, extent)
        bounds = {"start_indices": tuple(starts), "strides": None}
        sliced = Node("slice", shape, whole.numpy_type, (whole,), bounds)
        views.append(Node("reshape", piece.shape, piece.numpy_type, (sliced,)))
        starts[axis] += extent
    return views


def _with_wide_accumulator(node: Node) -> Node:
    """Floats accumulate in 32 bits at least. The rounding that follows is a node of its own."""
    if not str(node.numpy_type).startswith(("float", "bfloat")):
        return node
    has_doubles = any(part.numpy_type == np.float64 for part in (node, *node.inputs))
    accumulator = f64 if has_doubles else f32
    return converted(replace(node, numpy_type=accumulator.dtype), node.numpy_type)


def in_order(outputs: Sequence[Node]) -> list[Node]:
    """The nodes that the outputs need, each after its inputs."""
    done: dict[Node, None] = {}
    pending = list(reversed(outputs))
    while pending:
        missing = [source for source in pending[-1].inputs if source not in done]
        if missing:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)
