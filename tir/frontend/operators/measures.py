"""When an expression has grown so large that it is better stored than inlined."""

from typing import NamedTuple

from tir.ir.arith import linear
from tir.ir.dtypes import index
from tir.ir.expr import Expr, Load, Op
from tir.ir.nodes import per_node
from tir.ir.operators import MATH
from tir.ir.stack import recursive
from tir.ir.traversal import find

MOST_NODES = 250  # inlining can double an expression at each step
# This leaves room under the limit on brackets for an expression that a gather puts in another's
# index.
MOST_LEVELS = 48
MOST_DIVISIONS = 3  # nested in the indices of a view; isl's time grows steeply with them


class _Measure(NamedTuple):
    nodes: int = 1
    levels: int = 1
    divisions: int = 0  # how deeply those of indices nest


def is_large(value: Expr) -> bool:
    measure = _measure(value)
    return measure.nodes > MOST_NODES or measure.levels > MOST_LEVELS


def is_slow(value: Expr) -> bool:
    """Whether it divides floats, or calls a function of them."""
    return any(node.name == "/" or node.name in MATH for node in find(value, Op))


def is_tangled(value: Expr) -> bool:
    """Whether an index joins several quotients or remainders, as those of shuffled windows do."""
    indices = (position for load in find(value, Load) for position in load.indices)
    return any(sum(_divides(atom) for atom in linear(one).terms) > 1 for one in indices)


def _divides(part: Expr) -> bool:
    return isinstance(part, Op) and part.name in ("//", "%") and part.dtype is index


def has_deep_divisions(value: Expr) -> bool:
    return _measure(value).divisions > MOST_DIVISIONS


def _measure(value: Expr) -> _Measure:
    return _measure_of_parts(value) if isinstance(value, Op | Load) else _Measure()


@per_node
@recursive
def _measure_of_parts(value: Op | Load) -> _Measure:
    parts = [_measure(part) for part in (value.args if isinstance(value, Op) else value.indices)]
    return _Measure(
        nodes=1 + sum(part.nodes for part in parts),
        levels=1 + max((part.levels for part in parts), default=0),
        divisions=int(_divides(value)) + max((part.divisions for part in parts), default=0),
    )
