"""Arithmetic on the elements of tensors.

An element has its tensor's type, with two exceptions that keep masks affine: an integer that is
computed from indices alone stays a weak index while it provably fits its type, and a comparison of
such integers stays a weak truth value.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tir.ir.arith import Ranges, is_affine, simplify
from tir.ir.dtypes import DType, f32, index, promote, truth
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
from tir.ir.intervals import is_within
from tir.ir.magnitudes import MOST_SIZE, bounds

MOST_FACTORS = 8  # of a power that is written as a product
ON_BOOLEANS = {"+": "or", "|": "or", "maximum": "or", "*": "and", "&": "and", "minimum": "and"}


def literal(value: object, dtype: DType) -> Expr:
    typed = const(value, dtype)
    if dtype.kind == "b":
        return TRUE if number(typed) else FALSE
    is_weak = dtype.is_integer and abs(number(typed)) <= MOST_SIZE
    return number(typed) if is_weak else typed


class Scope(NamedTuple):
    """What is known of the indices where an element is computed."""

    ranges: Ranges
    most_size: int


def fitted(value: Expr, dtype: DType, scope: Scope) -> Expr:
    """An integer as an element of this type."""
    value = simplify(value, scope.ranges)
    if is_const(value):
        return literal(number(value), dtype)
    is_weak = is_affine(value) and is_within(bounds(value, *scope), dtype.limits)
    return value if is_weak else cast(value, dtype)


def applied(
    function: Callable[..., Expr], args: Sequence[Expr], dtype: DType, scope: Scope
) -> Expr:
    """A function of elements, as an element of this type."""
    match [arg for arg in args if not is_const(arg)]:
        # A mask kept as numbers, such as `tril(ones(...)) == 0`, is worked out for both of its
        # values.
        case [Op("select", (test, *arms)) as mask] if is_affine(test) and all(map(is_const, arms)):
            cases = ([arm if arg is mask else arg for arg in args] for arm in arms)
            return choose(test, *(applied(function, case, dtype, scope) for case in cases))
    value = function(*args)
    if dtype.is_integer:
        return fitted(value, dtype, scope)
    return literal(number(value), dtype) if is_const(value) else value


def convert(x: Expr, dtype: DType) -> Expr:
    """A cast that keeps indices weak. `applied` then narrows those that may not fit."""
    given = dtype_of(x)
    if dtype.kind == "b":
        return condition(x)
    if given is truth and is_affine(x):
        return select(x, literal(1, dtype), literal(0, dtype))
    return x if given is index and dtype.is_integer else cast(x, dtype)


def operate(name: str, *args: Expr) -> Expr:
    """One of the language's operators, on operands of one type."""
    if all(dtype_of(arg).kind == "b" for arg in args):
        if name in ON_BOOLEANS:
            return op(ON_BOOLEANS[name], *args)
        if name == "~":
            return negate(*args)
        if name in ("==", "!=", "^") and all(map(is_affine, args)):
            a, b = args
            return choose(a, b, negate(b)) if name == "==" else choose(a, negate(b), b)
    if name == "maximum" and dtype_of(args[0]).is_float:
        lowest = const(-math.inf, dtype_of(args[0]))
        if lowest in args:
            return args[1] if args[0] == lowest else args[0]
    if name == "abs" and dtype_of(args[0]) is index:
        return op("maximum", args[0], -args[0])
    return op(name, *args)


def on_bits(name: str, dtype: DType, *args: Expr) -> Expr:
    """An operator whose result depends on the width of its operands."""
    return operate(name, *(arg if dtype.kind == "b" else cast(arg, dtype) for arg in args))


def choose(test: Expr, then: Expr, otherwise: Expr) -> Expr:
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
        return choose(negate(test), otherwise, then)
    both = op("or", op("and", test, then), op("and", negate(test), otherwise))
    return both if is_affine(both) else select(test, then, otherwise)


def power(x: Expr, exponent: int, dtype: DType) -> Expr:
    if exponent < 0:
        return op("/", const(1, dtype), power(x, -exponent, dtype))
    if exponent < 2:
        return x if exponent else literal(1, dtype)
    if exponent > MOST_FACTORS and dtype.is_float:
        return cast(cast(x, promote(dtype, f32)) ** exponent, dtype)
    root = power(cast(x, dtype), exponent // 2, dtype)
    return cast(x, dtype) * (root * root) if exponent % 2 else root * root


def toward_zero(name: str, a: Expr, b: Expr, dtype: DType) -> Expr:
    """`//` or `%` of integers as in C, where the quotient is rounded towards 0."""
    if isinstance(b, int) and b > 0 and dtype_of(a) is index:
        return select(op("<", a, 0), -op(name, -a, b), op(name, a, b))
    a, b = cast(a, dtype), cast(b, dtype)
    is_floor_too_low: Expr = FALSE
    if dtype.kind == "i":
        signs_differ = op("!=", op("<", a, 0), op("<", b, 0))
        is_floor_too_low = op("and", op("!=", a % b, 0), signs_differ)
    return select(is_floor_too_low, a // b + 1 if name == "//" else a % b - b, op(name, a, b))


def integer_sign(x: Expr, dtype: DType) -> Expr:
    return op("minimum", x if dtype.kind == "u" else op("maximum", x, -1), 1)


def log_add_exp(a: Expr, b: Expr) -> Expr:
    """Equal infinities have no difference, so they are a case of their own."""
    gap = select(op("==", a, b), 0, abs(a - b))
    return op("maximum", a, b) + op("log1p", op("exp", -gap))


def is_finite(x: Expr) -> Expr:
    return op("<", abs(x), const(math.inf, dtype_of(x))) if dtype_of(x).is_float else TRUE


# Functions of floats that take several operators. They need 32 bits at least.


def sign(x: Expr) -> Expr:
    return select(op(">", x, 0), 1, select(op("<", x, 0), -1, x))


def fmod(a: Expr, b: Expr) -> Expr:
    """The remainder that has the sign of `a`, even of a zero."""
    return abs(a) % abs(b) * sign(a)
