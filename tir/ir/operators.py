"""What each operator means: the types it works in, and its value on NumPy arrays."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tir.errors import ProgramError
from tir.ir import integers
from tir.ir.dtypes import DType, boolean, f16, f64, i8, i32, i64, index, promote, real, truth, u64

Array = Any  # a NumPy array or scalar


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    # NumPy refuses a negative power of an integer; here it is the true value, rounded towards zero.
    return np.where(
        exponent < 0,
        np.power(base, exponent & 1) * (np.abs(base) == 1),
        np.power(base, np.maximum(exponent, 0)),
    )


COMPARISONS: dict[str, Callable[..., Array]] = {
    "<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal, "==": np.equal, "!=": np.not_equal,
}  # fmt: skip
LOGIC: dict[str, Callable[..., Array]] = {
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
}
BITWISE: dict[str, Callable[..., Array]] = {
    "&": np.bitwise_and, "|": np.bitwise_or, "^": np.bitwise_xor, "~": np.invert, "<<": np.left_shift, ">>": np.right_shift,
}  # fmt: skip
ARITHMETIC: dict[str, Callable[..., Array]] = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": np.true_divide, "//": np.floor_divide, "%": np.remainder,
    "**": _power, "neg": np.negative, "abs": np.abs, "maximum": np.maximum, "minimum": np.minimum,
}  # fmt: skip
ROUNDING: dict[str, Callable[..., Array]] = {"floor": np.floor, "ceil": np.ceil, "round": np.rint}
MATH: dict[str, Callable[..., Array]] = {
    "exp": np.exp, "exp2": np.exp2, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf, otypes=[float]),
    "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "sin": np.sin, "cos": np.cos,
}  # fmt: skip
FUNCTIONS = COMPARISONS | LOGIC | BITWISE | ARITHMETIC | ROUNDING | MATH

# Each reducer, and the operator that combines two of its terms.
REDUCERS = {"sum": "+", "prod": "*", "max": "maximum", "min": "minimum", "any": "|", "all": "&"}


def identity(reducer: str, dtype: DType) -> Any:
    """The value of an empty reduction."""
    least, greatest = dtype.limits
    return {"sum": 0, "prod": 1, "max": least, "min": greatest, "any": False, "all": True}[reducer]


@functools.cache
def working_type(name: str, operands: tuple[DType, ...]) -> DType:
    """The type to which an operator converts its operands."""
    common = functools.reduce(promote, operands)
    if name in COMPARISONS and all(dtype.is_integer for dtype in operands):
        # Integers compare by value. No type holds both a u64 and a negative number, so that pair
        # stays as it is.
        return u64 if u64 in operands else index if index in operands else common
    if name in MATH:
        return common if common.is_float else real if common.weak else promote(common, f16)
    if name == "/" and not common.is_float:
        return real if common.weak else f64
    if name in BITWISE and common.is_float:
        raise ProgramError(f"{name} needs integers, not {' and '.join(map(str, operands))}")
    if common is truth and name in (*ARITHMETIC, "<<", ">>", "~"):
        return index
    if common is boolean and name in ("-", "neg"):
        raise ProgramError("booleans cannot be subtracted or negated; use ^ or not, or cast them")
    return i8 if common is boolean and name in ("//", "%", "**", "<<", ">>") else common


def convert(value: Array, dtype: DType) -> Array:
    """`astype`, made definite where NumPy leaves it open: a float that no i32 (or i64) holds
    becomes its least value.
    """
    value = np.asarray(value)
    if value.dtype == dtype.dtype:
        return value
    if dtype is index and value.dtype in (object, np.uint64):
        return integers.exactly(value)
    if value.dtype == object:
        value = (
            integers.to_floats(value)
            if dtype.is_float
            else integers.low_bits(value)
            if dtype.is_integer
            else np.asarray(value != 0)
        )
    if dtype.is_integer and value.dtype.kind not in "biu":
        value = value.astype(np.float64)
        via = i32 if dtype.limits[1] < 2**31 else i64
        least = via.limits[0]
        whole = np.where((value >= least) & (value < -least), value, least).astype(via.dtype)
        if dtype is u64:
            high = (value >= 2**63) & (value < 2**64)
            return np.where(
                high, np.where(high, value, 0).astype(u64.dtype), whole.astype(u64.dtype)
            )
        value = whole
    return value.astype(dtype.dtype)


def apply(name: str, values: Sequence[Array], operands: tuple[DType, ...]) -> Array:
    """An operator's value. The caller silences NumPy's warnings."""
    working = working_type(name, operands)
    if name in COMPARISONS:
        exact = not working.is_float
        return np.asarray(
            COMPARISONS[name](*(value if exact else convert(value, working) for value in values))
        )
    values = [convert(value, working) for value in values]
    if working is index and integers.may_overflow(name, values):
        return integers.apply(name, values)
    return convert(FUNCTIONS[name](*values), working)
