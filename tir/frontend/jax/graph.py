"""A jaxpr as a graph of values: calls are inlined, and each node has one result."""

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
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
MOST_CHOICES = 16  # operands that one formula chooses between; it tests them one by one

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
        """Asked only of live nodes, so a dead one may have any type."""
        return element_type(self.numpy_type, f"the result of {self.primitive}")


def element_type(numpy_type: Any, what: str) -> DType:
    if isinstance(numpy_type, np.dtype) and (dtype := from_numpy(numpy_type)):
        return dtype
    raise ProgramError(f"{what} has the type {numpy_type}, which programs do not have")


def converted(node: Node, numpy_type: Any) -> Node:
    return (
        node
        if node.numpy_type == numpy_type
        else Node("convert_element_type", node.shape, numpy_type, (node,))
    )


@recursive
def results(called: Any, arguments: Sequence[Node]) -> list[Node]:
    """The results of a jaxpr, closed or not."""
    jaxpr = getattr(called, "jaxpr", called)
    nodes = dict(zip(jaxpr.invars, arguments, strict=True))
    for var, value in zip(jaxpr.constvars, getattr(called, "consts", ()), strict=True):
        nodes[var] = _constant(var, value)

    def read(var: Any) -> Node:
        return _constant(var, var.val) if hasattr(var, "val") else nodes[var]

    for equation in jaxpr.eqns:
        nodes.update(
            zip(
                equation.outvars,
                _equation(equation, tuple(map(read, equation.invars))),
                strict=True,
            )
        )
    return list(map(read, jaxpr.outvars))


def _constant(var: Any, value: Any) -> Node:
    return Node("constant", var.aval.shape, var.aval.dtype, (), {"value": value})


def _equation(equation: Any, inputs: tuple[Node, ...]) -> Sequence[Node]:
    name, params = equation.primitive.name, equation.params
    if name in CALLS:
        return results(params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"], inputs)
    if equation.effects:
        raise ProgramError(
            f"the JAX primitive {name} has a side effect, which a program cannot have"
        )
    if name in IDENTITIES:
        return inputs
    types = [(var.aval.shape, var.aval.dtype) for var in equation.outvars]
    if name in ("split", "unstack"):
        pieces = _pieces(inputs[0], params["axis"], params.get("sizes", [1] * len(types)))
        return [Node("reshape", *of, (piece,)) for of, piece in zip(types, pieces, strict=True)]
    if name == "convert_element_type":
        return [converted(inputs[0], types[0][1])]
    if name in ACCUMULATING:
        return [_accumulated(Node(name, *types[0], inputs, params))]
    if name in ("concatenate", "stack"):
        return [_joined(Node(name, *types[0], inputs, params))]
    if name == "select_n":
        return [_selected(Node(name, *types[0], inputs, {"cases_per_input": 1, "first_case": 0}))]
    if name == "polynomial":
        x, *coefficients = inputs
        return [
            functools.reduce(
                lambda total, one: _multiply_add(total, x, one, *types[0]), reversed(coefficients)
            )
        ]
    if name == "fmuladd":
        a, b, c = inputs
        return [_multiply_add(a, b, c, *types[0])]
    return [Node(name, *of, inputs, params) for of in types]


def _multiply_add(a: Node, b: Node, c: Node, shape: Shape, numpy_type: Any) -> Node:
    return Node("add", shape, numpy_type, (Node("mul", shape, numpy_type, (a, b)), c))


def _groups(nodes: tuple[Node, ...]) -> list[tuple[Node, ...]]:
    return [nodes[at : at + MOST_CHOICES] for at in range(0, len(nodes), MOST_CHOICES)]


def _joined(node: Node) -> Node:
    """A concatenation or a stack of many operands becomes a tree, whose branches can be stored."""
    if len(node.inputs) <= MOST_CHOICES:
        return node
    is_stack = node.primitive == "stack"
    axis, branches = node.params["axis" if is_stack else "dimension"], []
    for group in _groups(node.inputs):
        extent = len(group) if is_stack else sum(one.shape[axis] for one in group)
        branches.append(
            replace(node, shape=(*node.shape[:axis], extent, *node.shape[axis + 1 :]), inputs=group)
        )
    return _joined(
        Node("concatenate", node.shape, node.numpy_type, tuple(branches), {"dimension": axis})
    )


def _selected(node: Node) -> Node:
    """So does a selection.

    Its input n stands for the cases from `first_case + n * cases_per_input` on.
    """
    which, cases, step = node.inputs[0], node.inputs[1:], node.params["cases_per_input"]
    if len(cases) <= MOST_CHOICES:
        return node
    branches = [
        replace(
            node,
            inputs=(which, *group),
            params={"cases_per_input": step, "first_case": at * MOST_CHOICES * step},
        )
        for at, group in enumerate(_groups(cases))
    ]
    return _selected(
        replace(
            node,
            inputs=(which, *branches),
            params={"cases_per_input": step * MOST_CHOICES, "first_case": 0},
        )
    )


def _pieces(whole: Node, axis: int, sizes: Sequence[int]) -> Iterator[Node]:
    starts = [0] * len(whole.shape)
    for size in map(operator.index, sizes):
        shape = (*whole.shape[:axis], size, *whole.shape[axis + 1 :])
        yield Node(
            "slice",
            shape,
            whole.numpy_type,
            (whole,),
            {"start_indices": tuple(starts), "strides": None},
        )
        starts[axis] += size


def _accumulated(node: Node) -> Node:
    """Floats accumulate in 32 bits at least. The rounding that follows is a node of its own."""
    if not str(node.numpy_type).startswith(("float", "bfloat")):
        return node
    wide = f64 if any(one.numpy_type == np.float64 for one in (node, *node.inputs)) else f32
    return converted(
        Node(node.primitive, node.shape, wide.dtype, node.inputs, node.params), node.numpy_type
    )


def in_order(outputs: Sequence[Node]) -> list[Node]:
    """The nodes that the outputs need, each after its inputs."""
    done: dict[Node, None] = {}
    pending = list(outputs[::-1])
    while pending:
        if missing := [one for one in pending[-1].inputs if one not in done]:
            pending += missing[::-1]
        else:
            done[pending.pop()] = None
    return list(done)
