"""Expressions as scalar C."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from tir.codegen.c.fusing import multiply_add
from tir.codegen.nodes import Inline
from tir.ir.arith import Ranges, interval
from tir.ir.dtypes import DType, boolean, f16, f32, f64, i32, i64, index, u16, u64
from tir.ir.expr import (
    Const,
    Expr,
    Load,
    Op,
    Scalar,
    Size,
    Value,
    Var,
    const,
    dtype_of,
    is_const,
    number,
    rounded,
)
from tir.ir.operators import COMPARISONS, REDUCERS, working_type
from tir.ir.stack import recursive
from tir.ir.tree import claim

KEYWORDS = """auto break case char const continue default do double else enum extern float for goto if inline int long register
restrict return short signed sizeof static struct switch typedef union unsigned void volatile while asm typeof alignas alignof
bool true false constexpr nullptr static_assert thread_local boolean main linux unix defined pthread_atfork""".split()
# Those of C++ and C23, as which an exported file may be compiled.
KEYWORDS += """and and_eq bitand bitor catch char8_t char16_t char32_t class compl concept consteval constinit const_cast co_await
co_return co_yield decltype delete dynamic_cast explicit export friend mutable namespace new noexcept not not_eq operator or or_eq
private protected public reinterpret_cast requires static_cast template this throw try typeid typename using virtual wchar_t xor
xor_eq typeof_unqual contract_assert""".split()
RESERVED = re.compile(r"_|tir_|TIR_|omp_|(b?f|[iu])(8|16|32|64)($|[x_])")

LEVELS = [
    ("?",),
    ("||",),
    ("&&",),
    ("|",),
    ("^",),
    ("&",),
    ("==", "!="),
    ("<", "<=", ">", ">="),
    ("<<", ">>"),
    ("+", "-"),
    ("*", "/", "%"),
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names}
UNARY, ATOM = len(LEVELS), len(LEVELS) + 1
HELPERS = {"//": "div", "%": "mod", "**": "pow", "<<": "left", ">>": "right"}
ON_BOOLEANS = {"+": "|", "maximum": "|", "*": "&", "minimum": "&"}
# The functions that vector_math.h approximates, by the type in which they are computed.
POLYNOMIALS = {f32: ("exp", "exp2", "log", "tanh", "erf"), f64: ("exp",)}


@dataclass(frozen=True, slots=True)
class Code(Value):
    """C text, which can stand in an expression."""

    text: str
    dtype: DType
    level: int = ATOM

    def within(self, level: int) -> str:
        return f"({self.text})" if self.level < level else self.text


def binary(left: Code, symbol: str, right: Code, dtype: DType) -> Code:
    level = LEVEL[symbol]
    # Few know how the bitwise operators rank, so their operands get parentheses anyway.
    least = (
        UNARY if symbol in ("&", "|", "^", "<<", ">>") else level + (symbol in (*COMPARISONS, "||"))
    )
    return Code(
        f"{left.within(least)} {symbol} {right.within(max(least, level + 1))}", dtype, level
    )


def call(function: str, dtype: DType, *args: Code) -> Code:
    return Code(f"{function}({', '.join(arg.text for arg in args)})", dtype)


def computed_as(dtype: DType) -> DType:
    """The type of the C value that stands for one of this type."""
    return f32 if dtype.is_half else dtype.strong


class Names:
    """Keeps users' names where C allows them."""

    def __init__(self) -> None:
        self.given: dict[str, str] = {}
        self.taken = set(KEYWORDS)
        self.support: dict[str, None] = {}  # the macros of tir.h that the code needs, in order
        self.polynomials: set[tuple[str, DType]] = set()  # the functions that some vector computes

    def __getitem__(self, name: str) -> str:
        if name not in self.given:
            plain = "".join(
                letter if letter.isascii() else f"u{ord(letter):04x}" for letter in name
            )
            self.given[name] = claim(
                f"v{plain}" if RESERVED.match(plain) or RESERVED.match(f"{plain}_") else plain,
                self.taken,
            )
        return self.given[name]

    def vector(self, dtype: DType, lanes: int) -> str:
        """The name of a vector type, now declared."""
        mask = f"i{8 * dtype.bytes}"
        self.support |= {f"TIR_TYPE({name}, {lanes})": None for name in (mask, dtype)} | {
            f"TIR_VECTOR({dtype}, {mask}, {lanes})": None
        }
        return f"{dtype}x{lanes}"

    def halves(self, lanes: int) -> None:
        for dtype in (f32, i32, u16):
            self.vector(dtype, lanes)
        self.support[f"TIR_HALVES({lanes})"] = None

    def fusing(self, dtype: DType, lanes: int) -> str:
        """The name of a vector type, whose fused multiply-adds are now declared."""
        vector = self.vector(dtype, lanes)
        self.support[f"TIR_FUSING({dtype}, {lanes})"] = None
        return vector

    def function(self, name: str, dtype: DType, lanes: int) -> str:
        """The name of a function of vector_math.h, now declared."""
        vector = self.fusing(dtype, lanes)
        self.vector(i32 if dtype is f32 else i64, lanes)
        self.support[
            f"TIR_EXP_{dtype}({lanes})" if name == "exp" else f"TIR_FUNCTIONS({lanes})"
        ] = None
        return f"{vector}_{name}"


class Scalars:
    """Writes expressions for one place in the code."""

    math = "__builtin_"  # before the name of a function of math.h

    def __init__(self, names: Names, ranges: Ranges, variables: Collection[str]) -> None:
        """`variables` are the buffers that are plain C variables."""
        self.names, self.ranges, self.variables = names, ranges, variables

    def element(self, load: Load) -> str:
        name = self.names[load.buffer]
        return (
            name if load.buffer in self.variables else f"{name}[{self.code(load.indices[0]).text}]"
        )

    def loaded(self, stored: Code) -> Code:
        if stored.dtype.is_half:
            return call(f"{self._half(stored.dtype)}_widen", stored.dtype, stored)
        return (
            binary(stored, "!=", Code("0", index), boolean) if stored.dtype is boolean else stored
        )

    def stored(self, value: Expr, dtype: DType) -> Code:
        """A value as the bits that a buffer of this type holds."""
        if not dtype.is_half:
            return self.converted(value, dtype)
        match value:
            case Load() if value.dtype is dtype:
                return Code(self.element(value), dtype)
            case Op("select", (test, Load() as load, fill)) if (
                load.dtype is dtype and fill == const(0, dtype)
            ):
                return Code(f"{self.code(test).within(1)} ? {self.element(load)} : 0", dtype, 0)
        via = dtype if is_const(value) or dtype_of(value).strong is f64 else f32
        return call(f"{self._half(dtype)}_narrow", dtype, self.converted(value, via))

    def assignment(self, target: Load, value: Expr, reducer: str | None) -> str:
        dtype = target.dtype
        result = rounded(Op(REDUCERS[reducer], (target, value), dtype) if reducer else value)
        if (
            reducer
            and dtype.bytes >= 4
            and isinstance(result, Op)
            and result.name in ("+", "*")
            and not multiply_add(result)
        ):
            return f"{self.element(target)} {result.name}= {self.converted(value, dtype).text};"
        return f"{self.element(target)} = {self.stored(result, dtype).text};"

    def _half(self, dtype: DType) -> DType:
        self.names.halves(1)
        self.names.support[f"TIR_HALF({dtype})"] = None
        return dtype

    @recursive
    def code(self, expr: Expr) -> Code:
        match expr:
            case Code():
                return expr
            case int() | Const():
                return _literal(number(expr), dtype_of(expr))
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
            case Op("rounded", (product,)):
                return self._unfused(self.code(product))
            case Op("check", args):
                return call("tir_check", boolean, *map(self.code, args), Code("&tir_fault", index))
            case Op("select", (test, *arms), dtype):
                then, otherwise = (self.converted(arm, dtype) for arm in arms)
                choice = Code(
                    f"{self.code(test).within(1)} ? {then.within(1)} : {otherwise.text}", dtype, 0
                )
                return (
                    _cast(choice, i64, dtype)
                    if dtype is index and all(map(is_const, arms))
                    else choice
                )
            case Op("not", (operand,)):
                return Code(f"!{self.code(operand).within(UNARY)}", boolean, UNARY)
            case Op("and" | "or" as name, (a, b)):
                return binary(self.code(a), "&&" if name == "and" else "||", self.code(b), boolean)
        assert isinstance(expr, Op)
        if fused := multiply_add(expr):
            return call(
                f"{fused.dtype}_{fused.function}", fused.dtype, *map(self.code, fused.operands)
            )
        return self._operator(expr)

    def _unfused(self, product: Code) -> Code:
        return call("tir_rounded", product.dtype, product)

    def converted(self, expr: Expr, dtype: DType) -> Code:
        source = dtype_of(expr)
        if is_const(expr) and source is not dtype:
            return self.code(const(number(expr), dtype))
        code = self.code(expr)
        if (
            source.strong is dtype.strong
            and not (source.kind == "b" and dtype.kind != "b")
            or (source.is_half and dtype is f32)
        ):
            return code
        if dtype.kind == "b":
            return binary(code, "!=", Code("0", index), boolean)
        if dtype is f16 and source.strong is f64:
            return self._to_half(call("f32_odd", f32, code), dtype)
        if dtype.is_half:
            return self._to_half(
                code if source.is_half or source is f32 else _cast(code, f32, f32), dtype
            )
        if source.is_float and dtype.is_integer:
            via = u64 if dtype is u64 else i32 if dtype.limits[1] < 2**31 else i64
            code = call(f"{via}_from_float", via, code)
        return _cast(code, dtype.strong, dtype)

    def _to_half(self, code: Code, dtype: DType) -> Code:
        return call(f"{self._half(dtype)}_widen", dtype, call(f"{dtype}_narrow", dtype, code))

    def _operator(self, expr: Op) -> Code:
        name, types = expr.name, tuple(map(dtype_of, expr.args))
        working = working_type(name, types)
        if name in COMPARISONS:
            if working is u64 and any(dtype.kind == "i" for dtype in types):
                left, right = (
                    Code(f"(__int128){self.code(arg).within(UNARY)}", index, UNARY)
                    for arg in expr.args
                )
            else:
                left, right = (self.converted(arg, working) for arg in expr.args)
            return binary(left, name, right, boolean)
        args = [self.converted(arg, working) for arg in expr.args]
        if working.kind == "b":
            if len(args) == 1:
                return (
                    args[0] if name == "abs" else Code(f"!{args[0].within(UNARY)}", working, UNARY)
                )
            return binary(args[0], ON_BOOLEANS.get(name, name), args[1], working)
        if working.is_float:
            code = self._float(expr, args, computed_as(working))
            if working.weak and name in ("*", "**"):
                return self._unfused(code)
            return (
                self._to_half(code, working)
                if working.is_half and name not in ("neg", "abs", "maximum", "minimum")
                else code
            )
        code = self._integer(expr, args, working)
        # C computes in int at least, and the helpers in 64 bits.
        return (
            _cast(code, working, working)
            if working.bytes < 4 or (working.bytes < 8 and code.level == ATOM)
            else code
        )

    def _float(self, expr: Op, args: list[Code], dtype: DType) -> Code:
        name = expr.name
        if name in ("+", "-", "*", "/"):
            return binary(args[0], name, args[1], dtype)
        if name == "neg":
            return Code(f"-{args[0].within(ATOM)}", dtype, UNARY)
        if name == "**" and is_const(expr.args[1]) and number(expr.args[1]) == 2:
            return call(f"{dtype}_square", dtype, args[0])
        if name in ("//", "%", "maximum", "minimum", "rsqrt"):
            return call(f"{dtype}_{HELPERS.get(name, name)}", dtype, *args)
        if (
            name,
            dtype,
        ) in self.names.polynomials:  # math.h's would give a second value for the same argument
            lanes = 16 // dtype.bytes
            vector = call(f"{self.names.vector(dtype, lanes)}_splat", dtype, args[0])
            return Code(f"{self.names.function(name, dtype, lanes)}({vector.text})[0]", dtype)
        function = {"**": "pow", "abs": "fabs", "round": "nearbyint"}.get(name, name)
        return call(f"{self.math}{function}{'f' * (dtype is f32)}", dtype, *args)

    def _integer(self, expr: Op, args: list[Code], dtype: DType) -> Code:
        name, wide = expr.name, u64 if dtype.kind == "u" else i64
        match name, expr.args:
            case "+" | "-" | "*" | "&" | "|" | "^", _:
                return binary(args[0], name, args[1], dtype)
            case "neg" | "~", _:
                return Code(f"{'-' if name == 'neg' else '~'}{args[0].within(ATOM)}", dtype, UNARY)
            case "abs", _ if wide is u64:
                return args[0]
            case "//" | "%", (value, int() as divisor) if dtype is index and 0 < divisor < 2**63:
                if interval(value, self.ranges)[0] >= 0:
                    return binary(args[0], name[0], args[1], dtype)
                if divisor.bit_count() == 1 and (
                    name == "%" or divisor < 2**32
                ):  # CUDA may shift a number of 32 bits
                    symbol, operand = (
                        (">>", divisor.bit_length() - 1) if name == "//" else ("&", divisor - 1)
                    )
                    return binary(args[0], symbol, self.code(operand), dtype)
            case "maximum" | "minimum", _ if wide is i64:
                return call(f"tir_{name[:3]}", dtype, *args)
        return call(f"{wide}_{HELPERS.get(name, name)}", dtype, *args)


def _cast(code: Code, to: DType, dtype: DType) -> Code:
    return Code(f"({to}){code.within(UNARY)}", dtype, UNARY)


def _literal(value: float, dtype: DType) -> Code:
    if dtype.is_float:
        suffix = "f" * (computed_as(dtype) is f32)
        text = (
            f'__builtin_nan{suffix}("")'
            if math.isnan(value)
            else f"{value!r}".replace("inf", f"__builtin_inf{suffix}()")
        )
        if math.isfinite(value) and suffix:
            text = f"{np.float32(value)!s}f"
    elif dtype.kind == "u" and dtype.bytes >= 4 or value >= 2**63:
        text = f"{int(value) % 2**64}u" + "ll" * (dtype.bytes == 8)
    elif value <= -(2**63) or (value == -(2**31) and dtype is i32):
        return Code(f"{max(int(value), -(2**63)) + 1} - 1", dtype, LEVEL["-"])
    else:
        text = str(int(value)) + "ll" * (dtype is i64)
    return Code(text, dtype, UNARY if text.startswith("-") else ATOM)
