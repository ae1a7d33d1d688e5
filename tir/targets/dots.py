"""The instruction of a CPU that sums products of bytes."""

import functools

from tir.ir.dtypes import i8, i32, u8
from tir.ir.expr import cast
from tir.targets.intrinsic import Intrinsic, Requirements, description, element_at

SUMS, TERMS = 16, 4
DOTS = {"dot_u8i8_n": "kj", "dot_u8i8_t": "jk"}  # the indices of W
NEEDED_INSTRUCTIONS = frozenset({"avx512vnni"})  # without them its code is right, but slow


@functools.cache
def dot(name: str) -> Intrinsic:
    total = element_at("Y", "j", i32)
    term = cast(element_at("X", "k", u8), i32) * cast(element_at("W", DOTS[name], i8), i32)
    program = description(name, {"j": SUMS, "k": TERMS}, total, total + term)
    operands = {
        "W": Requirements(strides=tuple(TERMS if axis == "j" else 1 for axis in DOTS[name]))
    }
    return Intrinsic(name, program, "tir_dot_u8i8($Y, $X, $W);", "c", operands)
