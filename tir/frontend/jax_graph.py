"""A jaxpr as a graph of values: calls are inlined, and each node has one result."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tir.dtypes import DType, f32, f64, from_numpy
from tir.errors import ProgramError
from tir.stack import recursive

# Each primitive that only calls a jaxpr, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr",
}  # fmt: skip
IDENTITIES = {"stop_gradient", "copy", "name", "optimization_barrier", "device_put", "sharding_constraint"}
ACCUMULATING = ("dot_general", "reduce_sum", "reduce_prod", "reduce_max", "reduce_min")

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
    def dtype(self) -> DType:
        """Asked only of live nodes, so a dead one may have any type."""
        return element_type(self.numpy_type, f"the result of {self.primitive}")


def element_type(numpy_type: Any, what: str) -> DType:
    if isinstance(numpy_type, np.dtype) and (dtype := from_numpy(numpy_type)):
        return dtype
    raise ProgramError(f"{what} has the type {numpy_type}, which programs do not have")


def converted(node: Node, numpy_type: Any) -> Node:
    return node if node.numpy_type == numpy_type else Node("convert_element_type", node.shape, numpy_type, (node,))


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
        nodes.update(zip(equation.outvars, _equation(equation, tuple(map(read, equation.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def _constant(var: Any, value: Any) -> Node:
    return Node("constant", var.aval.shape, var.aval.dtype, (), {"value": value})


def _equation(equation: Any, inputs: tuple[Node, ...]) -> Sequence[Node]:
    name, params = equation.primitive.name, equation.params
    if name in CALLS:
        return results(params[CALLS[name]], inputs)
    if equation.effects:
        raise ProgramError(f"the JAX primitive {name} has a side effect, which a program cannot have")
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
    return [Node(name, *of, inputs, params) for of in types]


def _pieces(whole: Node, axis: int, sizes: Sequence[int]) -> Iterator[Node]:
    starts = [0] * len(whole.shape)
    for size in map(operator.index, sizes):
        shape = (*whole.shape[:axis], size, *whole.shape[axis + 1 :])
        yield Node("slice", shape, whole.numpy_type, (whole,), {"start_indices": tuple(starts), "strides": None})
        starts[axis] += size


def _accumulated(node: Node) -> Node:
    """Floats accumulate in 32 bits at least. The rounding that follows is a node of its own."""
    if not str(node.numpy_type).startswith(("float", "bfloat")):
        return node
    wide = f64 if any(one.numpy_type == np.float64 for one in (node, *node.inputs)) else f32
    return converted(Node(node.primitive, node.shape, wide.dtype, node.inputs, node.params), node.numpy_type)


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
