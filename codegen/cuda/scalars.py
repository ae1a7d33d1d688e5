"""What sets expressions in CUDA apart from those in C."""

import re
from collections.abc import Collection, Mapping

from tir.codegen.c.scalars import ATOM, UNARY, Code, Names, Scalars, call
from tir.ir.arith import Ranges, interval
from tir.ir.dtypes import DType, f32, index
from tir.ir.expr import Expr, Load, Op

KEYWORDS = (
    "threadIdx blockIdx blockDim gridDim warpSize TensorMap NULL NOMINMAX RESOURCE_ABI_BYTES STD"
    " THROWBADALLOC".split()
)
MACROS = re.compile(r"cuda[A-Z]|CUDA(RT|_)|CU_|NV_")  # NVRTC defines hundreds


class CudaNames(Names):
    """A name with a dot is the compiler's own."""

    def __init__(self) -> None:
        super().__init__()
        self.taken |= set(KEYWORDS)

    def __getitem__(self, name: str) -> str:
        if "." not in name:
            return super().__getitem__(f"_{name}" if MACROS.match(name) else name)
        return (
            name if name.endswith(".slot") else "tir_" + name.removeprefix("tir_").replace(".", "_")
        )

    def halves(self, lanes: int) -> None:
        """They are always declared."""


def fits_32_bits(expr: Expr, ranges: Ranges) -> bool:
    least, greatest = interval(expr, ranges)
    return bool(least > -(2**31) and greatest < 2**31)


class CudaScalars(Scalars):
    """An index has 32 bits where they are surely enough.

    Signed data is computed unsigned, as NVRTC has no -fwrapv.
    """

    math = "::"

    def __init__(
        self, names: Names, ranges: Ranges, variables: Collection[str], swizzles: Mapping[str, int]
    ) -> None:
        super().__init__(names, ranges, variables)
        self.swizzles = swizzles

    def element(self, load: Load) -> str:
        if not (span := self.swizzles.get(load.buffer)):
            return super().element(load)
        return (
            f"{self.names[load.buffer]}[tir_swizzle<{span},"
            f" {load.dtype.bytes}>({self.code(load.indices[0]).text})]"
        )

    def stored(self, value: Expr, dtype: DType) -> Code:
        """A value that has been rounded to 16 bits is not widened only to be rounded again."""
        if dtype.is_half and isinstance(value, Op) and value.dtype is dtype:
            if value.name == "select" and any(isinstance(arm, Op) for arm in value.args[1:]):
                then, otherwise = (self.stored(arm, dtype).within(1) for arm in value.args[1:])
                return Code(
                    f"{self.code(value.args[0]).within(1)} ? {then} : {otherwise}", dtype, 0
                )
            if (code := self.code(value)).level == ATOM and (
                found := re.fullmatch(rf"{dtype}_widen\((.*)\)", code.text)
            ):
                return Code(found[1], dtype)
        return super().stored(value, dtype)

    def assignment(self, target: Load, value: Expr, reducer: str | None) -> str:
        if reducer in ("sum", "prod") and target.dtype.kind == "i":
            value, reducer = (
                Op("+" if reducer == "sum" else "*", (target, value), target.dtype),
                None,
            )
        if (
            reducer == "max" and target.dtype is f32
        ):  # one instruction; a reduction's zeros have no order to keep
            value, reducer = (
                call("tir_greater", f32, self.code(target), self.converted(value, f32)),
                None,
            )
        return super().assignment(target, value, reducer)

    def _unfused(self, product: Code) -> Code:
        return product

    def _float(self, expr: Op, args: list[Code], dtype: DType) -> Code:
        if expr.name == "*":
            return call(f"{dtype}_mul", dtype, *args)
        if expr.name == "exp2" and dtype is f32:
            return call("tir_exp2", f32, *args)
        return super()._float(expr, args, dtype)

    def _half(self, dtype: DType) -> DType:
        return dtype

    def _integer(self, expr: Op, args: list[Code], dtype: DType) -> Code:
        if expr.name not in ("+", "-", "*", "neg"):
            return super()._integer(expr, args, dtype)
        first = args[0].within(UNARY)
        if dtype is index:
            if not fits_32_bits(expr, self.ranges) and not any(
                self._is_wide(arg) for arg in expr.args
            ):
                args = [Code(f"(i64){first}", dtype, UNARY), *args[1:]]
        elif dtype.kind == "i" and dtype.bytes >= 4 or dtype.name == "u16":
            unsigned = super()._integer(
                expr, [Code(f"(u{max(dtype.bytes, 4) * 8}){first}", dtype, UNARY), *args[1:]], dtype
            )
            return Code(f"({dtype}){unsigned.within(UNARY)}", dtype, UNARY)
        return super()._integer(expr, args, dtype)

    def _is_wide(self, expr: Expr) -> bool:
        """Whether C++ surely computes an index in 64 bits."""
        is_arithmetic = not isinstance(expr, Op) or expr.name in ("+", "-", "*", "neg")
        return (
            is_arithmetic
            and not fits_32_bits(expr, self.ranges)
            and "." not in getattr(expr, "name", "")
        )
