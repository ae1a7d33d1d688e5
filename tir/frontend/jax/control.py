"""JAX's loops and branches."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tir.errors import ProgramError
from tir.frontend.jax.values import element_type, extent_of, shape_of
from tir.frontend.operators import maps, views
from tir.frontend.operators.control import Tensors, repeated, switched
from tir.frontend.operators.elements import convert
from tir.frontend.operators.graph import Tensor
from tir.frontend.operators.updates import with_part
from tir.ir.dtypes import i64
from tir.ir.expr import op

Call = Callable[[Any, Tensors], list[Tensor]]  # gives the results of a jaxpr
Params = Mapping[str, Any]


def _open(called: Any) -> Any:
    """JAX 0.10 wraps a jaxpr with its constants."""
    return getattr(called, "jaxpr", called)


def cond(call: Call, params: Params, inputs: Tensors) -> list[Tensor]:
    branches = [functools.partial(call, branch) for branch in params["branches"]]
    return switched(inputs[0], branches, inputs[1:])


def scan(call: Call, params: Params, inputs: Tensors) -> list[Tensor]:
    """The stacked results are carried too, and each iteration fills its row of them."""
    called, length = params["jaxpr"], extent_of(params["length"])
    fixed_count, carried_count = _counts(params, len(inputs))
    fixed, rest = inputs[:fixed_count], inputs[fixed_count:]
    firsts, stacks = rest[:carried_count], rest[carried_count:]
    empty = [
        maps.full((length, *shape_of(row.shape)), 0, element_type(row.dtype, "a result of scan"))
        for row in called.out_avals[carried_count:]
    ]

    def body(counter: Tensor, carried: Tensors, _: Tensors) -> Tensors:
        at = counter
        if params["reverse"]:
            at = maps.elementwise(lambda number: length - 1 - number, i64, counter)
        state = _with_counters(called, fixed_count, carried[:carried_count], firsts, counter)
        results = call(called, [*fixed, *state, *(_row(stack, at) for stack in stacks)])
        rows = zip(carried[carried_count:], results[carried_count:], strict=True)
        return [*results[:carried_count], *(_with_row(stack, at, row) for stack, row in rows)]

    count = maps.of_indices((), i64, lambda _: length)
    return repeated(count, [*firsts, *empty], inputs, body)


def _counts(params: Params, operands: int) -> tuple[int, int]:
    """How many of a scan's operands are fixed, and how many are carried."""
    if "num_consts" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    fixed, carried, _ = params["ft_in"].update(range(operands)).unpack()
    return len(list(fixed)), len(list(carried))


def while_loop(call: Call, params: Params, inputs: Tensors) -> list[Tensor]:
    """Only one that counts up to a bound, as `fori_loop` makes it."""
    test, called = _open(params["cond_jaxpr"]), params["body_jaxpr"]
    test_count, fixed_count = params["cond_nconsts"], params["body_nconsts"]
    fixed, firsts = inputs[test_count:][:fixed_count], inputs[test_count + fixed_count :]
    start, stop = _counted_range(test, called, fixed_count, [*inputs[:test_count], *firsts])

    def body(counter: Tensor, carried: Tensors, _: Tensors) -> Tensors:
        return call(
            called, [*fixed, *_with_counters(called, fixed_count, carried, firsts, counter)]
        )

    count = maps.operated("-", i64, maps.converted(stop, i64), maps.converted(start, i64))
    return repeated(count, firsts, inputs, body)


def _counted_range(test: Any, called: Any, fixed_count: int, inputs: Tensors) -> Tensors:
    """The first value of the counter, and the bound, which the body must leave as it is."""
    carried_count = len(_open(called).outvars)
    steps: dict[int, int | None] = {id(var): 0 for var in test.invars}
    for at, var in enumerate(test.invars[len(test.invars) - carried_count :]):
        steps[id(var)] = _step(_open(called), fixed_count, at)
    values = {id(var): x for var, x in zip(test.invars, inputs, strict=True)}
    match test.eqns:
        case [only] if only.primitive.name == "lt" and only.outvars[0] is test.outvars[0]:
            counter, bound = only.invars
            if steps.get(id(counter)) == 1 and steps.get(id(bound), 0) == 0:
                start = values[id(counter)]
                return start, values.get(id(bound)) or maps.full((), bound.val, start.dtype)
    raise ProgramError(
        "the JAX primitive while is supported only if it counts up to a bound, as fori_loop does"
    )


def _step(jaxpr: Any, fixed_count: int, at: int) -> int | None:
    """By how much each iteration raises a carried value, if that is a constant integer."""
    before, after = jaxpr.invars[fixed_count + at], jaxpr.outvars[at]
    if after is before:
        return 0
    if before.aval.shape or getattr(before.aval.dtype, "kind", "") != "i":
        return None
    for equation in jaxpr.eqns:
        if equation.primitive.name == "add" and equation.outvars[0] is after:
            first, second = equation.invars
            if first is before and hasattr(second, "val"):
                return int(second.val)
    return None


def _with_counters(
    called: Any, fixed_count: int, carried: Tensors, firsts: Tensors, counter: Tensor
) -> list[Tensor]:
    """A carried value that only counts becomes a formula, so that it can be an affine index."""

    def counting(first: Tensor, step: int) -> Tensor:
        def function(start: Any, number: Any) -> Any:
            return op("+", start, convert(number * step, first.dtype))

        return maps.elementwise(function, first.dtype, first, counter)

    values = []
    for at, (x, first) in enumerate(zip(carried, firsts, strict=True)):
        step = _step(_open(called), fixed_count, at)
        values.append(x if step is None else counting(first, step) if step else first)
    return values


def _row(stack: Tensor, at: Tensor) -> Tensor:
    shape = stack.shape[1:]
    return maps.gathered(stack, [at, *(maps.iota(shape, axis) for axis in range(len(shape)))])


def _with_row(stack: Tensor, at: Tensor, row: Tensor) -> Tensor:
    return with_part(stack, views.with_axis(row, 0), [at, *[maps.full((), 0, i64)] * row.rank])


CONTROL: dict[str, Callable[[Call, Params, Sequence[Tensor]], list[Tensor]]] = {
    "cond": cond,
    "scan": scan,
    "while": while_loop,
}
