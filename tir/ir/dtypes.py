"""The table of element types, and how they promote."""

from __future__ import annotations

import functools
import importlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tir.ir.deferred import BUFFER_TYPE, CAST


@dataclass(frozen=True, slots=True, eq=False)
class DType:
    """An element type. `f32[M, N]` is the type of a buffer, and `f32(x)` a cast."""

    name: str  # in programs, and of its typedef in generated code
    numpy_name: str
    bytes: int
    kind: str  # "b", "i", "u" or "f", as in NumPy
    weak: bool = False  # a Python number: it takes the type of what it meets
    digits: int = 0  # of a float's significand, in binary, with the hidden one
    library: str = "numpy"  # the module that has a type of `numpy_name`

    @property
    def dtype(self) -> np.dtype[Any]:
        """Under this name, NumPy accepts a DType wherever it takes a dtype."""
        return _numpy_type(self.library, self.numpy_name)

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
    def is_small_float(self) -> bool:
        """A float that machines only store: they compute it in f32, and round after each step."""
        return self.is_float and self.bytes < 4

    @property
    def strong(self) -> DType:
        """The type that stores a value of this one."""
        return _BY_NUMPY_NAME[self.numpy_name]

    @property
    def computed_as(self) -> DType:
        """The type in which generated code works on a value of this one."""
        return f32 if self.is_small_float else self.strong

    @property
    def held_as(self) -> DType:
        """The type as which generated code loads and stores this one."""
        return self.unsigned if self.is_small_float or self.kind == "b" else self.strong

    @property
    def signed(self) -> DType:
        """The signed integer of the same width."""
        return _BY_NUMPY_NAME[f"int{8 * self.bytes}"]

    @property
    def unsigned(self) -> DType:
        """The unsigned integer of the same width."""
        return _BY_NUMPY_NAME[f"uint{8 * self.bytes}"]

    @property
    def epsilon(self) -> float:
        """The gap between 1 and the next greater float."""
        return 2.0 ** (1 - self.strong.digits)

    @property
    def limits(self) -> tuple[Any, Any]:
        """The least and the greatest value."""
        bits = 8 * self.bytes
        match self.kind:
            case "i":
                return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
            case "u":
                return 0, 2**bits - 1
            case "f":
                return -math.inf, math.inf
        return False, True

    def __getitem__(self, shape: object) -> Any:
        """The `BufferType` of this shape."""
        return BUFFER_TYPE.function(self, shape)

    def __call__(self, value: object) -> Any:
        """The expression that casts a value to this type."""
        return CAST.function(self, value)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        """Types are compared by identity, so copies and pickles must keep it."""
        return _named, (self.name,)


# The types that a buffer can have. Each is a word of the language.
STRONG = (
    f16 := DType("f16", "float16", 2, "f", digits=11),
    bf16 := DType("bf16", "bfloat16", 2, "f", digits=8, library="ml_dtypes"),
    f32 := DType("f32", "float32", 4, "f", digits=24),
    f64 := DType("f64", "float64", 8, "f", digits=53),
    i8 := DType("i8", "int8", 1, "i"),
    i16 := DType("i16", "int16", 2, "i"),
    i32 := DType("i32", "int32", 4, "i"),
    i64 := DType("i64", "int64", 8, "i"),
    u8 := DType("u8", "uint8", 1, "u"),
    u16 := DType("u16", "uint16", 2, "u"),
    u32 := DType("u32", "uint32", 4, "u"),
    u64 := DType("u64", "uint64", 8, "u"),
    boolean := DType("boolean", "bool", 1, "b"),
)

# The weak types are spelled as Python spells them.
index = DType("int", "int64", 8, "i", weak=True)
real = DType("float", "float64", 8, "f", weak=True)
truth = DType("bool", "bool", 1, "b", weak=True)

_BY_NUMPY_NAME = {dtype.numpy_name: dtype for dtype in STRONG}
_RANK = {"b": 0, "i": 1, "u": 1, "f": 2}


@functools.cache
def _numpy_type(library: str, name: str) -> np.dtype[Any]:
    """It is looked up at first use, as ml_dtypes can take a second to import."""
    found: np.dtype[Any] = np.dtype(getattr(importlib.import_module(library), name))
    return found


def from_numpy(dtype: np.dtype[Any]) -> DType | None:
    return _BY_NUMPY_NAME.get(dtype.name)


def _named(name: str) -> DType:
    return next(dtype for dtype in (*STRONG, index, real, truth) if dtype.name == name)


def promote(a: DType, b: DType) -> DType:
    """The common type of two operands, by NumPy 2's rules."""
    if a is b:
        return a
    if a.weak and b.weak:
        return max(a, b, key=lambda dtype: _RANK[dtype.kind])
    if a.weak or b.weak:
        weak, strong = (a, b) if a.weak else (b, a)
        return strong if _RANK[strong.kind] >= _RANK[weak.kind] else weak.strong
    if a.is_small_float or b.is_small_float:
        # This is NumPy's rule for f16. It serves the small floats that NumPy lacks as well.
        small, other = (a, b) if a.is_small_float else (b, a)
        if other.bytes == 1 and not other.is_float:
            return small
        a, b = f32, other.computed_as
    return _BY_NUMPY_NAME[np.promote_types(a.dtype, b.dtype).name]
