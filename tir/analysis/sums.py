"""Which sums of floats are long.

Added one by one, each term is rounded to the total so far, so a long sum drifts.
"""

import math
from collections.abc import Iterable, Mapping

from tir.analysis.contraction import Contraction
from tir.ir.arith import interval
from tir.ir.expr import Expr

LONG_PRODUCT = 2**15  # terms; the layers of the largest models have fewer
THIN, VERY_THIN = 128, 16  # rows or columns of a product


def most_iterations(extents: Iterable[Expr]) -> float:
    """A bound on the iterations of some loops together. It is infinite if the sizes decide."""
    bounds = [max(interval(extent)[1], 0) for extent in extents]
    return 0 if 0 in bounds else math.prod(bounds)


def is_long_product(roles: Contraction, extents: Mapping[str, Expr]) -> bool:
    """Whether a contraction is a few long dot products, and no matmul.

    A matmul's rule cuts its depth for the caches anyway. `extents` has those of the axes. A
    symbolic depth may be long, but counts only if one operand is hardly a matrix.
    """
    rows = most_iterations(extents[axis] for axis in roles.left)
    columns = most_iterations(extents[axis] for axis in roles.right)
    depth = most_iterations(extents[axis] for axis in roles.contracting)
    widest = VERY_THIN if math.isinf(depth) else THIN
    return depth > LONG_PRODUCT and min(rows, columns) <= widest
