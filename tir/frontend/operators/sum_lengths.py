"""How long each sum of a graph may be before it is written as a long sum.

The rules for softmaxes, norms and attention need their sums plain, so those may be longer.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from tir.frontend.operators.extents import estimate
from tir.frontend.operators.graph import Elementwise, Reduction, Tensor, View
from tir.frontend.operators.sums import CHUNK

# Up to this length the row of a softmax or a norm is in a cache, where a wider accumulator would
# cost time.
LONG_ROW = 8192
# Attention's weights are fewer tensors than this away from its scores. With no bound, the search
# for those would follow a network's residual stream back through all its layers.
MOST_SOURCES = 128


def most_plain_terms(tensors: Sequence[Tensor]) -> dict[Tensor, float]:
    """For each sum and product, up to how many terms it is written as one reduction.

    Each tensor comes after its inputs.
    """
    most: dict[Tensor, float] = {}
    broadcast_size = _broadcast_sizes(tensors)
    sums = [x for x in tensors if isinstance(x, Reduction) and x.reducer == "sum"]
    sums_by_source = defaultdict(list)
    for total in sums:
        if not total.is_product:
            is_normaliser = broadcast_size[total] >= total.inputs[0].size
            most[total] = LONG_ROW if is_normaliser else CHUNK
            sums_by_source[_source(total.inputs[0])].append(total)
    for total in sums:
        if total.is_product:
            most[total] = CHUNK
            for part in _long_attention(total, sums_by_source):
                most[part] = math.inf
    return most


def _broadcast_sizes(tensors: Sequence[Tensor]) -> dict[Tensor, int]:
    """For each tensor, the size of the largest that views and elementwise steps make of it."""
    sizes = {x: x.size for x in tensors}
    for x in reversed(tensors):
        if isinstance(x, Elementwise | View):
            for source in x.inputs:
                sizes[source] = max(sizes[source], sizes[x])
    return sizes


def _long_attention(
    product: Reduction, sums_by_source: Mapping[Tensor, list[Reduction]]
) -> list[Reduction]:
    """The product and the sums of its weights, if it is the end of an attention over many keys.

    That is, if it weighs values by an exponential or normalised function of an earlier product.
    """
    keys = estimate(product.over)
    if keys <= CHUNK:
        return []
    for operand in product.inputs:
        weights = _same_size_sources(operand)
        sums = (total for x in weights for total in sums_by_source.get(x, ()))
        sums_over_keys = [total for total in sums if estimate(total.over) == keys]
        has_exponential = any(x.name in ("exp", "exp2") for x in weights)
        if any(map(_is_product, weights)) and (sums_over_keys or has_exponential):
            return [product, *sums_over_keys]
    return []


def _is_product(x: Tensor) -> bool:
    return isinstance(x, Reduction) and x.is_product


def _same_size_sources(x: Tensor) -> set[Tensor]:
    """A tensor and those of its size that it is computed from, back to the nearest products."""
    found, pending = {x}, deque([x])
    while pending and len(found) < MOST_SOURCES:
        later = pending.popleft()
        if _is_product(later):
            continue
        for source in later.inputs:
            if source.size == x.size and source not in found:
                found.add(source)
                pending.append(source)
    return found


def _source(x: Tensor) -> Tensor:
    """A sum may read the weights in another type or shape than the product does."""
    while isinstance(x, View) or (isinstance(x, Elementwise) and x.name == "cast"):
        x = x.inputs[0]
    return x
