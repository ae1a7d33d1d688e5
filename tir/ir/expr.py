"""Expressions.

A plain `int` is the weak integer literal. Compounds are made by `op`, `select`, `cast` and
`bitcast`, which type them and fold their constants.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from tir.errors import ProgramError
from tir.ir import integers, operators
from tir.ir.deferred import CAST
from tir.ir.dtypes import DType, from_numpy, index, promote, real, truth
from tir.ir.nodes import Node, memoized, the_one
from tir.ir.stack import recursive

MOST_BITS = 1000  # of a constant integer


def _binary(name: str) -> Callable[[Value, Operand], Expr]:
    def method(self: Value, other: Operand) -> Expr:
        if getattr(other, "stands_for_index", False):  # it has the reflected operator
            return NotImplemented  # type: ignore[no-any-return]
        return op(name, self, as_expr(other))

    return method


def _reflected(name: str) -> Callable[[Value, Operand], Expr]:
    return lambda self, other: op(name, as_expr(other), self)


class Value(Node):
    """An expression other than an `int`.

    Python's operators build on it, but `==` compares structure.
    """

    __slots__ = ()
    __array_ufunc__ = None  # so that `np.int64(2) * N` comes to `__rmul__`

    __add__, __radd__ = _binary("+"), _reflected("+")
    __sub__, __rsub__ = _binary("-"), _reflected("-")
    __mul__, __rmul__ = _binary("*"), _reflected("*")
    __truediv__, __rtruediv__ = _binary("/"), _reflected("/")
    __floordiv__, __rfloordiv__ = _binary("//"), _reflected("//")
    __mod__, __rmod__ = _binary("%"), _reflected("%")
    __pow__, __rpow__ = _binary("**"), _reflected("**")
    __and__, __rand__ = _binary("&"), _reflected("&")
    __or__, __ror__ = _binary("|"), _reflected("|")
    __xor__, __rxor__ = _binary("^"), _reflected("^")
    __lshift__, __rlshift__ = _binary("<<"), _reflected("<<")
    __rshift__, __rrshift__ = _binary(">>"), _reflected(">>")
    __lt__, __le__, __gt__, __ge__ = _binary("<"), _binary("<="), _binary(">"), _binary(">=")

    def __neg__(self) -> Expr:
        return op("neg", self)

    def __invert__(self) -> Expr:
        return op("~", self)

    def __abs__(self) -> Expr:
        return op("abs", self)

    def __bool__(self) -> bool:
        raise ProgramError(f"`{self}` has no value yet, so Python cannot branch on it")

    def __int__(self) -> int:
        raise ProgramError(f"`{self}` is symbolic; specialize the program to get a number")


Expr: TypeAlias = Value | int
Operand: TypeAlias = Value | int | float | np.generic


class _Unique(Value):
    """Equal expressions are one object.

    So comparing or hashing one costs the same at any depth, and what is computed of it is shared.
    """

    __slots__ = ("__weakref__",)
    __match_args__: ClassVar[tuple[str, ...]]

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self, Op | Load):
            return _from_rows, (_as_rows(self),)
        return type(self), tuple(getattr(self, name) for name in self.__match_args__)


@dataclass(frozen=True, slots=True, init=False, repr=False, eq=False)
class Const(_Unique):
    value: Any
    dtype: DType
    # It is compared instead of the value, which would confuse 0.0 with -0.0, and tell NaN from NaN.
    text: str

    def __new__(cls, value: Any, dtype: DType, text: str) -> Const:
        return the_one((cls, dtype, text), cls, value, dtype, text)


@dataclass(frozen=True, slots=True, init=False, repr=False, eq=False)
class Var(_Unique):
    """A loop's variable or, inside a block, one of the block's."""

    name: str

    def __new__(cls, name: str) -> Var:
        return the_one((cls, name), cls, name)


@dataclass(frozen=True, slots=True, init=False, repr=False, eq=False)
class Size(_Unique):
    """A number, never negative, that the arguments' shapes fix at each call."""

    name: str

    def __new__(cls, name: str) -> Size:
        return the_one((cls, name), cls, name)


@dataclass(frozen=True, slots=True, init=False, repr=False, eq=False)
class Scalar(_Unique):
    """An argument passed by value."""

    name: str
    dtype: DType

    def __new__(cls, name: str, dtype: DType) -> Scalar:
        return the_one((cls, name, dtype), cls, name, dtype)


@dataclass(frozen=True, slots=True, init=False, repr=False, eq=False)
class Load(_Unique):
    buffer: str
    indices: tuple[Expr, ...]
    dtype: DType

    def __new__(cls, buffer: str, indices: tuple[Expr, ...], dtype: DType) -> Load:
        return the_one((cls, buffer, indices, dtype), cls, buffer, indices, dtype)


@dataclass(frozen=True, slots=True, init=False, repr=False, eq=False)
class Op(_Unique):
    """A row of `operators.OPERATORS`, "cast", "bitcast", or "select" (condition, then, else)."""

    name: str
    args: tuple[Expr, ...]
    dtype: DType

    def __new__(cls, name: str, args: tuple[Expr, ...], dtype: DType) -> Op:
        return the_one((cls, name, args, dtype), cls, name, args, dtype)


def _as_rows(root: Expr) -> list[Any]:
    """An expression as a flat list, since pickle recurses.

    A row is a leaf, or a node with its parts as earlier rows' numbers.
    """
    rows: list[Any] = []
    numbers: dict[int, int] = {}

    @recursive
    def row_of(node: Expr) -> int:
        if id(node) not in numbers:
            match node:
                case Op(name, parts, dtype) | Load(name, parts, dtype):
                    rows.append((type(node), name, tuple(map(row_of, parts)), dtype))
                case _:
                    rows.append(node)
            numbers[id(node)] = len(rows) - 1
        return numbers[id(node)]

    row_of(root)
    return rows


def _from_rows(rows: list[Any]) -> Expr:
    nodes: list[Expr] = []
    for row in rows:
        if isinstance(row, tuple):
            kind, name, parts, dtype = row
            nodes.append(kind(name, tuple(nodes[at] for at in parts), dtype))
        else:
            nodes.append(row)
    return nodes[-1]


def dtype_of(expr: Expr) -> DType:
    return getattr(expr, "dtype", index)


def const(value: Any, dtype: DType) -> Expr:
    if dtype is index and isinstance(value, int):
        return int(value)
    if isinstance(value, int):
        value = integers.exactly(value)
    with np.errstate(all="ignore"):
        stored = operators.convert(value, dtype)
    held: Any = float(stored) if dtype.is_float else np.asarray(stored).item()
    if dtype.is_float and math.isnan(held):
        held = math.nan  # text has one NaN, so a constant keeps no sign or payload
    return held if dtype is index else Const(held, dtype, repr(held))


TRUE, FALSE = Const(True, truth, "True"), Const(False, truth, "False")


def as_expr(value: object) -> Expr:
    """A number as a user wrote it.

    NumPy's integers and doubles count as Python's, as shapes often hold them.
    """
    if isinstance(value, Value):
        return value
    if isinstance(value, bool | np.bool_):
        return TRUE if value else FALSE
    if isinstance(value, int | np.integer):
        return int(value)
    if isinstance(value, float):
        return const(value, real)
    if isinstance(value, np.generic) and (dtype := from_numpy(value.dtype)):
        return const(value, dtype)
    raise ProgramError(f"expected a number or an expression, not {value!r}")


def literal(value: object) -> Expr:
    """A number from text or JSON, where an integer can be longer than any float."""
    if isinstance(value, int) and value.bit_length() > MOST_BITS:
        raise ProgramError("this constant is too large")
    return as_expr(value)


def is_const(expr: Expr) -> bool:
    return isinstance(expr, int | Const)


def number(expr: Expr) -> Any:
    """A constant's Python value."""
    return expr.value if isinstance(expr, Const) else expr


def cast(expr: Expr, dtype: DType) -> Expr:
    if dtype_of(expr) is dtype:
        return expr
    return const(number(expr), dtype) if is_const(expr) else Op("cast", (expr,), dtype)


@CAST.define
def _called(dtype: DType, value: Operand) -> Expr:
    return cast(as_expr(value), dtype)


def bitcast(expr: Expr, dtype: DType) -> Expr:
    """The number of another type that has the same bits."""
    source = dtype_of(expr)
    if source.weak or dtype.weak:
        raise ProgramError(
            "a Python number has no width, so tir.bitcast cannot take or give one; name both types,"
            " as in tir.bitcast(u32(x), f32)"
        )
    if "b" in (source.kind, dtype.kind):
        raise ProgramError(f"tir.bitcast cannot take or give a boolean; write {dtype}(x)")
    if source.bytes != dtype.bytes:
        raise ProgramError(
            f"tir.bitcast needs types of one width, but {source} has {8 * source.bytes} bits and"
            f" {dtype} has {8 * dtype.bytes}"
        )
    if not source.is_float and not dtype.is_float or source is dtype:
        return cast(expr, dtype)
    if is_const(expr):
        folded = const(operators.reinterpret(to_numpy(expr), dtype), dtype)
        if not math.isnan(number(folded)):  # a constant would lose the bits of a NaN
            return folded
    return Op("bitcast", (expr,), dtype)


def condition(expr: Expr) -> Expr:
    """The truth of any value."""
    return expr if dtype_of(expr).kind == "b" else op("!=", expr, 0)


def select(test: Expr, then: Expr, otherwise: Expr) -> Expr:
    test = condition(test)
    dtype = promote(dtype_of(then), dtype_of(otherwise))
    if isinstance(then, int) and then == otherwise:
        return then
    if is_const(test):
        return cast(then if number(test) else otherwise, dtype)
    return Op("select", (test, then, otherwise), dtype)


def is_square(expr: Op) -> bool:
    return expr.name == "**" and is_const(expr.args[1]) and number(expr.args[1]) == 2


def factors_of(expr: Expr) -> tuple[Expr, Expr] | None:
    """The factors of a product that could be fused with an addition.

    Python's floats and small floats never are.
    """
    if not isinstance(expr, Op) or not expr.dtype.is_float:
        return None
    if expr.dtype.weak or expr.dtype.is_small_float:
        return None
    if is_square(expr):
        return expr.args[0], expr.args[0]
    return (expr.args[0], expr.args[1]) if expr.name == "*" else None


@memoized
@recursive
def rounded(expr: Expr) -> Expr:
    """The same value, which no addition around it is fused with.

    The operator only ever stands directly on a product.
    """
    if not dtype_of(expr).is_float:
        return expr
    match expr:
        case Op("neg", (operand,)):
            return op("neg", rounded(operand))
        case Op("select", (test, then, otherwise)):
            return select(test, rounded(then), rounded(otherwise))
    return Op("rounded", (expr,), dtype_of(expr)) if factors_of(expr) else expr


@memoized
def op(name: str, *args: Expr) -> Expr:
    """Types an operator, and folds it if its operands are constant.

    Nothing else is simplified: `x * 0` is not 0.
    """
    if name == "select":
        return select(*args)
    if name == "rounded":
        return rounded(*args)
    row = operators.OPERATORS[name]
    if row.family == "logic":
        return _logic(name, tuple(map(condition, args)))
    if row.family == "rounding" and not dtype_of(args[0]).is_float:
        return args[0]
    args = _as_python_takes(name, args)
    if row.exact is not None and all(isinstance(arg, int) for arg in args):
        return _folded(row.exact, args)
    types = tuple(map(dtype_of, args))
    dtype = operators.result_type(name, types)
    if row.family != "comparison":
        working = operators.working_type(name, types)
        args = tuple(as_operand(arg, name, working) for arg in args)
    if not all(map(is_const, args)):
        return Op(name, args, dtype)
    with np.errstate(all="ignore"):
        value = operators.apply(name, list(map(to_numpy, args)), tuple(map(dtype_of, args)))
    return const(value, dtype)


def _as_python_takes(name: str, args: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """The operands, converted where Python's own numbers do not follow the rules of promotion."""
    match name, args:
        case "**", (base, int() as exponent) if dtype_of(base) is index and exponent < 0:
            return cast(base, real), exponent
        case "~", (operand,) if dtype_of(operand) is truth:  # ~True is -2
            return (cast(operand, index),)
    return args


def _folded(function: Callable[..., int], args: tuple[Expr, ...]) -> int:
    """Python's integers have no width, so they fold without NumPy."""
    with contextlib.suppress(OverflowError):
        value = function(*args)
        if value.bit_length() <= MOST_BITS:
            return value
    raise ProgramError("this constant is too large")


# A Python int that is too large for the other operand of these has a plain meaning, which wrapping
# it would not give.
SATURATING = ("minimum", "maximum", "//", "%")


def as_operand(arg: Expr, name: str, working: DType) -> Expr:
    """Spells out the cast of a Python int that an operator wraps.

    Printed without it, the operator would be refused, or would not wrap the number.
    """
    if dtype_of(arg) is not index or working.weak or not working.is_integer:
        return arg
    if isinstance(arg, int):
        needs_cast = not is_held_by(arg, working)
    else:
        needs_cast = name in SATURATING and working.bytes < 4
    return cast(arg, working) if needs_cast else arg


def is_held_by(constant: Expr, dtype: DType) -> bool:
    """Whether a cast leaves a constant's value as it is."""
    value = number(constant)
    is_nan = value != value
    return bool(number(cast(constant, dtype)) == value or (is_nan and dtype.is_float))


def to_numpy(constant: Expr) -> operators.Array:
    if isinstance(constant, Const):
        return np.asarray(constant.value, constant.dtype.dtype)
    return integers.exactly(constant)


def _logic(name: str, args: tuple[Expr, ...]) -> Expr:
    dtype = functools.reduce(promote, map(dtype_of, args))
    if name == "not":
        return const(not number(args[0]), dtype) if is_const(args[0]) else Op(name, args, dtype)
    neutral = name == "and"
    for one, other in (args, args[::-1]):
        if is_const(one):
            return cast(other if number(one) == neutral else one, dtype)
    return Op(name, args, dtype)


_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


@recursive
def negate(test: Expr) -> Expr:
    match test:
        case Op("not", (inner,)):
            return inner
        case Op("and" | "or" as name, args):
            return op("or" if name == "and" else "and", *map(negate, args))
        case Op(name, args) if name in _OPPOSITE:
            may_be_nan = any(dtype_of(arg).is_float for arg in args)
            if not may_be_nan:
                return op(_OPPOSITE[name], *args)
    return op("not", test)


@recursive
def conjuncts(*tests: Expr) -> tuple[Expr, ...]:
    """The conditions in order, with every `and` opened, less repeats and constant truths."""
    found: list[Expr] = []
    for test in tests:
        if isinstance(test, Op) and test.name == "and":
            found += conjuncts(*test.args)
        elif not (is_const(test) and number(test)):
            found.append(test)
    return (FALSE,) if any(map(is_const, found)) else tuple(dict.fromkeys(found))


def all_of(tests: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for test in tests:
        result = op("and", result, test)
    return result


def any_of(tests: Iterable[Expr]) -> Expr:
    result: Expr = FALSE
    for test in tests:
        result = op("or", result, test)
    return result
