"""The table of operators, and what follows from it: their types, values and bounds.

The parser, the printer, the interpreter, constant folding, range analysis, `from_jax` and the
emitters all read an operator's row. A new function needs its row and nothing else, unless C99's
math.h lacks it or it gets vector code.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, Literal

import numpy as np

from tir.errors import ProgramError
from tir.ir import integers, intervals
from tir.ir.dtypes import (
    DType,
    boolean,
    f16,
    f32,
    f64,
    i8,
    i32,
    i64,
    index,
    promote,
    real,
    truth,
    u8,
    u64,
)
from tir.ir.intervals import Interval

Array = Any  # a NumPy array or scalar

# An operator's family gives the type in which it works; `working_type` has the rules.
Family = Literal[
    "arithmetic",  # the operands' common type
    "bitwise",  # the same, which must be no float
    "math",  # the same, or a float that holds it
    "rounding",  # the operand's type; an integer stays as it is
    "comparison",  # the result is a boolean
    "logic",  # the truth of each operand
    "marker",  # it computes nothing
]


class Precedence(IntEnum):
    """How tightly Python's operators bind."""

    CONDITIONAL = 0
    OR = auto()
    AND = auto()
    NOT = auto()
    COMPARISON = auto()
    BIT_OR = auto()
    BIT_XOR = auto()
    BIT_AND = auto()
    SHIFT = auto()
    SUM = auto()
    PRODUCT = auto()
    UNARY = auto()
    POWER = auto()
    ATOM = auto()


@dataclass(frozen=True, slots=True)
class Operator:
    """A row of the table."""

    name: str
    family: Family
    operands: int
    compute: Callable[..., Array]  # its meaning, on NumPy arrays of the working type
    # That of Python's symbol for it. Without one it is a function, written `tir.name(...)`.
    precedence: Precedence | None = None
    result: DType | None = None  # if that is not the working type
    never_rounds: bool = False  # any float type holds its result exactly

    # If it can give one of Python's integers: its value on those, and bounds from its operands'.
    exact: Callable[..., int] | None = None
    bounds: Callable[..., Interval] | None = None
    # If it keeps booleans as they are typed, the operator that it comes to on them.
    on_booleans: str | None = None

    # Its spelling in C and CUDA, if that is not its name: an operator of C, a function of math.h,
    # or a function of scalars.h, in whose name {T} stands for the operands' type.
    c: str | None = None
    c_integer: str | None = None  # where integers have another than floats
    cuda: Mapping[DType, str] = field(default_factory=dict)  # where CUDA has a function of its own
    # The types for which vector_math.h has it, under its name. Other functions run lane by lane.
    vectors: tuple[DType, ...] = ()
    is_approximated: bool = False  # that code may differ from the scalar function in the last bits
    jax: str | None = None  # JAX's primitive for a function, if that has another name


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        # For one exponent of 0.5 NumPy takes the square root, which differs at -inf and at -0.0.
        is_edge = (exponent == 0.5) & ((base == 0) | np.isinf(base))
        return np.power(np.where(is_edge, np.abs(base), base), exponent)
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    # NumPy refuses a negative power of an integer; here it is the true value, rounded towards zero.
    inverse = np.power(base, exponent & 1) * (np.abs(base) == 1)
    return np.where(exponent < 0, inverse, np.power(base, np.maximum(exponent, 0)))


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x.astype(np.float64)))


def _rsqrt(x: Array) -> Array:
    return 1 / np.sqrt(x)


_erf = np.vectorize(math.erf, otypes=[float])

# fmt: off
_TABLE = (
    Operator("+", "arithmetic", 2, np.add, Precedence.SUM,
             exact=operator.add, bounds=intervals.add, on_booleans="|"),
    Operator("-", "arithmetic", 2, np.subtract, Precedence.SUM,
             exact=operator.sub, bounds=intervals.subtract),
    Operator("*", "arithmetic", 2, np.multiply, Precedence.PRODUCT,
             exact=operator.mul, bounds=intervals.multiply, on_booleans="&",
             cuda={f32: "f32_mul", f64: "f64_mul"}),
    Operator("/", "arithmetic", 2, np.true_divide, Precedence.PRODUCT),
    Operator("//", "arithmetic", 2, np.floor_divide, Precedence.PRODUCT,
             exact=integers.divide, bounds=intervals.divide, c="{T}_div"),
    Operator("%", "arithmetic", 2, np.remainder, Precedence.PRODUCT,
             exact=integers.remainder, bounds=intervals.remainder, c="{T}_mod"),
    Operator("**", "arithmetic", 2, _power, Precedence.POWER,
             exact=integers.power, bounds=intervals.power, c="{T}_pow"),
    Operator("neg", "arithmetic", 1, np.negative, Precedence.UNARY, never_rounds=True,
             exact=operator.neg, bounds=intervals.negative, c="-"),
    Operator("abs", "arithmetic", 1, np.abs, never_rounds=True,
             exact=abs, bounds=intervals.absolute, on_booleans="abs",
             c="fabs", c_integer="{T}_abs"),
    Operator("maximum", "arithmetic", 2, np.maximum, never_rounds=True,
             exact=max, bounds=intervals.maximum, on_booleans="|", c="{T}_maximum"),
    Operator("minimum", "arithmetic", 2, np.minimum, never_rounds=True,
             exact=min, bounds=intervals.minimum, on_booleans="&", c="{T}_minimum"),

    Operator("&", "bitwise", 2, np.bitwise_and, Precedence.BIT_AND,
             exact=operator.and_, bounds=intervals.mask, on_booleans="&"),
    Operator("|", "bitwise", 2, np.bitwise_or, Precedence.BIT_OR,
             exact=operator.or_, bounds=intervals.same_bits, on_booleans="|"),
    Operator("^", "bitwise", 2, np.bitwise_xor, Precedence.BIT_XOR,
             exact=operator.xor, bounds=intervals.same_bits, on_booleans="^"),
    Operator("~", "bitwise", 1, np.invert, Precedence.UNARY,
             exact=operator.invert, bounds=intervals.invert, on_booleans="not"),
    Operator("<<", "bitwise", 2, np.left_shift, Precedence.SHIFT,
             exact=integers.shift_left, bounds=intervals.shift_left, c="{T}_left"),
    Operator(">>", "bitwise", 2, np.right_shift, Precedence.SHIFT,
             exact=integers.shift_right, bounds=intervals.shift_right, c="{T}_right"),
    Operator("popcount", "bitwise", 1, np.bitwise_count, result=u8, c="{T}_popcount"),

    Operator("<", "comparison", 2, np.less, Precedence.COMPARISON),
    Operator("<=", "comparison", 2, np.less_equal, Precedence.COMPARISON),
    Operator(">", "comparison", 2, np.greater, Precedence.COMPARISON),
    Operator(">=", "comparison", 2, np.greater_equal, Precedence.COMPARISON),
    Operator("==", "comparison", 2, np.equal, Precedence.COMPARISON),
    Operator("!=", "comparison", 2, np.not_equal, Precedence.COMPARISON),

    Operator("and", "logic", 2, np.logical_and, Precedence.AND, c="&&"),
    Operator("or", "logic", 2, np.logical_or, Precedence.OR, c="||"),
    Operator("not", "logic", 1, np.logical_not, Precedence.NOT, c="!"),

    Operator("floor", "rounding", 1, np.floor, never_rounds=True),
    Operator("ceil", "rounding", 1, np.ceil, never_rounds=True),
    Operator("round", "rounding", 1, np.rint, never_rounds=True, c="nearbyint"),
    Operator("rounded", "marker", 1, lambda product: product),

    Operator("exp", "math", 1, np.exp, vectors=(f32, f64), is_approximated=True),
    Operator("exp2", "math", 1, np.exp2, vectors=(f32,), is_approximated=True,
             cuda={f32: "tir_exp2"}),
    Operator("expm1", "math", 1, np.expm1, vectors=(f32,), is_approximated=True),
    Operator("log", "math", 1, np.log, vectors=(f32,), is_approximated=True),
    Operator("log2", "math", 1, np.log2, vectors=(f32,), is_approximated=True),
    Operator("log10", "math", 1, np.log10),
    Operator("log1p", "math", 1, np.log1p, vectors=(f32,), is_approximated=True),
    Operator("sigmoid", "math", 1, _sigmoid, vectors=(f32, f64), is_approximated=True,
             c="{T}_sigmoid", jax="logistic"),
    Operator("erf", "math", 1, _erf, vectors=(f32,), is_approximated=True),
    Operator("sqrt", "math", 1, np.sqrt, vectors=(f32,)),
    Operator("rsqrt", "math", 1, _rsqrt, vectors=(f32,), c="{T}_rsqrt"),
    Operator("sin", "math", 1, np.sin),
    Operator("cos", "math", 1, np.cos),
    Operator("tan", "math", 1, np.tan),
    Operator("asin", "math", 1, np.arcsin),
    Operator("acos", "math", 1, np.arccos),
    Operator("atan", "math", 1, np.arctan),
    Operator("atan2", "math", 2, np.arctan2),
    Operator("sinh", "math", 1, np.sinh),
    Operator("cosh", "math", 1, np.cosh),
    Operator("tanh", "math", 1, np.tanh, vectors=(f32,), is_approximated=True),
    Operator("asinh", "math", 1, np.arcsinh),
    Operator("acosh", "math", 1, np.arccosh),
    Operator("atanh", "math", 1, np.arctanh),
    Operator("copysign", "math", 2, np.copysign, never_rounds=True, vectors=(f32, f64)),
)
# fmt: on
OPERATORS = {row.name: row for row in _TABLE}


def _family(family: Family) -> dict[str, Operator]:
    return {row.name: row for row in _TABLE if row.family == family}


ARITHMETIC = _family("arithmetic")
BITWISE = _family("bitwise")
MATH = _family("math")
ROUNDING = _family("rounding")
COMPARISONS = _family("comparison")
LOGIC = _family("logic")

# Each reducer, and the operator that combines two of its terms.
REDUCERS = {"sum": "+", "prod": "*", "max": "maximum", "min": "minimum", "any": "|", "all": "&"}


def identity(reducer: str, dtype: DType) -> Any:
    """The value of an empty reduction."""
    least, greatest = dtype.limits
    return {"sum": 0, "prod": 1, "max": least, "min": greatest, "any": False, "all": True}[reducer]


def combiner(reducer: str) -> Any:
    """The NumPy ufunc that combines a reduction's terms."""
    return OPERATORS[REDUCERS[reducer]].compute


@functools.cache
def working_type(name: str, operands: tuple[DType, ...]) -> DType:
    """The type to which an operator converts its operands."""
    row = OPERATORS[name]
    common = functools.reduce(promote, operands)
    match row.family:
        case "comparison" if all(dtype.is_integer for dtype in operands):
            # Integers compare by value. No type holds both a u64 and a negative number, so whoever
            # computes such a comparison must not convert the signed operand.
            if u64 in operands:
                return u64
            return index if index in operands else common
        case "math" if not common.is_float:
            return _float_for(operands, common)
        case "bitwise" if common.is_float:
            raise ProgramError(f"{name} needs integers, not {' and '.join(map(str, operands))}")
        case "arithmetic" | "bitwise" if not common.is_float:
            return _integer_working_type(row, common)
    return common


def _float_for(operands: tuple[DType, ...], common: DType) -> DType:
    """As in NumPy, the narrowest float that holds each operand of a function."""
    if common.weak:
        return real
    if any(dtype.weak for dtype in operands):
        return promote(common, f16)
    return functools.reduce(promote, operands, f16)


def _integer_working_type(row: Operator, common: DType) -> DType:
    """For operands that are integers or booleans."""
    if row.name == "/":
        return real if common.weak else f64
    if row.exact is None:  # it has a meaning only for a fixed width
        common = common.strong
    if common is truth and row.name not in ("&", "|", "^"):
        return index
    if common is boolean and row.name in ("-", "neg"):
        raise ProgramError("booleans cannot be subtracted or negated; use ^ or not, or cast them")
    return i8 if common is boolean and row.on_booleans is None else common


def result_type(name: str, operands: tuple[DType, ...]) -> DType:
    if name in COMPARISONS:
        return truth if all(dtype.weak for dtype in operands) else boolean
    working = working_type(name, operands)
    return OPERATORS[name].result or working


def operator_bounds(name: str, *operands: Interval) -> Interval:
    """The bounds of an operator on Python's integers, from those of its operands."""
    rule = OPERATORS[name].bounds
    assert rule is not None
    return intervals.capped(rule(*operands))


def apply(name: str, values: Sequence[Array], operands: tuple[DType, ...]) -> Array:
    """An operator's value. The caller silences NumPy's warnings."""
    row = OPERATORS[name]
    working = working_type(name, operands)
    if row.family == "comparison":
        if working.is_float:
            values = [convert(value, working) for value in values]
        return np.asarray(row.compute(*values))
    values = [convert(value, working) for value in values]
    if working is index and _may_overflow(row, values):
        assert row.exact is not None
        return integers.apply(row.exact, values)
    return convert(row.compute(*values), row.result or working)


def _may_overflow(row: Operator, values: Sequence[Array]) -> bool:
    """Whether NumPy's int64 could give a wrong value for an operator on Python's integers."""
    if any(value.dtype == object for value in values):
        return True
    assert row.bounds is not None
    return not intervals.is_within(row.bounds(*map(integers.span, values)), i64.limits)


def convert(value: Array, dtype: DType) -> Array:
    """`astype`, made definite where NumPy leaves it open."""
    value = np.asarray(value)
    if value.dtype == dtype.dtype:
        return value
    if dtype is index and value.dtype in (object, np.uint64):
        return integers.exactly(value)
    if value.dtype == object:
        value = _from_python_integers(value, dtype)
    if dtype.is_integer and value.dtype.kind not in "biu":
        value = _truncated(value.astype(np.float64), truncation_type(dtype))
    return value.astype(dtype.dtype)


def _from_python_integers(value: Array, dtype: DType) -> Array:
    """An array of one of NumPy's own types, which converts to `dtype` as the integers should."""
    if dtype.is_float:
        return integers.to_floats(value)
    return integers.low_bits(value) if dtype.is_integer else np.asarray(value != 0)


def truncation_type(dtype: DType) -> DType:
    """The integer that a float first becomes, when it is converted to this one."""
    if dtype is u64:
        return u64
    return i32 if dtype.limits[1] < 2**31 else i64


def _truncated(value: Array, dtype: DType) -> Array:
    """A float that is out of range becomes the least signed integer of that width."""
    least = dtype.signed.limits[0]
    fits = (value >= least) & (value < -least)
    signed = np.where(fits, value, least).astype(dtype.signed.dtype)
    if dtype is not u64:
        return signed
    is_high = (value >= 2**63) & (value < 2**64)
    high = np.where(is_high, value, 0).astype(u64.dtype)
    return np.where(is_high, high, signed.astype(u64.dtype))


def reinterpret(value: Array, dtype: DType) -> Array:
    """The same bits, as another type of the same width."""
    return np.asarray(value).view(dtype.dtype)
