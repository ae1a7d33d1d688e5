"""Pieces of C text, and how they join with no more parentheses than they need."""

import math
from dataclasses import dataclass

import numpy as np

from tir.ir.dtypes import DType, f32, i32, i64
from tir.ir.expr import Value
from tir.ir.operators import COMPARISONS

# C's operators, from the one that binds least tightly.
_LEVELS = [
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
LEVEL = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols}
UNARY, ATOM = len(_LEVELS), len(_LEVELS) + 1


@dataclass(frozen=True, slots=True)
class Code(Value):
    """C text, which can stand in an expression."""

    text: str
    dtype: DType
    level: int = ATOM  # of its outermost operator

    def within(self, level: int) -> str:
        return f"({self.text})" if self.level < level else self.text


def unary(symbol: str, operand: Code, dtype: DType) -> Code:
    least = ATOM if symbol == "-" else UNARY  # two minus signs in a row would be a decrement
    return Code(f"{symbol}{operand.within(least)}", dtype, UNARY)


def binary(left: Code, symbol: str, right: Code, dtype: DType) -> Code:
    level = LEVEL[symbol]
    # Compilers warn of these without parentheses, as few readers know how they rank.
    if symbol in ("&", "|", "^", "<<", ">>"):
        least = UNARY
    elif symbol == "||" or symbol in COMPARISONS:
        least = level + 1
    else:
        least = level
    text = f"{left.within(least)} {symbol} {right.within(max(least, level + 1))}"
    return Code(text, dtype, level)


def conditional(test: Code, then: Code, otherwise: Code, dtype: DType) -> Code:
    level = LEVEL["?"]
    text = f"{test.within(level + 1)} ? {then.within(level + 1)} : {otherwise.text}"
    return Code(text, dtype, level)


def call(function: str, dtype: DType, *args: Code) -> Code:
    return Code(f"{function}({', '.join(arg.text for arg in args)})", dtype)


def c_cast(code: Code, dtype: DType) -> Code:
    return Code(f"({dtype.strong}){code.within(UNARY)}", dtype, UNARY)


def literal(value: float, dtype: DType) -> Code:
    if dtype.is_float:
        text = _float_literal(value, dtype.computed_as is f32)
    elif (dtype.kind == "u" and dtype.bytes >= 4) or value >= 2**63:
        suffix = "ull" if dtype.bytes == 8 else "u"
        text = f"{int(value) % 2**64}{suffix}"
    elif value <= -(2**63) or (value == -(2**31) and dtype is i32):
        # C reads a minus sign as an operator, and this number's magnitude does not fit its type.
        return Code(f"{max(int(value), -(2**63)) + 1} - 1", dtype, LEVEL["-"])
    else:
        text = f"{int(value)}ll" if dtype is i64 else str(int(value))
    return Code(text, dtype, UNARY if text.startswith("-") else ATOM)


def _float_literal(value: float, is_single: bool) -> str:
    suffix = "f" if is_single else ""
    if math.isnan(value):
        return f'__builtin_nan{suffix}("")'
    if math.isinf(value):
        return repr(value).replace("inf", f"__builtin_inf{suffix}()")
    return f"{np.float32(value)!s}f" if is_single else repr(value)
