"""JAX's reductions and products, each as a reducer and a term."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tir.errors import ProgramError
from tir.frontend.jax.graph import Node, Shape
from tir.frontend.jax.indexing import Indices, LazyArray, generic
from tir.ir.expr import Expr, cast, op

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
REDUCTIONS = {*REDUCERS, "dot_general"}


class Reduction(NamedTuple):
    reducer: str
    term: Expr  # in the generic indices of the result, and those of `over` with the stem k
    over: Shape


def reduction_of(node: Node, operands: Sequence[LazyArray]) -> Reduction:
    """What a node that is one of the `REDUCTIONS` computes."""
    if node.primitive == "dot_general":
        return _product(node, operands)
    if node.primitive in ("reduce_and", "reduce_or") and node.dtype.kind != "b":
        raise ProgramError(f"the JAX primitive {node.primitive} is not supported on {node.dtype}")
    source, axes = node.inputs[0], sorted(node.params["axes"])
    over = tuple(source.shape[axis] for axis in axes)
    reduced = dict(zip(axes, generic(over, "k"), strict=True))
    at = _filled(len(source.shape), reduced, iter(generic(node.shape)))
    return Reduction(REDUCERS[node.primitive], cast(operands[0][at], source.dtype), over)


def _product(node: Node, operands: Sequence[LazyArray]) -> Reduction:
    """The result has the batch dimensions, then the left operand's others, then the right one's."""
    _check_product(node)
    contracting, batch = node.params["dimension_numbers"]  # each has the axes of both operands
    over = tuple(node.inputs[0].shape[axis] for axis in contracting[0])
    at = generic(node.shape)
    batch_rank = len(batch[0])
    free = iter(at[batch_rank:])
    factors = []
    for side, source in enumerate(node.inputs):
        fixed = dict(zip(contracting[side], generic(over, "k"), strict=True))
        fixed.update(zip(batch[side], at[:batch_rank], strict=True))
        element = operands[side][_filled(len(source.shape), fixed, free)]
        factors.append(cast(element, node.dtype))
    return Reduction("any" if node.dtype.kind == "b" else "sum", op("*", *factors), over)


def _check_product(node: Node) -> None:
    if not _leaves_types_alone(node):
        algorithm = node.params["precision"]
        raise ProgramError(
            f"the JAX primitive dot_general is not supported with the algorithm {algorithm}"
        )
    if not node.dtype.is_float and any(source.dtype.is_float for source in node.inputs):
        raise ProgramError(
            f"the JAX primitive dot_general is not supported from floats to {node.dtype}"
        )


def _leaves_types_alone(product: Node) -> bool:
    """Whether a product's `precision` is a pair of levels, or an algorithm that repeats its types.

    `jax.nn.dot_product_attention` asks for such an algorithm: F16_F16_F32.
    """
    precision = product.params["precision"]
    if precision is None:
        return True
    if isinstance(precision, tuple) and all(hasattr(level, "name") for level in precision):
        return True
    types = "_".join(node.dtype.name for node in (*product.inputs, product))
    return getattr(precision, "name", "") == types.upper()


def _filled(rank: int, fixed: Mapping[int, Expr], free: Iterator[Expr]) -> Indices:
    """Indices, of which each that is not `fixed` is the next of the `free` ones."""
    return [fixed[axis] if axis in fixed else next(free) for axis in range(rank)]
