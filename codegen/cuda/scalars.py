"""What sets expressions in CUDA apart from those in C."""

import re
from collections.abc import Collection, Mapping

from tir.arith import Ranges, interval
from tir.codegen.c.scalars import UNARY, Code, Names, Scalars
from tir.dtypes import DType, index
from tir.expr import Expr, Load, Op

KEYWORDS = "threadIdx blockIdx blockDim gridDim warpSize TensorMap NULL NOMINMAX RESOURCE_ABI_BYTES STD THROWBADALLOC".split()
MACROS = re.compile(r"cuda[A-Z]|CUDA(RT|_)|CU_|NV_")  # NVRTC defines hundreds


class CudaNames(Names):
    """A name with a dot is the compiler's own."""

    def __init__(self) -> None:
        super().__init__()
        self.taken |= set(KEYWORDS)

    def __getitem__(self, name: str) -> str:
        if "." not in name:
            return super().__getitem__(f"_{name}" if MACROS.match(name) else name)
        return name if name.endswith(".slot") else "tir_" + name.removeprefix("tir_").replace(".", "_")

    def halves(self, lanes: int) -> None:
        """They are always declared."""


def fits_32_bits(expr: Expr, ranges: Ranges) -> bool:
    least, greatest = interval(expr, ranges)
    return bool(least > -(2**31) and greatest < 2**31)


class CudaScalars(Scalars):
    """An index has 32 bits where they are surely enough. Signed data is computed unsigned, as NVRTC has no -fwrapv."""

    math = "::"

    def __init__(self, names: Names, ranges: Ranges, variables: Collection[str], swizzles: Mapping[str, int]) -> None:
        super().__init__(names, ranges, variables)
        self.swizzles = swizzles

    def element(self, load: Load) -> str:
        if not (span := self.swizzles.get(load.buffer)):
            return super().element(load)
        return f"{self.names[load.buffer]}[tir_swizzle<{span}, {load.dtype.bytes}>({self.code(load.indices[0]).text})]"

    def assignment(self, target: Load, value: Expr, reducer: str | None) -> str:
        if reducer in ("sum", "prod") and target.dtype.kind == "i":
            value, reducer = Op("+" if reducer == "sum" else "*", (target, value), target.dtype), None
        return super().assignment(target, value, reducer)

    def _half(self, dtype: DType) -> DType:
        return dtype

    def _integer(self, expr: Op, args: list[Code], dtype: DType) -> Code:
        if expr.name not in ("+", "-", "*", "neg"):
            return super()._integer(expr, args, dtype)
        first = args[0].within(UNARY)
        if dtype is index:
            if not fits_32_bits(expr, self.ranges) and not any(self._is_wide(arg) for arg in expr.args):
                args = [Code(f"(i64){first}", dtype, UNARY), *args[1:]]
        elif dtype.kind == "i" and dtype.bytes >= 4 or dtype.name == "u16":
            unsigned = super()._integer(expr, [Code(f"(u{max(dtype.bytes, 4) * 8}){first}", dtype, UNARY), *args[1:]], dtype)
            return Code(f"({dtype}){unsigned.within(UNARY)}", dtype, UNARY)
        return super()._integer(expr, args, dtype)

    def _is_wide(self, expr: Expr) -> bool:
        """Whether C++ surely computes an index in 64 bits."""
        is_arithmetic = not isinstance(expr, Op) or expr.name in ("+", "-", "*", "neg")
        return is_arithmetic and not fits_32_bits(expr, self.ranges) and "." not in getattr(expr, "name", "")
