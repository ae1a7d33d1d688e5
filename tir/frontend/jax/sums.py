"""How long each sum of a JAX graph may be before it is written as a long sum.

The rules for softmaxes, norms and attention need their sums plain, so those may be longer.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from tir.frontend.jax.elements import ELEMENTWISE
from tir.frontend.jax.graph import Node
from tir.frontend.jax.indexing import VIEWS
from tir.frontend.operators.sums import CHUNK

# Up to this length the row of a softmax or a norm is in a cache, where a wider accumulator would
# cost time.
LONG_ROW = 8192
# Attention's weights are fewer values than this away from its scores. With no bound, the search for
# those would follow a network's residual stream back through all its layers.
MOST_SOURCES = 128


def most_plain_terms(nodes: Sequence[Node]) -> dict[Node, float]:
    """For each sum and product, up to how many terms it is written as one reduction.

    Each node comes after its inputs.
    """
    most: dict[Node, float] = {}
    broadcast_size = _broadcast_sizes(nodes)
    sums_by_source = defaultdict(list)
    for node in nodes:
        if node.primitive == "reduce_sum":
            is_normaliser = broadcast_size[node] >= node.inputs[0].size
            most[node] = LONG_ROW if is_normaliser else CHUNK
            sums_by_source[_source(node.inputs[0])].append(node)
    for node in nodes:
        if node.primitive == "dot_general":
            most[node] = CHUNK
            for part in _long_attention(node, sums_by_source):
                most[part] = math.inf
    return most


def _broadcast_sizes(nodes: Sequence[Node]) -> dict[Node, int]:
    """For each value, the size of the largest array that views and elementwise steps make of it."""
    sizes = {node: node.size for node in nodes}
    for node in reversed(nodes):
        if node.primitive in ELEMENTWISE or node.primitive in VIEWS:
            for source in node.inputs:
                sizes[source] = max(sizes[source], sizes[node])
    return sizes


def _long_attention(product: Node, sums_by_source: Mapping[Node, list[Node]]) -> list[Node]:
    """The product and the sums of its weights, if it is the end of an attention over many keys.

    That is, if it weighs values by an exponential or normalised function of an earlier product.
    """
    (contracting, _), _ = product.params["dimension_numbers"]
    keys = math.prod(product.inputs[0].shape[axis] for axis in contracting)
    if keys <= CHUNK:
        return []
    for operand in product.inputs:
        weights = _same_size_sources(operand)
        primitives = {node.primitive for node in weights}
        sums = (total for node in weights for total in sums_by_source.get(node, ()))
        sums_over_keys = [total for total in sums if total.inputs[0].size == total.size * keys]
        if "dot_general" in primitives and (sums_over_keys or primitives & {"exp", "exp2"}):
            return [product, *sums_over_keys]
    return []


def _same_size_sources(value: Node) -> set[Node]:
    """A value and the arrays of its size that it is computed from, back to the nearest products."""
    found, pending = {value}, deque([value])
    while pending and len(found) < MOST_SOURCES:
        node = pending.popleft()
        if node.primitive == "dot_general":
            continue
        for source in node.inputs:
            if source.size == value.size and source not in found:
                found.add(source)
                pending.append(source)
    return found


def _source(value: Node) -> Node:
    """A sum may read the weights in another type or shape than the product does."""
    while value.primitive in ("convert_element_type", *VIEWS):
        value = value.inputs[0]
    return value
