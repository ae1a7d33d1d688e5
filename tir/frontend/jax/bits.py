"""`bitcast_convert_type`, by arithmetic.

JAX's own special functions use it to split a float and to make powers of 2.

The work is done in f64, which holds every number of up to 32 bits with room to spare, so the
results are exact.
"""

import math
from typing import Any

from tir.errors import ProgramError
from tir.ir.dtypes import DType, f64, i64
from tir.ir.expr import Expr, cast, const, dtype_of, op, select


def reinterpreted(x: Expr, dtype: DType) -> Expr:
    """The number of another type that has the same bits.

    All NaNs count as the positive quiet one.
    """
    given = dtype_of(x)
    if given.bytes != dtype.bytes or f64 in (given, dtype):
        raise ProgramError(
            f"the JAX primitive bitcast_convert_type is not supported from {given} to {dtype}"
        )
    if given is dtype:
        return x
    bits = _bits_of(x) if given.is_float else x
    return _float_of(cast(bits, i64), dtype) if dtype.is_float else cast(bits, dtype)


def _form(dtype: DType) -> Any:
    import ml_dtypes  # it can take a second to import

    return ml_dtypes.finfo(dtype.dtype)  # type: ignore[no-untyped-call]


def _bits_of(x: Expr) -> Expr:
    form, wide = _form(dtype_of(x)), cast(x, f64)
    size = op(
        "minimum", abs(wide), const(2.0**form.maxexp, f64)
    )  # an infinity has the bits that this number would have
    # The margin is more than the logarithm's error, and less than the gap to the number below a
    # power of 2.
    exponent = op("maximum", op("floor", op("log", size) * (1 / math.log(2)) + 1e-9), form.minexp)
    significand = op(
        "round", size * op("exp2", form.nmant - exponent)
    )  # its leading 1 carries into the exponent's field
    unsigned = cast((exponent - form.minexp) * 2**form.nmant + significand, i64)
    is_negative = op("<", wide + op("/", 1, wide), 0)  # -0.0 too
    quiet_nan = 2 ** (form.bits - 1) - 2 ** (form.nmant - 1)
    signed = unsigned + select(is_negative, const(2 ** (form.bits - 1), i64), 0)
    return select(op("==", x, x), signed, quiet_nan)


def _float_of(bits: Expr, dtype: DType) -> Expr:
    form = _form(dtype)
    unsigned = bits & (2 ** (form.bits - 1) - 1)
    scale = op(
        "maximum", (unsigned >> form.nmant) - 1, 0
    )  # 0 for denormals, and for the least exponent
    significand = cast(unsigned - (scale << form.nmant), f64)
    size = significand * op("exp2", cast(scale, f64) + (form.minexp - form.nmant))
    sign = 1 - (bits >> (form.bits - 1) & 1) * 2
    infinity = 2 ** (form.bits - 1) - 2**form.nmant
    return select(
        op(">", unsigned, infinity), const(math.nan, dtype), cast(size * cast(sign, f64), dtype)
    )
