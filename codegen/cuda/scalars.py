"""What sets expressions in CUDA apart from those in C."""

import re
from collections.abc import Collection, Mapping

from tir.codegen.c.code import ATOM, Code, c_cast, call, conditional
from tir.codegen.c.names import Names
from tir.codegen.c.scalars import Scalars
from tir.codegen.passes.swizzles import split_at_period
from tir.ir.arith import Ranges, interval
from tir.ir.dtypes import DType, f32, index, u16, u32, u64
from tir.ir.expr import Expr, Load, Op
from tir.ir.operators import OPERATORS, REDUCERS

KEYWORDS = """
    threadIdx blockIdx blockDim gridDim warpSize TensorMap
    NULL NOMINMAX RESOURCE_ABI_BYTES STD THROWBADALLOC
""".split()
MACROS = re.compile(r"cuda[A-Z]|CUDA(RT|_)|CU_|NV_")  # NVRTC defines hundreds
OVERFLOWING = ("+", "-", "*", "neg")  # the operators whose overflow C++ leaves undefined


class CudaNames(Names):
    """A name with a dot is the compiler's own."""

    def __init__(self) -> None:
        super().__init__()
        self.taken |= set(KEYWORDS)

    def __getitem__(self, name: str) -> str:
        if "." not in name:
            return super().__getitem__(f"_{name}" if MACROS.match(name) else name)
        if name.endswith(".slot"):  # a member of a ring
            return name
        return "tir_" + name.removeprefix("tir_").replace(".", "_")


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
        span = self.swizzles.get(load.buffer)
        if not span:
            return super().element(load)
        periods, rest = split_at_period(load.indices[0], span, load.dtype.bytes)
        place = f"tir_swizzle<{span}, {load.dtype.bytes}>({self.code(rest).text})"
        if periods != 0:
            place = f"{self.code(periods).text} + {place}"
        return f"{self.names[load.buffer]}[{place}]"

    def stored(self, value: Expr, dtype: DType) -> Code:
        """A result that is rounded to a small float is not widened only to be rounded again."""
        if not (dtype.is_small_float and isinstance(value, Op) and value.dtype is dtype):
            return super().stored(value, dtype)
        if value.name == "select":
            test, *arms = value.args
            if not any(isinstance(arm, Op) for arm in arms):
                return super().stored(value, dtype)
            then, otherwise = (self.stored(arm, dtype) for arm in arms)
            return conditional(self.code(test), then, otherwise, dtype)
        if value.name != "bitcast":
            code = self.code(value)
            widening = re.fullmatch(rf"{dtype}_widen\((.*)\)", code.text)
            if widening and code.level == ATOM:
                return Code(widening[1], dtype)
        return super().stored(value, dtype)

    def assignment(self, target: Load, value: Expr, reducer: str | None) -> str:
        if reducer in ("sum", "prod") and target.dtype.kind == "i":  # `+=` could overflow
            total = Op(REDUCERS[reducer], (target, value), target.dtype)
            return super().assignment(target, total, None)
        if reducer == "max" and target.dtype is f32:
            # This is one instruction. It prefers 0.0 to -0.0, which a reduction may.
            greater = call("tir_greater", f32, self.code(target), self.converted(value, f32))
            return super().assignment(target, greater, None)
        return super().assignment(target, value, reducer)

    def _unfused(self, product: Code) -> Code:
        """The functions that multiply are never fused."""
        return product

    def _float(self, expr: Op, args: list[Code], dtype: DType) -> Code:
        function = OPERATORS[expr.name].cuda.get(dtype)
        if function is None:
            return super()._float(expr, args, dtype)
        return call(function, dtype, *args)

    def _integer(self, expr: Op, args: list[Code], dtype: DType) -> Code:
        if expr.name not in OVERFLOWING:
            return super()._integer(expr, args, dtype)
        first, *others = args
        if dtype is index:
            if not fits_32_bits(expr, self.ranges) and not any(map(self._is_wide, expr.args)):
                first = c_cast(first, index)
        elif (dtype.kind == "i" and dtype.bytes >= 4) or dtype is u16:
            # C++ computes a u16 as an int, which the product of two can overflow.
            unsigned = c_cast(first, u64 if dtype.bytes == 8 else u32)
            return c_cast(super()._integer(expr, [unsigned, *others], dtype), dtype)
        return super()._integer(expr, [first, *others], dtype)

    def _is_wide(self, expr: Expr) -> bool:
        """Whether C++ surely computes an index in 64 bits."""
        if isinstance(expr, Op) and expr.name not in OVERFLOWING:
            return False
        is_compilers_own = "." in getattr(expr, "name", "")  # such a variable may be an int
        return not is_compilers_own and not fits_32_bits(expr, self.ranges)
