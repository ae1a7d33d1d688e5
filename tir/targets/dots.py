"""The instructions of a CPU that sum products of narrow integers."""

import functools
from typing import NamedTuple

from tir.ir.dtypes import DType, i8, i16, i32, u8
from tir.ir.expr import cast
from tir.targets.intrinsic import Intrinsic, Requirements, description, element_at

SUMS = 16


class Dot(NamedTuple):
    """`Y[j] += i32(X[k]) * i32(W[j, k])`, for SUMS values of j."""

    shared: DType  # of X
    own: DType  # of W
    terms: int
    needs: str  # without this instruction set its code is right, but slow

    @property
    def name(self) -> str:
        return f"dot_{self.shared}{self.own}"


# The fastest come first.
KINDS = (Dot(u8, i8, 4, "avx512vnni"), Dot(i16, i8, 2, "avx2"), Dot(i16, i16, 2, "avx2"))
ORDERS = {"n": "kj", "t": "jk"}  # the indices of W
DOTS = {f"{kind.name}_{letter}": (kind, ORDERS[letter]) for kind in KINDS for letter in ORDERS}


@functools.cache
def dot(name: str) -> Intrinsic:
    kind, indices = DOTS[name]
    total = element_at("Y", "j", i32)
    shared, own = element_at("X", "k", kind.shared), element_at("W", indices, kind.own)
    value = total + cast(shared, i32) * cast(own, i32)
    program = description(name, {"j": SUMS, "k": kind.terms}, total, value)
    strides = tuple(kind.terms if axis == "j" else 1 for axis in indices)
    code = f"tir_{kind.name}($Y, $X, $W);"
    return Intrinsic(name, program, code, "c", {"W": Requirements(strides=strides)})
