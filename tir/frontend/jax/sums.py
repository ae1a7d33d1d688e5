"""Finds the sums of a JAX graph that may be longer than others before they count as long, as their
rules need them plain.
"""

import math
from collections.abc import Sequence

from tir.frontend.jax.elements import ELEMENTWISE
from tir.frontend.jax.graph import Node
from tir.frontend.jax.indexing import VIEWS
from tir.frontend.operators.sums import BLOCK

# of a softmax or a norm. Up to here the row is in a cache, where a wider accumulator would cost
# time.
LONG_ROW = 8192


def most_plain_terms(nodes: Sequence[Node]) -> dict[Node, float]:
    """For each sum and product, up to how many terms it is written as one reduction.

    Each node comes after its inputs.
    """
    spread = _spread(nodes)
    most: dict[Node, float] = {}
    for node in nodes:
        if node.primitive in ("reduce_sum", "dot_general"):
            is_normaliser = node.primitive == "reduce_sum" and spread[node] >= node.inputs[0].size
            most[node] = LONG_ROW if is_normaliser else BLOCK
    sums = [node for node in most if node.primitive == "reduce_sum"]
    for node in most.keys() - set(sums):
        most |= dict.fromkeys(_attention(node, sums), math.inf)
    return most


def _spread(nodes: Sequence[Node]) -> dict[Node, int]:
    """For each value, the size of the largest array that it is broadcast to, itself or after
    elementwise steps.
    """
    spread = {node: node.size for node in nodes}
    for node in reversed(nodes):
        if node.primitive in ELEMENTWISE or node.primitive in VIEWS:
            for one in node.inputs:
                spread[one] = max(spread[one], spread[node])
    return spread


def _attention(product: Node, sums: Sequence[Node]) -> list[Node]:
    """If a product weighs values by a function of an earlier product's scores: it, and the sums of
    those weights.
    """
    (contracted, _), _ = product.params["dimension_numbers"]
    keys = math.prod(product.inputs[0].shape[axis] for axis in contracted)
    for operand in product.inputs if keys > BLOCK else ():
        weights = _same_size_sources(operand)
        primitives = {node.primitive for node in weights}
        totals = [
            node
            for node in sums
            if node.inputs[0].size == node.size * keys and _source(node.inputs[0]) in weights
        ]
        if "dot_general" in primitives and (totals or primitives & {"exp", "exp2"}):
            return [product, *totals]
    return []


def _same_size_sources(value: Node) -> set[Node]:
    """A value and the arrays of its size that it is computed from, as far back as the nearest
    products.
    """
    found, pending = {value}, [value]
    while pending:
        node = pending.pop()
        sources = {
            one for one in node.inputs if one.size == value.size and node.primitive != "dot_general"
        } - found
        found |= sources
        pending += sources
    return found


def _source(value: Node) -> Node:
    """A sum may read the weights in another type or shape than the product does."""
    while value.primitive in ("convert_element_type", *VIEWS):
        value = value.inputs[0]
    return value
