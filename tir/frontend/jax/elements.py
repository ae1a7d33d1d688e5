"""What JAX's elementwise primitives do to one element."""

import functools
import math
from collections.abc import Callable

from tir.errors import ProgramError
from tir.frontend.jax.values import Equation
from tir.frontend.operators import elements, special
from tir.frontend.operators.elements import choose, on_bits, operate, power
from tir.frontend.operators.graph import Tensor
from tir.frontend.operators.maps import elementwise
from tir.ir.dtypes import DType, f32, promote
from tir.ir.expr import Expr, bitcast, cast, const, dtype_of, op, select
from tir.ir.operators import MATH, ROUNDING

OPERATORS = {
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
    "add": "+",
    "add_any": "+",
    "sub": "-",
    "mul": "*",
    "neg": "neg",
    "abs": "abs",
    "max": "maximum",
    "min": "minimum",
}
BITWISE = {"and": "&", "or": "|", "xor": "^", "not": "~", "shift_left": "<<"}
ON_FLOATS = {row.jax or row.name: row.name for row in (MATH | ROUNDING).values()} | {"div": "/"}


def lower(equation: Equation, *inputs: Tensor) -> Tensor:
    function = functools.partial(_element, equation, inputs[-1].dtype)
    return elementwise(function, equation.dtype, *inputs)


def _element(equation: Equation, given: DType, *args: Expr) -> Expr:
    """`given` is the type of the last operand."""
    name, params, _, dtype = equation
    match name, args:
        case "convert_element_type", [x]:
            return convert(x, dtype)
        case "bitcast_convert_type", [x]:
            if given.bytes != dtype.bytes:
                raise ProgramError(
                    f"the JAX primitive {name} is not supported from {given} to {dtype}"
                )
            return bitcast(cast(x, given), dtype)
        case "mul", _ if given is not dtype:
            return op("*", *(convert(arg, dtype) for arg in args))
        case _ if name in OPERATORS:
            return operate(OPERATORS[name], *args)
        case _ if name in BITWISE:
            return on_bits(BITWISE[name], dtype, *args)
        case "clamp", [low, x, high]:
            return op("minimum", op("maximum", x, low), high)
        case "square", [x]:
            return power(x, 2, dtype)
        case "one_minus_square", [x]:
            return (1 + cast(x, dtype)) * (1 - cast(x, dtype))
        case "integer_pow", [x]:
            return power(x, params["y"], dtype)
        case "is_finite", [x]:
            return elements.is_finite(x)
        case "nextafter", [x, towards]:
            return cast(special.next_after(x, towards), dtype)
        case "round", [x] if params["rounding_method"].name != "TO_NEAREST_EVEN":
            return _round_away_from_zero(x, dtype)
    if dtype.is_integer:
        return _on_integers(name, dtype, *args)
    if name in ON_FLOATS:
        return op(ON_FLOATS[name], *args)
    return cast(_FORMULAS[name](*(cast(arg, dtype.computed_as) for arg in args)), dtype)


def _round_away_from_zero(x: Expr, dtype: DType) -> Expr:
    nearest, half = op("round", x), const(0.5, dtype)
    is_tie = op("==", abs(x - nearest), half)
    away = select(op("<", x, 0), x - half, x + half)
    return select(is_tie, away, nearest)


def convert(x: Expr, dtype: DType) -> Expr:
    """JAX's cast."""
    is_truncated = dtype.is_integer and dtype_of(x).is_float
    return _saturated(x, dtype) if is_truncated else elements.convert(x, dtype)


def _saturated(x: Expr, dtype: DType) -> Expr:
    """A float as an integer. One that is out of range becomes the nearest, and NaN becomes 0."""
    wide = promote(dtype_of(x), f32)
    x = cast(x, wide)
    least, greatest = dtype.limits
    result = select(op("==", x, x), cast(x, dtype), const(0, dtype))
    result = select(op("<=", x, const(least, wide)), const(least, dtype), result)
    return select(op(">=", x, const(greatest + 1, wide)), const(greatest, dtype), result)


def _on_integers(name: str, dtype: DType, *args: Expr) -> Expr:
    match name, args:
        case "sign", [x]:
            return elements.integer_sign(x, dtype)
        case "div" | "rem", [a, b]:  # with a divisor of 0, the quotient has every bit set
            value = elements.toward_zero("//" if name == "div" else "%", a, b, dtype)
            return choose(op("==", b, 0), const(-1, dtype) if name == "div" else a, value)
        case "pow", [x, exponent]:
            return cast(x, dtype) ** cast(exponent, dtype)
        case "shift_right_logical", _:
            return on_bits(">>", dtype.unsigned, *args)
        case "shift_right_arithmetic", _:
            return on_bits(">>", dtype.signed, *args)
        case "population_count", [x]:  # JAX counts the bits of a two's complement
            return on_bits("popcount", dtype.unsigned, x)
        case "clz", [x]:
            return _leading_zeros(cast(x, dtype.unsigned))
    raise ProgramError(f"the JAX primitive {name} is not supported on {dtype}")


def _leading_zeros(x: Expr) -> Expr:
    bits = 8 * dtype_of(x).bytes
    for step in range(bits.bit_length() - 1):  # this sets every bit below the highest
        x = x | x >> 2**step
    return op("popcount", ~x)


def _sinpi(x: Expr) -> Expr:
    """Whole turns are taken off before the product with pi is rounded."""
    whole = op("round", x)
    return op("sin", (x - whole) * math.pi) * (1 - whole % 2 * 2)


def _cospi(x: Expr) -> Expr:
    within_a_turn = x - op("round", x * 0.5) * 2
    return op("sin", (0.5 - abs(within_a_turn)) * math.pi)


# Functions of floats that take several operators, and so work in 32 bits at least.
_FORMULAS: dict[str, Callable[..., Expr]] = {
    "pow": lambda x, y: op("**", x, y),
    "rem": elements.fmod,
    "sign": elements.sign,
    "sinpi": _sinpi,
    "cospi": _cospi,
    "cbrt": special.cube_root,
    "erfc": special.erfc,
}
_SPECIAL_CASES = """
    convert_element_type bitcast_convert_type clamp square one_minus_square integer_pow is_finite
    nextafter shift_right_logical shift_right_arithmetic population_count clz
""".split()
ELEMENTWISE = {*OPERATORS, *BITWISE, *ON_FLOATS, *_FORMULAS, *_SPECIAL_CASES}
