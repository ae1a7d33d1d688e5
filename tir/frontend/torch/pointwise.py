"""PyTorch's elementwise operators. Those that are left out decompose into these."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.inductor_prims  # it defines prims.fma, which Dynamo writes for optimizers
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from tir.errors import ProgramError
from tir.frontend.operators import elements, maps, special
from tir.frontend.operators.elements import choose, on_bits, operate
from tir.frontend.operators.graph import Tensor
from tir.frontend.operators.views import broadcast_to
from tir.frontend.torch.table import DIVISOR_FAULT, Call, as_tensor, lowers
from tir.frontend.torch.values import element_type
from tir.ir.dtypes import DType, boolean, f32
from tir.ir.expr import Expr, bitcast, cast, const, dtype_of, op, rounded, select
from tir.ir.operators import MATH, ROUNDING

Function = Callable[..., Expr]
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
BITWISE = {
    "bitwise_and prims.bitwise_and": "&",
    "bitwise_or prims.bitwise_or": "|",
    "bitwise_xor prims.bitwise_xor": "^",
    "bitwise_not prims.bitwise_not": "~",
    "bitwise_left_shift __lshift__": "<<",
    "bitwise_right_shift __rshift__": ">>",
}


def _computed(
    call: Call, function: Function, *operands: Any, keeps_numbers: bool = False
) -> Tensor:
    """Operands take the result's type. Small floats are then computed in f32, and rounded once.

    With `keeps_numbers`, a plain number skips the first of those conversions, as it does in
    PyTorch's own arithmetic.
    """
    dtype, working = call.dtype, call.dtype.computed_as
    inputs = []
    for operand in operands:
        is_number = not isinstance(operand, Tensor) or (
            operand.rank == 0 and operand is operands[-1]
        )
        inputs.append(as_tensor(operand, working if keeps_numbers and is_number else dtype))
    if working is dtype:
        return maps.elementwise(function, dtype, *inputs)

    def widened(*args: Expr) -> Expr:
        return cast(function(*(cast(arg, working) for arg in args)), dtype)

    return maps.elementwise(widened, dtype, *inputs)


def _enter(names: str, function: Function) -> None:
    lowers(names)(lambda call, *operands: _computed(call, function, *operands))


def _times(a: Expr, b: Expr) -> Expr:
    """Eager mode stores each product, so none is fused with a later addition."""
    return rounded(operate("*", a, b))


def _sign(x: Expr) -> Expr:
    """Of NaN it is 0."""
    if dtype_of(x).kind == "b":
        return x
    return select(op(">", x, 0), const(1, dtype_of(x)), select(op("<", x, 0), _minus_one(x), 0))


def _minus_one(like: Expr) -> Expr:
    return const(-1, dtype_of(like))


def _truncated(x: Expr) -> Expr:
    return select(op("<", x, 0), op("ceil", x), op("floor", x)) if dtype_of(x).is_float else x


def _ignoring_nan(name: str, a: Expr, b: Expr) -> Expr:
    return choose(op("!=", a, a), b, choose(op("!=", b, b), a, operate(name, a, b)))


def _hypot(a: Expr, b: Expr) -> Expr:
    """No square is formed that could overflow."""
    most, least = op("maximum", abs(a), abs(b)), op("minimum", abs(a), abs(b))
    length = select(op("==", most, 0), 0, most * op("sqrt", 1 + (least / most) ** 2))
    is_infinite = op(
        "or", op("==", abs(a), const(math.inf, f32)), op("==", abs(b), const(math.inf, f32))
    )
    return select(is_infinite, const(math.inf, dtype_of(a)), length)


for _name in (*MATH, *ROUNDING, "abs", "neg", "maximum", "minimum"):
    if _name != "round":
        _enter(_name, functools.partial(operate, _name))
    if hasattr(torch.ops.prims, _name):
        _enter(f"prims.{_name}", functools.partial(operate, _name))
_enter("round.default", functools.partial(op, "round"))
_enter("prims.add", functools.partial(operate, "+"))
_enter("prims.sub", functools.partial(operate, "-"))
_enter("prims.fma", lambda a, b, c: a * b + c)
_enter("reciprocal prims.reciprocal", lambda x: 1 / x)
_enter("relu", lambda x: operate("maximum", x, elements.literal(0, dtype_of(x))))
_enter("sign sgn prims.sign", _sign)
_enter("trunc prims.trunc", _truncated)
_enter("fmax prims.fmax", functools.partial(_ignoring_nan, "maximum"))
_enter("fmin prims.fmin", functools.partial(_ignoring_nan, "minimum"))
_enter("clamp_min", functools.partial(operate, "maximum"))
_enter("clamp_max", functools.partial(operate, "minimum"))
_enter("hypot prims.hypot", _hypot)
_enter("erfc prims.erfc", special.erfc)
_enter("prims.cbrt", special.cube_root)
_enter(
    "angle",
    lambda x: select(op("<", x, 0), const(math.pi, dtype_of(x)), select(op("==", x, x), 0, x)),
)


def _enter_on_tensors(names: str, function: Callable[[Tensor], Tensor]) -> None:
    lowers(names)(lambda call, x: function(as_tensor(x, call.dtype)))


_enter_on_tensors("lgamma prims.lgamma", special.log_gamma)
_enter_on_tensors("digamma prims.digamma", functools.partial(special.digamma, at_zero=-math.inf))
_enter_on_tensors("erfinv prims.erf_inv", special.inverse_erf)


def _on_bits(name: str, call: Call, *operands: Any) -> Tensor:
    return _computed(call, functools.partial(on_bits, name, call.dtype), *operands)


def _compare(name: str, call: Call, *operands: Any) -> Tensor:
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH
    _, common = elementwise_dtypes(*call.examples, type_promotion_kind=kind)
    dtype = element_type(common)
    return maps.operated(name, boolean, *(as_tensor(operand, dtype) for operand in operands))


for _names, _symbol in BITWISE.items():
    lowers(_names)(functools.partial(_on_bits, _symbol))
for _name, _symbol in COMPARISONS.items():
    lowers(f"{_name} prims.{_name}")(functools.partial(_compare, _symbol))


@lowers("add.Tensor add.Scalar sub.Tensor sub.Scalar")
def _add(call: Call, a: Any, b: Any, alpha: Any) -> Tensor:
    name = "+" if call.operator.overloadpacket is torch.ops.aten.add else "-"
    if isinstance(alpha, int | float) and alpha == 1:
        return _computed(call, functools.partial(operate, name), a, b, keeps_numbers=True)

    def scaled(x: Expr, factor: Expr, y: Expr) -> Expr:
        return operate(name, x, operate("*", factor, y))

    return _computed(call, scaled, a, alpha, b, keeps_numbers=True)


@lowers("mul.Tensor mul.Scalar prims.mul")
def _multiply(call: Call, a: Any, b: Any) -> Tensor:
    return _computed(call, _times, a, b, keeps_numbers=True)


def _divisor(value: Any, dtype: DType) -> Any:
    """An integer must not be 0."""
    if dtype.is_float or (isinstance(value, int) and const(value, dtype) != const(0, dtype)):
        return value
    return maps.checked(as_tensor(value, dtype), lambda one: op("!=", one, 0), DIVISOR_FAULT)


@lowers("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide prims.div")
def _divide(call: Call, a: Any, b: Any, mode: str | None = None) -> Tensor:
    dtype = call.dtype

    def quotient(x: Expr, y: Expr) -> Expr:
        if mode == "floor":
            return op("//", x, y)
        if not dtype.is_float:
            return elements.toward_zero("//", x, y, dtype)
        return _truncated(cast(op("/", x, y), dtype)) if mode else op("/", x, y)

    return _computed(call, quotient, a, _divisor(b, dtype), keeps_numbers=True)


@lowers("floor_divide")
def _floor_divide(call: Call, a: Any, b: Any) -> Tensor:
    return _divide(call, a, b, "floor")


@lowers("remainder prims.remainder")
def _remainder(call: Call, a: Any, b: Any) -> Tensor:
    return _computed(call, functools.partial(op, "%"), a, _divisor(b, call.dtype))


@lowers("fmod prims.fmod")
def _fmod(call: Call, a: Any, b: Any) -> Tensor:
    on_integers = functools.partial(elements.toward_zero, "%", dtype=call.dtype)
    function = elements.fmod if call.dtype.is_float else on_integers
    return _computed(call, function, a, _divisor(b, call.dtype))


@lowers("pow prims.pow")
def _power(call: Call, base: Any, exponent: Any) -> Tensor:
    working = call.dtype.computed_as
    if isinstance(exponent, int | float):
        if working.is_float and exponent in (0.5, -0.5):
            return _computed(call, functools.partial(op, "sqrt" if exponent > 0 else "rsqrt"), base)
        if exponent in range(-2 if working.is_float else 0, 4):
            return _computed(
                call, lambda x: rounded(elements.power(x, int(exponent), working)), base
            )
    return _computed(call, lambda x, y: cast(x, working) ** cast(y, working), base, exponent)


@lowers("round.decimals")
def _round(call: Call, x: Tensor, decimals: int) -> Tensor:
    scale = const(10.0 ** abs(decimals), call.dtype.computed_as)
    if not call.dtype.is_float:
        raise ProgramError("integers are not rounded to decimals")
    if decimals < 0:
        return _computed(call, lambda one: op("round", op("/", one, scale)) * scale, x)
    return _computed(call, lambda one: op("/", op("round", one * scale), scale), x)


@lowers("clamp")
def _clamp(call: Call, x: Tensor, *bounds: Any) -> Tensor:
    for name, bound in zip(("maximum", "minimum"), bounds, strict=True):
        if bound is not None:
            x = _computed(call, functools.partial(operate, name), x, bound)
    return x


@lowers("where.self prims.where")
def _where(call: Call, test: Any, then: Any, otherwise: Any) -> Tensor:
    cases = as_tensor(then, call.dtype), as_tensor(otherwise, call.dtype)
    return maps.where(as_tensor(test, boolean), *cases)


@lowers("nextafter prims.nextafter")
def _next_after(call: Call, *operands: Any) -> Tensor:
    inputs = (as_tensor(operand, call.dtype) for operand in operands)
    return maps.elementwise(special.next_after, call.dtype, *inputs)


@lowers("prims.isfinite")
def _is_finite(call: Call, x: Tensor) -> Tensor:
    return maps.elementwise(elements.is_finite, boolean, x)


@lowers("signbit prims.signbit")
def _sign_bit(call: Call, x: Tensor) -> Tensor:
    def is_negative(one: Expr) -> Expr:
        return op("<", bitcast(one, x.dtype.signed) if x.dtype.is_float else one, 0)

    return maps.elementwise(is_negative, boolean, x)


@lowers("_to_copy prims.convert_element_type clone prims.clone lift_fresh_copy prims.copy_strided")
def _copy(call: Call, x: Any, *_: Any) -> Tensor:
    source = call.examples[0]
    if isinstance(source, torch.Tensor) and source.device != call.first_result.device:
        raise ProgramError("it copies between devices")
    return as_tensor(x, call.dtype)


@lowers("copy.default fill.Scalar fill.Tensor prims.fill")
def _fill(call: Call, x: Tensor, value: Any, *_: Any) -> Tensor:
    return broadcast_to(as_tensor(value, call.dtype), call.shape)
