"""Loops and branches over tensors.

A body may use only the tensors that it is given, and ones that belong to no loop.
"""

from collections.abc import Callable, Sequence

from tir.frontend.operators.elements import convert
from tir.frontend.operators.graph import (
    Carried,
    Counter,
    Final,
    Loop,
    Reduction,
    Tensor,
    Update,
    View,
    in_order,
)
from tir.frontend.operators.indices import generic
from tir.frontend.operators.maps import chosen, elementwise, full
from tir.ir.dtypes import boolean, i64
from tir.ir.expr import op

Tensors = Sequence[Tensor]


def repeated(
    count: Tensor,
    firsts: Tensors,
    operands: Tensors,
    body: Callable[[Tensor, Tensors, Tensors], Tensors],
) -> list[Tensor]:
    """The values that a loop carries, after its last iteration.

    `body` is given the iteration's number, the carried values and the operands, and gives the next
    values. What it computes from the operands alone is computed once, before the loop.
    """
    around = max((x.loops for x in (count, *firsts, *operands)), key=len)
    counter = Counter((), i64, (count,), name="count")
    counter.loops = (*around, counter)
    carried = [Carried(x.shape, x.dtype, (counter, x), name="carry") for x in firsts]
    loop = Loop((), boolean, (counter, *carried, *body(counter, carried, operands)))
    finals: list[Tensor] = [Final(x.shape, x.dtype, (loop, x)) for x in carried]
    for tensor in (loop, *finals):
        tensor.loops = around
    return finals


def switched(
    which: Tensor, branches: Sequence[Callable[[Tensors], Tensors]], operands: Tensors
) -> list[Tensor]:
    """The results of the branch with this number, which must exist.

    Cheap branches are all computed. Otherwise each is a loop of one iteration or of none.
    """
    results = [branch(operands) for branch in branches]
    made = set(in_order([x for own in results for x in own])) - set(in_order(operands))
    if not any(isinstance(x, Reduction | Loop | Update) for x in made):
        return [chosen(which, cases) for cases in zip(*results, strict=True)]
    values = [full(x.shape, 0, x.dtype) for x in results[0]]
    for number, branch in enumerate(branches):
        values = _if_chosen(which, number, branch, operands, values)
    return values


def _if_chosen(
    which: Tensor,
    number: int,
    branch: Callable[[Tensors], Tensors],
    operands: Tensors,
    otherwise: Tensors,
) -> list[Tensor]:
    def body(counter: Tensor, carried: Tensors, operands: Tensors) -> Tensors:
        return branch([_inside(counter, x) for x in operands])

    count = elementwise(lambda one: convert(op("==", one, number), i64), i64, which)
    return repeated(count, otherwise, operands, body)


def _inside(counter: Tensor, x: Tensor) -> Tensor:
    """`x`, as a tensor whose readers stay in the loop."""
    return View(x.shape, x.dtype, (x,), tuple(generic(x.shape)), loops=counter.loops)
