"""Which accesses straight-line vector code surely makes, and whether two of them can meet."""

from tir.ir.arith import linear, stride
from tir.ir.expr import Expr, Load, Op, Var
from tir.ir.stack import recursive
from tir.ir.tree import touched


def are_apart(first: Load, second: Load, lane: str, lanes: int) -> bool:
    """Whether no lane of one has an element that some lane of the other has."""
    if first.buffer != second.buffer:
        return True
    axes = zip(first.indices, second.indices, strict=True)
    return any(_never_equal(one, other, lane, lanes) for one, other in axes)


def has_own_elements(load: Load, lane: str) -> bool:
    """Whether the lanes' elements are all different, and a constant step apart on each axis."""
    steps = [stride(place, lane) for place in load.indices]
    return None not in steps and any(steps) and not touched(load.indices)


def _never_equal(one: Expr, other: Expr, lane: str, lanes: int) -> bool:
    step, other_step = stride(one, lane), stride(other, lane)
    gap = linear(one).plus(linear(other), -1)
    if step is None or other_step is None or set(gap.terms) - {Var(lane)} or touched(one):
        return False
    places = {gap.constant + step * at for at in range(lanes)}
    return places.isdisjoint(other_step * at for at in range(lanes))


@recursive
def sure_loads(expr: Expr) -> list[Load]:
    """Those that are made whenever the expression is evaluated."""
    match expr:
        case Load():
            return [expr]
        case Op("select" | "and" | "or", (test, *_)):
            return sure_loads(test)
        case Op(_, args):
            return [load for arg in args for load in sure_loads(arg)]
    return []
