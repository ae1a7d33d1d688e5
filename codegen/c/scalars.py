"""Expressions as scalar C."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tir.codegen.c.code import ATOM, UNARY, Code, binary, c_cast, call, conditional, literal, unary
from tir.codegen.c.fusing import multiply_add
from tir.codegen.c.names import Names
from tir.codegen.nodes import Inline
from tir.ir.arith import Ranges, interval
from tir.ir.dtypes import DType, boolean, f16, f32, f64, i64, index, u64
from tir.ir.expr import (
    Const,
    Expr,
    Load,
    Op,
    Scalar,
    Size,
    Var,
    bitcast,
    cast,
    const,
    dtype_of,
    is_const,
    is_square,
    number,
    rounded,
)
from tir.ir.operators import OPERATORS, REDUCERS, truncation_type, working_type
from tir.ir.stack import recursive
from tir.ir.traversal import find

ZERO = Code("0", index)


@recursive
def is_moved(expr: Expr) -> bool:
    """Whether a small float may come from memory or from a bit cast, with no arithmetic.

    It then keeps its bits. Widening and narrowing it would cost time, and change a NaN.
    """
    match expr:
        case Op("select", (_, *arms), dtype):
            return any(dtype_of(arm) is dtype and is_moved(arm) for arm in arms)
        case Load() | Scalar() | Op("bitcast"):
            return True
    return False


@recursive
def as_bits(expr: Expr) -> Expr:
    """The bits of a small float, as an expression on unsigned integers as far as it is moved."""
    dtype = dtype_of(expr)
    match expr:
        case Load() | Scalar():
            return replace(expr, dtype=dtype.held_as)
        case Op("bitcast", (operand,)) if dtype_of(operand).is_float:
            return as_bits(operand)
        case Op("bitcast", (operand,)):
            return cast(operand, dtype.held_as)
        case Op("select", (test, then, otherwise)) if is_moved(expr):
            arms = as_bits(cast(then, dtype)), as_bits(cast(otherwise, dtype))
            return Op("select", (test, *arms), dtype.held_as)
    return bitcast(expr, dtype.held_as)


def needs_128_bits(comparison: Op) -> bool:
    """Whether it compares a u64 with a signed integer. No type of 64 bits holds both."""
    types = tuple(map(dtype_of, comparison.args))
    is_signed = any(dtype.kind == "i" for dtype in types)
    return is_signed and working_type(comparison.name, types) is u64


class Scalars:
    """Writes expressions for one place in the code."""

    math = "__builtin_"  # before the name of a function of math.h

    def __init__(self, names: Names, ranges: Ranges, variables: Collection[str]) -> None:
        """`variables` are the buffers that are plain C variables."""
        self.names = names
        self.ranges = ranges
        self.variables = variables

    # Memory

    def element(self, load: Load) -> str:
        name = self.names[load.buffer]
        if load.buffer in self.variables:
            return name
        return f"{name}[{self.code(load.indices[0]).text}]"

    def loaded(self, stored: Code) -> Code:
        """The value of the bits that a buffer holds."""
        if stored.dtype.is_small_float:
            return call(f"{stored.dtype}_widen", stored.dtype, stored)
        return binary(stored, "!=", ZERO, boolean) if stored.dtype is boolean else stored

    def stored(self, value: Expr, dtype: DType) -> Code:
        """A value as the bits that a buffer of this type holds."""
        if not dtype.is_small_float:
            return self.converted(value, dtype)
        if dtype_of(value) is dtype and is_moved(value):
            return self.code(as_bits(value))
        # `converted` knows how to round a double just once.
        via = dtype if is_const(value) or dtype_of(value).strong is f64 else f32
        return call(f"{dtype}_narrow", dtype, self.converted(value, via))

    def assignment(self, target: Load, value: Expr, reducer: str | None) -> str:
        dtype = target.dtype
        result = rounded(Op(REDUCERS[reducer], (target, value), dtype) if reducer else value)
        match result:
            case Op("+" | "*" as symbol) if reducer and dtype.bytes >= 4:
                if multiply_add(result) is None:
                    return f"{self.element(target)} {symbol}= {self.converted(value, dtype).text};"
        return f"{self.element(target)} = {self.stored(result, dtype).text};"

    # Values

    @recursive
    def code(self, expr: Expr) -> Code:
        match expr:
            case Code():
                return expr
            case int() | Const():
                return literal(number(expr), dtype_of(expr))
            case Var(name) | Size(name):
                return Code(self.names[name], index)
            case Scalar(name, dtype):
                return self.loaded(Code(self.names[name], dtype))
            case Load():
                return self.loaded(Code(self.element(expr), expr.dtype))
            case Inline(template, args, dtype):
                return Code(template.format(*(self.code(arg).within(UNARY) for arg in args)), dtype)
            case Op("cast", (operand,), dtype):
                return self.converted(operand, dtype)
            case Op("bitcast", (operand,), dtype):
                return self._reinterpreted(operand, dtype)
            case Op("rounded", (product,)):
                return self._unfused(self.code(product))
            case Op("check", args):
                return call("tir_check", boolean, *map(self.code, args), Code("&tir_fault", index))
            case Op("select", (test, *arms), dtype):
                then, otherwise = (self.converted(arm, dtype) for arm in arms)
                choice = conditional(self.code(test), then, otherwise, dtype)
                is_c_int = dtype is index and all(map(is_const, arms))
                return c_cast(choice, index) if is_c_int else choice
        assert isinstance(expr, Op)
        fused = multiply_add(expr)
        if fused is not None:
            operands = map(self.code, fused.operands)
            return call(f"{fused.dtype}_{fused.function}", fused.dtype, *operands)
        return self._operator(expr)

    def _unfused(self, product: Code) -> Code:
        return call("tir_rounded", product.dtype, product)

    def converted(self, expr: Expr, dtype: DType) -> Code:
        source = dtype_of(expr)
        if is_const(expr) and source is not dtype:
            return self.code(const(number(expr), dtype))
        code = self.code(expr)
        if source.strong is dtype.strong or (source.is_small_float and dtype is f32):
            return code
        if dtype.kind == "b":
            return binary(code, "!=", ZERO, boolean)
        if dtype is f16 and source.strong is f64:  # NumPy rounds once; ml_dtypes goes through f32
            return _rounded_to(call("f32_odd", f32, code), dtype)
        if dtype.is_small_float:
            return _rounded_to(code if source.computed_as is f32 else c_cast(code, f32), dtype)
        if source.is_float and dtype.is_integer:
            via = truncation_type(dtype)
            code = call(f"{via}_from_float", via, code)
        return c_cast(code, dtype)

    def _reinterpreted(self, operand: Expr, dtype: DType) -> Code:
        source = dtype_of(operand)
        bits = self.stored(rounded(operand), source)
        if source.is_float and not source.is_small_float:
            bits = call(f"{source}_bits", source.unsigned, bits)
        if dtype.is_small_float:
            return call(f"{dtype}_widen", dtype, bits)
        return call(f"{dtype}_from_bits", dtype, bits) if dtype.is_float else c_cast(bits, dtype)

    # Operators

    def _operator(self, expr: Op) -> Code:
        row = OPERATORS[expr.name]
        if row.family == "logic":
            return self._spelled(row.c or row.name, list(map(self.code, expr.args)), boolean)
        if row.family == "comparison" and needs_128_bits(expr):
            left, right = (unary("(__int128)", self.code(arg), index) for arg in expr.args)
            return binary(left, row.name, right, boolean)

        working = working_type(row.name, tuple(map(dtype_of, expr.args)))
        args = [self.converted(arg, working) for arg in expr.args]
        if row.family == "comparison":
            return binary(args[0], row.name, args[1], boolean)
        if working.kind == "b":
            assert row.on_booleans is not None
            if row.on_booleans == "abs":
                return args[0]
            return self._spelled(OPERATORS[row.on_booleans].c or row.on_booleans, args, working)
        if working.is_float:
            code = self._float(expr, args, working.computed_as)
            if working.weak and row.name in ("*", "**"):  # Python fuses nothing
                return self._unfused(code)
            needs_rounding = working.is_small_float and not row.never_rounds
            return _rounded_to(code, working) if needs_rounding else code
        code = self._integer(expr, args, working)
        # C computes in int at least, and the functions of scalars.h in 64 bits.
        result = row.result or working
        is_wider = result.bytes < 4 or (result.bytes < 8 and code.level == ATOM)
        return c_cast(code, result) if is_wider else code

    def _spelled(self, spelling: str, args: list[Code], dtype: DType) -> Code:
        """An operator, from the spelling in its row."""
        if "{T}" in spelling:
            widest = dtype if dtype.is_float else u64 if dtype.kind == "u" else i64
            return call(spelling.format(T=widest), dtype, *args)
        if spelling.isidentifier():
            suffix = "f" if dtype is f32 else ""
            return call(f"{self.math}{spelling}{suffix}", dtype, *args)
        if len(args) == 1:
            return unary(spelling, args[0], dtype)
        return binary(args[0], spelling, args[1], dtype)

    def _float(self, expr: Op, args: list[Code], dtype: DType) -> Code:
        row = OPERATORS[expr.name]
        if is_square(expr):
            return call(f"{dtype}_square", dtype, args[0])
        is_approximated = row.is_approximated and dtype in row.vectors
        if is_approximated and (row.name, dtype) in self.names.in_vectors:
            # The scalar function would give a second value for the same argument.
            lanes = 16 // dtype.bytes
            splats = [call(f"{self.names.vector(dtype, lanes)}_splat", dtype, arg) for arg in args]
            vector = call(self.names.function(row.name, dtype, lanes), dtype, *splats)
            return Code(f"{vector.text}[0]", dtype)
        return self._spelled(row.c or row.name, args, dtype)

    def _integer(self, expr: Op, args: list[Code], dtype: DType) -> Code:
        match expr.name, expr.args:
            case "abs", _ if dtype.kind == "u":
                return args[0]
            case "maximum", _ if dtype.kind == "i":
                return call("tir_max", dtype, *args)
            case "minimum", _ if dtype.kind == "i":
                return call("tir_min", dtype, *args)
            case "//" | "%", (value, int() as divisor) if dtype is index and 0 < divisor < 2**63:
                is_quotient = expr.name == "//"
                if interval(value, self.ranges)[0] >= 0:  # then C's division rounds down too
                    return binary(args[0], "/" if is_quotient else "%", args[1], dtype)
                if divisor.bit_count() == 1 and not is_quotient:
                    return binary(args[0], "&", self.code(divisor - 1), dtype)
                if divisor.bit_count() == 1 and divisor < 2**32:  # CUDA's indices may have 32 bits
                    return binary(args[0], ">>", self.code(divisor.bit_length() - 1), dtype)
            case "//" | ">>", (value, _) if _widens_both_signs(value):
                args = [call("tir_hidden", i64, args[0]), args[1]]
        row = OPERATORS[expr.name]
        return self._spelled(row.c_integer or row.c or row.name, args, dtype)


def _widens_both_signs(value: Expr) -> bool:
    """Whether integer arithmetic has both signed and unsigned parts that are narrower than it."""
    types = map(dtype_of, (*find(value, Load), *find(value, Op)))
    return {one.kind for one in types if one.bytes < dtype_of(value).bytes} >= {"i", "u"}


def _rounded_to(single: Code, dtype: DType) -> Code:
    """An f32, rounded to a small float."""
    return call(f"{dtype}_widen", dtype, call(f"{dtype}_narrow", dtype, single))
