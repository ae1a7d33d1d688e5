"""Element types, and how they promote."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tir.ir.deferred import BUFFER_TYPE, CAST


@dataclass(frozen=True, slots=True, eq=False)
class DType:
    """An element type. `f32[M, N]` is the type of a buffer, and `f32(x)` a cast."""

    name: str
    numpy_name: str
    bytes: int
    kind: str  # "b", "i", "u" or "f", as in NumPy
    weak: bool = False  # a Python number: it takes the type of what it meets

    @property
    def dtype(self) -> np.dtype[Any]:
        """Under this name, NumPy accepts a DType wherever it takes a dtype."""
        return _numpy_type(self.numpy_name)

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @property
    def is_half(self) -> bool:
        return self.is_float and self.bytes == 2

    @property
    def strong(self) -> DType:
        """The type that stores a value of this one."""
        return _BY_NUMPY_NAME[self.numpy_name]

    @property
    def limits(self) -> tuple[Any, Any]:
        """The least and the greatest value."""
        if self.is_integer:
            return int(np.iinfo(self.dtype).min), int(np.iinfo(self.dtype).max)
        return (-np.inf, np.inf) if self.is_float else (False, True)

    def __getitem__(self, shape: object) -> Any:
        """The `BufferType` of this shape."""
        return BUFFER_TYPE.function(self, shape)

    def __call__(self, value: object) -> Any:
        """The expression that casts a value to this type."""
        return CAST.function(self, value)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (
            self.name,
        )  # types are compared by identity, so copies and pickles must keep it


f16, f32, f64 = (DType(f"f{bits}", f"float{bits}", bits // 8, "f") for bits in (16, 32, 64))
bf16 = DType("bf16", "bfloat16", 2, "f")
i8, i16, i32, i64 = (DType(f"i{bits}", f"int{bits}", bits // 8, "i") for bits in (8, 16, 32, 64))
u8, u16, u32, u64 = (DType(f"u{bits}", f"uint{bits}", bits // 8, "u") for bits in (8, 16, 32, 64))
boolean = DType("boolean", "bool", 1, "b")

# The weak types are spelled as Python spells them.
index = DType("int", "int64", 8, "i", weak=True)
real = DType("float", "float64", 8, "f", weak=True)
truth = DType("bool", "bool", 1, "b", weak=True)

STRONG = (f16, bf16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64, boolean)
_BY_NUMPY_NAME = {dtype.numpy_name: dtype for dtype in STRONG}
_RANK = {"b": 0, "i": 1, "u": 1, "f": 2}


@functools.cache
def _numpy_type(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # it can take a second to import

    found: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return found


def from_numpy(dtype: np.dtype[Any]) -> DType | None:
    return _BY_NUMPY_NAME.get(dtype.name)


def _named(name: str) -> DType:
    return next(dtype for dtype in (*STRONG, index, real, truth) if dtype.name == name)


def promote(a: DType, b: DType) -> DType:
    """The common type of two operands, by NumPy 2's rules; bf16 ranks as f16 does."""
    if a is b:
        return a
    if a.weak and b.weak:
        return max(a, b, key=lambda dtype: _RANK[dtype.kind])
    if a.weak or b.weak:
        weak, strong = (a, b) if a.weak else (b, a)
        return strong if _RANK[strong.kind] >= _RANK[weak.kind] else weak.strong
    if bf16 in (a, b):
        other = b if a is bf16 else a
        common = promote(f16, other)
        return f32 if other is f16 else bf16 if common is f16 else common
    return _BY_NUMPY_NAME[np.promote_types(a.dtype, b.dtype).name]
