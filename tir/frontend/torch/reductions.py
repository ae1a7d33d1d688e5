"""PyTorch's reductions, scans and products."""

import functools
from collections.abc import Sequence
from typing import Any

from tir.frontend.operators import maps, views
from tir.frontend.operators.elements import choose, log_add_exp
from tir.frontend.operators.extents import count_of
from tir.frontend.operators.graph import Tensor
from tir.frontend.operators.reductions import product, reduced
from tir.frontend.operators.updates import cumulative, scanned
from tir.frontend.torch.table import Call, as_tensor, axis_of, lowers
from tir.ir.dtypes import boolean, f64, i32, i64, u8
from tir.ir.expr import Expr, cast, op

Dims = int | Sequence[int] | None
ON_BOOLEANS = {"sum": "any", "max": "any", "prod": "all", "min": "all"}


def _axes(x: Tensor, dims: Dims) -> list[int]:
    """With no dimensions given, it is all of them."""
    if not x.rank or dims is None or dims == []:
        return list(range(x.rank))
    return [dim % x.rank for dim in ([dims] if isinstance(dims, int) else dims)]


def _over(x: Tensor, reducer: str, axes: Sequence[int]) -> Tensor:
    if x.dtype is boolean:
        reducer = ON_BOOLEANS.get(reducer, reducer)
    return reduced(x, reducer, axes) if axes else x


def _reduce(reducer: str, call: Call, x: Tensor, dims: Any = None, *_: Any) -> Tensor:
    """An overload that takes no dimensions may have a type in their place."""
    dims = dims if isinstance(dims, int | list) else None
    total = _over(maps.converted(x, call.dtype), reducer, _axes(x, dims))
    return views.reshaped(total, call.shape)


lowers("sum.default sum.dim_IntList")(functools.partial(_reduce, "sum"))
lowers("prod.default prod.dim_int")(functools.partial(_reduce, "prod"))
lowers("amax max.default")(functools.partial(_reduce, "max"))
lowers("amin min.default")(functools.partial(_reduce, "min"))


def _of_axes(reducer: str, call: Call, x: Tensor, dims: Dims = None, *_: Any) -> Tensor:
    """Here an empty list stands for no axis."""
    x = maps.converted(x, boolean if reducer in ("any", "all") else call.dtype)
    total = _over(x, reducer, [] if dims == [] else _axes(x, dims))
    return views.reshaped(maps.converted(total, call.dtype), call.shape)


for _name in ("any", "all"):
    lowers(f"{_name}.default {_name}.dim {_name}.dims")(functools.partial(_of_axes, _name))
for _name in ("sum", "prod", "amax", "amin"):
    lowers(f"prims.{_name}")(functools.partial(_of_axes, _name.removeprefix("a")))


def _mean_of(x: Tensor, axes: Sequence[int], correction: float = 0) -> Tensor:
    """It keeps the axes, with an extent of 1."""
    count = as_tensor(count_of(x.shape[axis] for axis in axes), x.dtype)
    if correction:
        count = maps.elementwise(lambda n: op("maximum", n - correction, 0), x.dtype, count)
    shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
    return maps.operated("/", x.dtype, views.reshaped(_over(x, "sum", axes), shape), count)


@lowers("mean.default mean.dim")
def _mean(call: Call, x: Tensor, dims: Any = None, *_: Any) -> Tensor:
    axes = _axes(x, dims if isinstance(dims, list) else None)
    mean = _mean_of(maps.converted(x, call.dtype.computed_as), axes)
    return views.reshaped(maps.converted(mean, call.dtype), call.shape)


@lowers("var_mean.correction")
def _var_mean(call: Call, x: Tensor, dims: Dims, correction: Any, *_: Any) -> list[Tensor]:
    """PyTorch's decomposition would compute the mean twice."""
    axes, x = _axes(x, dims), maps.converted(x, call.dtype.computed_as)
    mean = _mean_of(x, axes)
    squares = maps.elementwise(lambda one, centre: (one - centre) ** 2, x.dtype, x, mean)
    variance = _mean_of(squares, axes, 1 if correction is None else correction)
    return [views.reshaped(maps.converted(one, call.dtype), call.shape) for one in (variance, mean)]


lowers("var.correction prims.var")(lambda call, *args: _var_mean(call, *args)[0])


def _position(reducer: str, call: Call, x: Tensor, dim: Dims, *_: Any) -> Tensor:
    return views.reshaped(reduced(x, f"arg{reducer}", _axes(x, dim), i64), call.shape)


def _with_position(reducer: str, call: Call, *args: Any) -> list[Tensor]:
    return [_reduce(reducer, call, *args), _position(reducer, call, *args)]


def _running(reducer: str, call: Call, x: Tensor, dim: int, *_: Any) -> Tensor:
    x = maps.converted(x, call.dtype)
    return cumulative(x, axis_of(dim, x.rank), reducer) if x.rank else x


def _running_with_position(reducer: str, call: Call, x: Tensor, dim: int) -> list[Tensor]:
    """Of equal extremes, and of NaNs, the last one counts."""
    best = _running(reducer, call, x, dim)
    if not x.rank:
        return [best, maps.full((), 0, i64)]

    def if_best(value: Expr, extreme: Expr, position: Expr) -> Expr:
        return choose(op("or", op("==", value, extreme), op("!=", value, value)), position, 0)

    positions = maps.elementwise(if_best, i64, x, best, maps.iota(x.shape, dim))
    return [best, cumulative(positions, dim % x.rank, "max")]


for _name in ("max", "min"):
    lowers(f"arg{_name}")(functools.partial(_position, _name))
    lowers(f"{_name}.dim")(functools.partial(_with_position, _name))
    lowers(f"cum{_name}.default")(functools.partial(_running_with_position, _name))
for _name in ("sum", "prod"):
    lowers(f"cum{_name}.default")(functools.partial(_running, _name))


@lowers("logcumsumexp.default")
def _log_cum_sum_exp(call: Call, x: Tensor, dim: int) -> Tensor:
    wide = maps.converted(x, f64)  # as in eager mode
    return maps.converted(scanned(wide, dim % x.rank, log_add_exp), x.dtype) if x.rank else x


PRODUCTS = {
    "dot.default vdot": "k,k->",
    "mv": "ik,k->i",
    "mm": "ik,kj->ij",
    "bmm": "bik,bkj->bij",
}
# These add a multiple of a tensor to a multiple of the product.
PRODUCTS_WITH_SUM = {
    "addmv": "ik,k->i",
    "addmm": "ik,kj->ij",
    "baddbmm": "bik,bkj->bij",
}


def _contracted(spec: str, call: Call, a: Tensor, b: Tensor) -> Tensor:
    """It is not yet rounded to a small float."""
    operands, result = spec.split("->")
    left, right = operands.split(",")
    return product([(a, left), (b, right)], result, call.dtype.computed_as)


def _product(spec: str, call: Call, a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return maps.converted(_contracted(spec, call, a, b), call.dtype)


def _product_with_sum(spec: str, call: Call, x: Tensor, a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    """PyTorch's decompositions would copy small floats to f32, and multiply by factors of 1."""
    *_, beta, alpha = rest
    total = _scaled(_contracted(spec, call, a, b), alpha)
    if not isinstance(beta, int | float) or beta != 0:  # then even a NaN in `x` is ignored
        total = maps.operated("+", total.dtype, total, _scaled(as_tensor(x, total.dtype), beta))
    return maps.converted(total, call.dtype)


def _scaled(x: Tensor, factor: Any) -> Tensor:
    if isinstance(factor, int | float) and factor == 1:
        return x
    return maps.operated("*", x.dtype, x, as_tensor(factor, x.dtype))


for _names, _spec in PRODUCTS.items():
    lowers(_names)(functools.partial(_product, _spec))
for _names, _spec in PRODUCTS_WITH_SUM.items():
    lowers(_names)(functools.partial(_product_with_sum, _spec))


@lowers("addbmm")
def _sum_of_products(call: Call, x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    """Eager mode rounds its total after each product, which shows in small floats."""
    if not call.dtype.is_small_float or a.shape[0] == 0:
        return _product_with_sum("bik,bkj->ij", call, x, a, b, beta, alpha)
    for at in range(int(a.shape[0])):
        factors = views.picked(a, 0, at), views.picked(b, 0, at)
        x = _product_with_sum("ik,kj->ij", call, x, *factors, 1 if at else beta, alpha)
    return x


@lowers("_int_mm")
def _byte_product(call: Call, a: Tensor, b: Tensor) -> Tensor:
    """x86 multiplies unsigned bytes by signed ones, so `a` gets 128 added, which is then undone."""
    if a.dtype is u8:
        return _product("ik,kj->ij", call, a, b)
    shifted = maps.elementwise(lambda one: cast(one, u8) ^ 128, u8, a)
    columns = reduced(maps.converted(b, i32), "sum", [0])
    total = _product("ik,kj->ij", call, shifted, b)
    return maps.elementwise(lambda whole, column: whole - column * 128, i32, total, columns)


@lowers("_trilinear")
def _trilinear(call: Call, *args: Any) -> Tensor:
    """Each of three operands lacks some of the axes. Two are multiplied first."""
    tensors, lacking, summed = args[:3], args[3:6], args[6]
    rank = tensors[0].rank + len(lacking[0])
    first, second, third = ([a for a in range(rank) if a not in own] for own in lacking)
    kept = [axis for axis in sorted({*first, *second}) if axis in third or axis not in summed]
    partial = product([(tensors[0], first), (tensors[1], second)], kept, call.dtype.computed_as)
    result = [axis for axis in range(rank) if axis not in summed]
    return product([(partial, kept), (tensors[2], third)], result, call.dtype)
