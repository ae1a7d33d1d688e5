"""What JAX's elementwise primitives do to one element.

An element has its node's type, with two exceptions that keep masks affine: an integer that is
computed from indices alone stays a weak index while it provably fits its type, and a comparison of
such integers stays a weak truth value.
"""

import functools
import math
from collections.abc import Callable, Sequence

from tir.errors import ProgramError
from tir.frontend.jax.bits import reinterpreted
from tir.frontend.jax.graph import Node
from tir.ir.arith import Ranges, interval, is_affine, simplify
from tir.ir.dtypes import STRONG, DType, f32, f64, index, promote, truth
from tir.ir.expr import (
    FALSE,
    TRUE,
    Expr,
    Op,
    cast,
    condition,
    const,
    dtype_of,
    is_const,
    negate,
    number,
    op,
    select,
)

COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
ARITHMETIC = {
    "add": "+",
    "add_any": "+",
    "sub": "-",
    "mul": "*",
    "neg": "neg",
    "max": "maximum",
    "min": "minimum",
}
BITWISE = {"and": "&", "or": "|", "xor": "^", "not": "~", "shift_left": "<<"}
SAME_NAME = ("exp", "exp2", "log", "tanh", "erf", "sqrt", "rsqrt", "sin", "cos", "floor", "ceil")
MOST_FACTORS = 8  # of a power that is written as a product
# erfc(z) * exp(z * z) / t as a polynomial in t = 2 / (2 + z), for z from 0 to 10, highest power
# first
ERFC = (
    -0.060107943,
    0.2894429,
    -0.49682394,
    0.28850976,
    -0.033396002,
    0.20535941,
    0.24247958,
    0.28245384,
    0.28208235,
)


def literal(value: object, dtype: DType) -> Expr:
    typed = const(value, dtype)
    if dtype.kind == "b":
        return TRUE if number(typed) else FALSE
    return number(typed) if dtype.is_integer and abs(number(typed)) < 2**62 else typed


def _fits(value: Expr, dtype: DType, ranges: Ranges) -> bool:
    (low, high), (least, greatest) = interval(value, ranges), dtype.limits
    return bool(max(least, -(2**62)) <= low and high <= min(greatest, 2**62))


def fitted(value: Expr, dtype: DType, ranges: Ranges) -> Expr:
    """An integer as an element of this type."""
    if is_const(value := simplify(value, ranges)):
        return literal(number(value), dtype)
    return value if is_affine(value) and _fits(value, dtype, ranges) else cast(value, dtype)


def element(node: Node, args: Sequence[Expr], ranges: Ranges) -> Expr:
    """One element of a node, from those of its inputs."""
    varying = [arg for arg in args if not is_const(arg)]
    match varying:
        # A mask kept as numbers, such as `tril(ones(...)) == 0`, is worked out for both of its
        # values.
        case [Op("select", (test, *arms)) as mask] if is_affine(test) and all(map(is_const, arms)):
            then, otherwise = (
                element(node, [arm if arg is mask else arg for arg in args], ranges) for arm in arms
            )
            return _choose(test, then, otherwise)
    value = _apply(node, args, ranges)
    if node.dtype.is_integer:
        return fitted(value, node.dtype, ranges)
    return literal(number(value), node.dtype) if is_const(value) else value


def _apply(node: Node, args: Sequence[Expr], ranges: Ranges) -> Expr:
    name, dtype, given = (
        node.primitive,
        node.dtype,
        (node.inputs[-1] if node.inputs else node).dtype,
    )
    match name, args:
        case "convert_element_type", [x]:
            return convert(x, dtype)
        case "select_n", [which, *cases]:
            if node.inputs[0].dtype.kind == "b":
                return _choose(which, cases[-1], cases[0])
            chosen = cases[0]
            for at in range(1, len(cases)):
                first = node.params["first_case"] + at * node.params["cases_per_input"]
                chosen = _choose(op(">=", which, first), cases[at], chosen)
            return chosen
        case "bitcast_convert_type", [x]:
            return reinterpreted(cast(x, given), dtype)
        case "empty", []:
            return literal(0, dtype)
        case "eq" | "ne" | "xor", [a, b] if given.kind == "b" and is_affine(a) and is_affine(b):
            return _choose(a, b, negate(b)) if name == "eq" else _choose(a, negate(b), b)
        case _ if name in COMPARISONS:
            return op(COMPARISONS[name], *args)
        case "and" | "min" | "mul" | "or" | "max" | "add", _ if dtype.kind == "b":
            return op("and" if name in ("and", "min", "mul") else "or", *args)
        case "not", [x] if dtype.kind == "b":
            return negate(x)
        case "max", [a, b] if (lowest := const(-math.inf, dtype)) in args and dtype.is_float:
            return b if a == lowest else a
        case "mul", _ if given is not dtype:
            return op("*", *(convert(arg, dtype) for arg in args))
        case _ if name in ARITHMETIC:
            exact = op(ARITHMETIC[name], *args)
            may_wrap = dtype_of(exact) is index and not _fits(exact, dtype, ranges)
            return op(ARITHMETIC[name], *(cast(arg, dtype) for arg in args)) if may_wrap else exact
        case _ if name in BITWISE:
            return op(BITWISE[name], *(cast(arg, dtype) for arg in args))
        case "clamp", [low, x, high]:
            return op("minimum", op("maximum", x, low), high)
        case "square", [x]:
            return _power(x, 2, dtype)
        case "one_minus_square", [x]:
            return (1 + cast(x, dtype)) * (1 - cast(x, dtype))
        case "integer_pow", [x]:
            return _power(x, node.params["y"], dtype)
        case "is_finite", [x]:
            return op("<", abs(x), const(math.inf, given))
        case "round", [x]:
            nearest, half = op("round", x), const(0.5, dtype)
            away = select(
                op("==", abs(x - nearest), half), select(op("<", x, 0), x - half, x + half), nearest
            )
            return nearest if node.params["rounding_method"].name == "TO_NEAREST_EVEN" else away
    if dtype.is_integer:
        return _on_integers(name, args, dtype, ranges)
    if name in SAME_NAME or name in ("abs", "div"):
        return op("/" if name == "div" else name, *args)
    return cast(_FORMULAS[name](*(cast(arg, promote(dtype, f32)) for arg in args)), dtype)


def convert(x: Expr, dtype: DType) -> Expr:
    """JAX's cast: a float saturates, and NaN becomes 0."""
    given = dtype_of(x)
    if dtype.kind == "b":
        return condition(x)
    if given is truth and is_affine(x):
        return select(x, literal(1, dtype), literal(0, dtype))
    if dtype.is_integer and given.is_float:
        x, (least, greatest) = cast(x, wide := promote(given, f32)), dtype.limits
        inside = select(op("==", x, x), cast(x, dtype), const(0, dtype))
        inside = select(op("<=", x, const(least, wide)), const(least, dtype), inside)
        return select(op(">=", x, const(greatest + 1, wide)), const(greatest, dtype), inside)
    return x if given is index and dtype.is_integer else cast(x, dtype)


def _choose(test: Expr, then: Expr, otherwise: Expr) -> Expr:
    if then == otherwise or is_const(test):
        return then if then == otherwise or number(test) else otherwise
    if dtype_of(then).kind != "b":
        return select(test, then, otherwise)
    if is_const(then):
        return op("or", test, otherwise) if number(then) else op("and", negate(test), otherwise)
    if is_const(otherwise):
        return _choose(negate(test), otherwise, then)
    both = op("or", op("and", test, then), op("and", negate(test), otherwise))
    return both if is_affine(both) else select(test, then, otherwise)


def _power(x: Expr, exponent: int, dtype: DType) -> Expr:
    if exponent < 0:
        return op("/", const(1, dtype), _power(x, -exponent, dtype))
    if exponent < 2:
        return x if exponent else literal(1, dtype)
    if exponent > MOST_FACTORS and dtype.is_float:
        return cast(cast(x, promote(dtype, f32)) ** exponent, dtype)
    root = _power(cast(x, dtype), exponent // 2, dtype)
    return cast(x, dtype) * (root * root) if exponent % 2 else root * root


def _on_integers(name: str, args: Sequence[Expr], dtype: DType, ranges: Ranges) -> Expr:
    match name, args:
        case "abs", [x]:
            return op("maximum", x, -x) if dtype_of(x) is index else abs(x)
        case "sign", [x]:
            return op("minimum", x if dtype.kind == "u" else op("maximum", x, -1), 1)
        case "div" | "rem", [a, b] if isinstance(b, int) and b > 0 and dtype_of(a) is index:
            divide = functools.partial(op, "//" if name == "div" else "%")
            return (
                divide(a, b)
                if interval(a, ranges)[0] >= 0
                else select(op("<", a, 0), -divide(-a, b), divide(a, b))
            )
        case (
            "div" | "rem",
            _,
        ):  # the quotient is rounded towards 0, and has every bit set if the divisor is 0
            a, b = (cast(arg, dtype) for arg in args)
            too_low = (
                op("and", op("!=", a % b, 0), op("!=", op("<", a, 0), op("<", b, 0)))
                if dtype.kind == "i"
                else FALSE
            )
            if name == "div":
                return select(op("==", b, 0), const(-1, dtype), select(too_low, a // b + 1, a // b))
            return select(op("==", b, 0), a, select(too_low, a % b - b, a % b))
        case "shift_right_logical" | "shift_right_arithmetic", _:
            kind = "u" if name.endswith("logical") else "i"
            shifted = next(one for one in STRONG if (one.kind, one.bytes) == (kind, dtype.bytes))
            return op(">>", *(cast(arg, shifted) for arg in args))
    raise ProgramError(f"the JAX primitive {name} is not supported on {dtype}")


def _erfc(x: Expr) -> Expr:
    """`1 - erf(x)` would lose all of a small result."""
    if dtype_of(x) is f64:
        raise ProgramError("the JAX primitive erfc is not supported on f64; use erf")
    t = op("/", 2, 2 + abs(x))
    series = functools.reduce(
        lambda total, term: total * t + term, (const(term, f32) for term in ERFC)
    )
    tail = op("exp", -(x * x)) * t * series
    return abs(
        select(op("<", x, 0), const(2, f32), 0) - tail
    )  # `2 - tail` or `tail`, with the tail written once


def _log1p(x: Expr) -> Expr:
    """The quotient makes up for the rounding of `1 + x`."""
    is_itself = op("or", op("==", 1 + x, 1), op("==", x, const(math.inf, dtype_of(x))))
    return select(is_itself, x, op("log", 1 + x) * op("/", x, 1 + x - 1))


def _log2(x: Expr) -> Expr:
    """It is exact for a power of 2. For f32, rounding the result from f64 sees to that."""
    close = op("log", cast(x, f64)) * const(1 / math.log(2), f64)
    if dtype_of(x) is not f64:
        return close
    whole = op("round", close)
    return select(op("==", op("**", const(2, f64), whole), x), whole, close)


def _sinpi(x: Expr) -> Expr:
    """Whole turns are taken off before the product with pi is rounded."""
    whole = op("round", x)
    return op("sin", (x - whole) * math.pi) * (1 - whole % 2 * 2)


def _cospi(x: Expr) -> Expr:
    within_a_turn = x - op("round", x * 0.5) * 2
    return op("sin", (0.5 - abs(within_a_turn)) * math.pi)


def _expm1(x: Expr) -> Expr:
    t = op("tanh", op("/", x, 2))
    return select(op("<", abs(x), 1), op("/", 2 * t, 1 - t), op("exp", x) - 1)


def _remainder(a: Expr, b: Expr) -> Expr:
    """It has the sign of `a`, even of a zero."""
    return abs(a) % abs(b) * _sign(a)


def _sign(x: Expr) -> Expr:
    return select(op(">", x, 0), 1, select(op("<", x, 0), -1, x))


# Functions of floats that take several operators, and so work in 32 bits at least.
_FORMULAS: dict[str, Callable[..., Expr]] = {
    "logistic": lambda x: op("/", 1, 1 + op("exp", -x)),
    "tan": lambda x: op("/", op("sin", x), op("cos", x)),
    "pow": lambda x, y: op("**", x, y),
    "erfc": _erfc, "log1p": _log1p, "expm1": _expm1, "rem": _remainder, "sign": _sign,
    "log2": _log2, "sinpi": _sinpi, "cospi": _cospi,
}  # fmt: skip
ELEMENTWISE = {
    *COMPARISONS, *ARITHMETIC, *BITWISE, *SAME_NAME, *_FORMULAS, "convert_element_type", "select_n", "clamp", "square",
    "integer_pow", "is_finite", "round", "abs", "div", "shift_right_logical", "shift_right_arithmetic", "one_minus_square",
    "bitcast_convert_type", "empty",
}  # fmt: skip
