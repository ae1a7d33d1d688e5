"""Functions of floats that the language lacks, from those that it has.

Each takes an element of 32 bits at least, unless it says otherwise.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from tir.errors import ProgramError
from tir.frontend.operators.elements import is_finite
from tir.frontend.operators.graph import Tensor
from tir.frontend.operators.maps import converted, elementwise
from tir.ir.dtypes import f32, f64
from tir.ir.expr import bitcast, cast, const, dtype_of, op, select

# An expression of a float type. As an `Expr` it could be an int, whose quotient is no expression.
Real: TypeAlias = Any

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
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B(2), B(4) and so on
SHIFT = 10  # from here on, Stirling's series with those numbers is exact in f64


def _polynomial(x: Real, coefficients: Sequence[float]) -> Real:
    """The highest power comes first."""
    constants = [const(one, dtype_of(x)) for one in coefficients]
    return functools.reduce(lambda total, one: total * x + one, constants)


def erfc(x: Real) -> Real:
    """`1 - erf(x)` would lose all of a small result."""
    if dtype_of(x) is f64:
        raise ProgramError("erfc is not supported on f64; use erf")
    t = op("/", 2, 2 + abs(x))
    tail = op("exp", -(x * x)) * t * _polynomial(t, ERFC)
    # This is `2 - tail` or `tail`, with the tail written once.
    return abs(select(op("<", x, 0), const(2, f32), 0) - tail)


def cube_root(x: Real) -> Real:
    """In f64 the rounding of 1 / 3 would show, so a step of Newton's method follows."""
    root = cast(abs(x), f64) ** (1 / 3)
    if dtype_of(x) is f64:
        better = root - (root - abs(x) / (root * root)) / 3
        root = select(op("and", is_finite(x), op("!=", x, 0)), better, root)
    return op("copysign", cast(root, dtype_of(x)), x)


def next_after(x: Real, towards: Real) -> Real:
    """The neighbour of a float of any width."""
    dtype = dtype_of(x)
    bits = bitcast(x, dtype.signed)
    grows = op("==", op("<", x, towards), op(">", x, 0))
    neighbour = bitcast(select(grows, bits + 1, bits - 1), dtype)
    least = op("copysign", bitcast(const(1, dtype.signed), dtype), towards)
    result = select(op("==", x, towards), towards, select(op("==", x, 0), least, neighbour))
    return select(op("or", op("!=", x, x), op("!=", towards, towards)), x + towards, result)


# These take several steps in f64, each a tensor, as a step reads the one before it many times.


def log_gamma(x: Tensor) -> Tensor:
    """Stirling's series, after a shift away from 0. A reflection gives the negative half."""

    def of_positive(z: Real) -> Real:
        far = select(op("<", z, SHIFT), z + SHIFT, z)
        skipped = select(op("<", z, SHIFT), math.prod((z + n for n in range(1, SHIFT)), start=z), 1)
        terms = [number / (2 * n * (2 * n - 1)) for n, number in enumerate(BERNOULLI, 1)]
        series = _polynomial(1 / (far * far), terms[::-1]) / far + math.log(2 * math.pi) / 2
        return (far - 0.5) * op("log", far) - far + series - op("log", skipped)

    def of_any(y: Real, mirrored: Real) -> Real:
        sine = abs(op("sin", (y - op("round", y)) * math.pi))
        result = select(op(">", y, 0), mirrored, math.log(math.pi) - op("log", sine) - mirrored)
        result = select(op("or", op("==", y, 1), op("==", y, 2)), 0, result)
        return select(is_finite(y), result, abs(y))

    wide = converted(x, f64)
    mirrored = elementwise(of_positive, f64, elementwise(_reflected, f64, wide))
    return converted(elementwise(of_any, f64, wide, mirrored), x.dtype)


def digamma(x: Tensor, at_zero: float) -> Tensor:
    """The derivative of `log_gamma`, in the same way. Its pole at +0 gets this value."""

    def of_positive(z: Real) -> Real:
        far = z + SHIFT
        terms = [number / (2 * n) for n, number in enumerate(BERNOULLI, 1)]
        series = _polynomial(1 / (far * far), [*terms[::-1], 0])
        return op("log", far) - 0.5 / far - series - sum(1 / (z + n) for n in range(SHIFT))

    def of_any(y: Real, mirrored: Real) -> Real:
        fraction = y - op("round", y)
        pole = select(
            op("==", y, 0),
            op("copysign", const(1, f64), y) * const(at_zero, f64),
            const(math.nan, f64),
        )
        left = select(
            op("==", fraction, 0), pole, mirrored - math.pi / op("tan", fraction * math.pi)
        )
        return select(op(">", y, 0), mirrored, left)

    wide = converted(x, f64)
    mirrored = elementwise(of_positive, f64, elementwise(_reflected, f64, wide))
    return converted(elementwise(of_any, f64, wide, mirrored), x.dtype)


def _reflected(x: Real) -> Real:
    return select(op(">", x, 0), x, 1 - x)


def inverse_erf(x: Tensor) -> Tensor:
    """Winitzki's estimate, and then steps of Halley's method."""
    if x.dtype is f64:
        raise ProgramError("the inverse of erf is not supported on f64")

    def estimate(y: Real) -> Real:
        logarithm, a = op("log1p", -(y * y)), 0.147
        half = 2 / (math.pi * a) + logarithm / 2
        root = op("sqrt", op("sqrt", half * half - logarithm / a) - half)
        return op("copysign", root, y)

    def improved(y: Real, z: Real) -> Real:
        step = (op("erf", z) - y) * op("exp", z * z) * (math.sqrt(math.pi) / 2)
        return select(op("==", abs(y), 1), y * math.inf, z - step / (1 + z * step))

    wide = converted(x, f64)
    result = elementwise(estimate, f64, wide)
    for _ in range(2):
        result = elementwise(improved, f64, wide, result)
    return converted(result, x.dtype)
