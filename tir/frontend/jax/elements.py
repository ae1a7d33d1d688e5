"""What JAX's elementwise primitives do to one element.

An element has its node's type, with two exceptions that keep masks affine: an integer that is
computed from indices alone stays a weak index while it provably fits its type, and a comparison of
such integers stays a weak truth value.
"""

import functools
import math
from collections.abc import Callable, Sequence

from tir.errors import ProgramError
from tir.frontend.jax.graph import Node
from tir.ir.arith import Ranges, interval, is_affine, simplify
from tir.ir.dtypes import DType, f32, f64, index, promote, truth
from tir.ir.expr import (
    FALSE,
    TRUE,
    Expr,
    Op,
    bitcast,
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
from tir.ir.operators import MATH, ROUNDING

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
ON_FLOATS = {row.jax or row.name: row.name for row in (MATH | ROUNDING).values()}
ON_FLOATS |= {"abs": "abs", "div": "/"}
MOST_FACTORS = 8  # of a power that is written as a product
MOST_WEAK = 2**62  # an integer past this keeps its type, so that 64 bits hold any sum of two
# erfc(z) * exp(z * z) / t as a polynomial in t = 2 / (2 + z), for z from 0 to 10. The highest power
# comes first.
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
    is_weak = dtype.is_integer and abs(number(typed)) < MOST_WEAK
    return number(typed) if is_weak else typed


def _fits(value: Expr, dtype: DType, ranges: Ranges) -> bool:
    low, high = interval(value, ranges)
    least, greatest = dtype.limits
    return bool(max(least, -MOST_WEAK) <= low and high <= min(greatest, MOST_WEAK))


def fitted(value: Expr, dtype: DType, ranges: Ranges) -> Expr:
    """An integer as an element of this type."""
    value = simplify(value, ranges)
    if is_const(value):
        return literal(number(value), dtype)
    return value if is_affine(value) and _fits(value, dtype, ranges) else cast(value, dtype)


def element(node: Node, args: Sequence[Expr], ranges: Ranges) -> Expr:
    """One element of a node, from those of its inputs."""
    match [arg for arg in args if not is_const(arg)]:
        # A mask kept as numbers, such as `tril(ones(...)) == 0`, is worked out for both of its
        # values.
        case [Op("select", (test, *arms)) as mask] if is_affine(test) and all(map(is_const, arms)):
            then, otherwise = ([arm if arg is mask else arg for arg in args] for arm in arms)
            return _choose(test, element(node, then, ranges), element(node, otherwise, ranges))
    value = _apply(node, args, ranges)
    if node.dtype.is_integer:
        return fitted(value, node.dtype, ranges)
    return literal(number(value), node.dtype) if is_const(value) else value


def _apply(node: Node, args: Sequence[Expr], ranges: Ranges) -> Expr:
    name, dtype = node.primitive, node.dtype
    given = node.inputs[-1].dtype if node.inputs else dtype
    match name, args:
        case "convert_element_type", [x]:
            return convert(x, dtype)
        case "select_n", [which, *cases]:
            return _select_n(node, which, cases)
        case "bitcast_convert_type", [x]:
            if given.bytes != dtype.bytes:
                raise ProgramError(
                    f"the JAX primitive {name} is not supported from {given} to {dtype}"
                )
            return bitcast(cast(x, given), dtype)
        case "empty", []:
            return literal(0, dtype)
        case "eq" | "ne" | "xor", [a, b] if given.kind == "b" and is_affine(a) and is_affine(b):
            return _choose(a, b, negate(b)) if name == "eq" else _choose(a, negate(b), b)
        case _ if name in COMPARISONS:
            return op(COMPARISONS[name], *args)
        case "and" | "min" | "mul", _ if dtype.kind == "b":
            return op("and", *args)
        case "or" | "max" | "add", _ if dtype.kind == "b":
            return op("or", *args)
        case "not", [x] if dtype.kind == "b":
            return negate(x)
        case "max", [a, b] if dtype.is_float and const(-math.inf, dtype) in args:
            return b if a == const(-math.inf, dtype) else a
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
        case "round", [x] if node.params["rounding_method"].name != "TO_NEAREST_EVEN":
            return _round_away_from_zero(x, dtype)
    if dtype.is_integer:
        return _on_integers(name, args, dtype, ranges)
    if name in ON_FLOATS:
        return op(ON_FLOATS[name], *args)
    return cast(_FORMULAS[name](*(cast(arg, dtype.computed_as) for arg in args)), dtype)


def _select_n(node: Node, which: Expr, cases: Sequence[Expr]) -> Expr:
    if node.inputs[0].dtype.kind == "b":
        return _choose(which, cases[-1], cases[0])
    chosen = cases[0]
    for at in range(1, len(cases)):
        first = node.params["first_case"] + at * node.params["cases_per_input"]
        chosen = _choose(op(">=", which, first), cases[at], chosen)
    return chosen


def _round_away_from_zero(x: Expr, dtype: DType) -> Expr:
    nearest, half = op("round", x), const(0.5, dtype)
    is_tie = op("==", abs(x - nearest), half)
    away = select(op("<", x, 0), x - half, x + half)
    return select(is_tie, away, nearest)


def convert(x: Expr, dtype: DType) -> Expr:
    """JAX's cast."""
    given = dtype_of(x)
    if dtype.kind == "b":
        return condition(x)
    if given is truth and is_affine(x):
        return select(x, literal(1, dtype), literal(0, dtype))
    if dtype.is_integer and given.is_float:
        return _saturated(x, dtype)
    return x if given is index and dtype.is_integer else cast(x, dtype)


def _saturated(x: Expr, dtype: DType) -> Expr:
    """A float as an integer. One that is out of range becomes the nearest, and NaN becomes 0."""
    wide = promote(dtype_of(x), f32)
    x = cast(x, wide)
    least, greatest = dtype.limits
    result = select(op("==", x, x), cast(x, dtype), const(0, dtype))
    result = select(op("<=", x, const(least, wide)), const(least, dtype), result)
    return select(op(">=", x, const(greatest + 1, wide)), const(greatest, dtype), result)


def _choose(test: Expr, then: Expr, otherwise: Expr) -> Expr:
    """A selection. One between conditions is written in `and` and `or` if that keeps it affine."""
    if then == otherwise:
        return then
    if is_const(test):
        return then if number(test) else otherwise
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
            if interval(a, ranges)[0] >= 0:
                return divide(a, b)
            return select(op("<", a, 0), -divide(-a, b), divide(a, b))
        case "div" | "rem", [a, b]:
            return _truncating_division(name, cast(a, dtype), cast(b, dtype))
        case "shift_right_logical", _:
            return op(">>", *(cast(arg, dtype.unsigned) for arg in args))
        case "shift_right_arithmetic", _:
            return op(">>", *(cast(arg, dtype.signed) for arg in args))
        case "population_count", [x]:  # JAX counts the bits of a two's complement
            return op("popcount", cast(x, dtype.unsigned))
    raise ProgramError(f"the JAX primitive {name} is not supported on {dtype}")


def _truncating_division(name: str, a: Expr, b: Expr) -> Expr:
    """JAX's quotient is rounded towards 0, and has every bit set if the divisor is 0."""
    dtype = dtype_of(a)
    is_floor_too_low: Expr = FALSE
    if dtype.kind == "i":
        signs_differ = op("!=", op("<", a, 0), op("<", b, 0))
        is_floor_too_low = op("and", op("!=", a % b, 0), signs_differ)
    if name == "div":
        quotient = select(is_floor_too_low, a // b + 1, a // b)
        return select(op("==", b, 0), const(-1, dtype), quotient)
    remainder = select(is_floor_too_low, a % b - b, a % b)
    return select(op("==", b, 0), a, remainder)


def _erfc(x: Expr) -> Expr:
    """`1 - erf(x)` would lose all of a small result."""
    if dtype_of(x) is f64:
        raise ProgramError("the JAX primitive erfc is not supported on f64; use erf")
    t = op("/", 2, 2 + abs(x))
    series = const(ERFC[0], f32)
    for factor in ERFC[1:]:
        series = series * t + const(factor, f32)
    tail = op("exp", -(x * x)) * t * series
    # This is `2 - tail` or `tail`, with the tail written once.
    return abs(select(op("<", x, 0), const(2, f32), 0) - tail)


def _sinpi(x: Expr) -> Expr:
    """Whole turns are taken off before the product with pi is rounded."""
    whole = op("round", x)
    return op("sin", (x - whole) * math.pi) * (1 - whole % 2 * 2)


def _cospi(x: Expr) -> Expr:
    within_a_turn = x - op("round", x * 0.5) * 2
    return op("sin", (0.5 - abs(within_a_turn)) * math.pi)


def _remainder(a: Expr, b: Expr) -> Expr:
    """It has the sign of `a`, even of a zero."""
    return abs(a) % abs(b) * _sign(a)


def _sign(x: Expr) -> Expr:
    return select(op(">", x, 0), 1, select(op("<", x, 0), -1, x))


# Functions of floats that take several operators, and so work in 32 bits at least.
_FORMULAS: dict[str, Callable[..., Expr]] = {
    "pow": lambda x, y: op("**", x, y),
    "erfc": _erfc,
    "rem": _remainder,
    "sign": _sign,
    "sinpi": _sinpi,
    "cospi": _cospi,
}
_SPECIAL_CASES = """
    convert_element_type bitcast_convert_type select_n empty clamp square one_minus_square
    integer_pow is_finite shift_right_logical shift_right_arithmetic population_count
""".split()
ELEMENTWISE = {*COMPARISONS, *ARITHMETIC, *BITWISE, *ON_FLOATS, *_FORMULAS, *_SPECIAL_CASES}
