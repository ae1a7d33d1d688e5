"""A tensor IR whose schedules are proved.

See `tir.schedule` to transform a program and `tir.codegen` to compile it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tir.analysis.contraction import contraction_dimensions
    from tir.errors import (
        BuildError,
        CallError,
        Error,
        ProgramError,
        ScheduleError,
        ValidationError,
    )
    from tir.frontend import dot_general, einsum, from_jax, from_torch
    from tir.ir.dtypes import bf16, boolean, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64
    from tir.ir.program import Program
    from tir.ir.tiling import Layout
    from tir.running.interpreter import interpret
    from tir.targets.registry import define_intrinsic
    from tir.text.builder import Builder
    from tir.text.language import sizes
    from tir.text.parser import parse, program

    # Editors offer the words that are spelled out here. One that is left out works all the same.
    _word: Any = ...
    alloc = block = grid = inf = constant = assume_finite = _word
    sum = prod = max = min = any = all = argmax = argmin = _word
    abs = maximum = minimum = floor = ceil = round = rounded = copysign = _word
    exp = exp2 = expm1 = log = log2 = log10 = log1p = sigmoid = erf = sqrt = rsqrt = _word
    sin = cos = tan = asin = acos = atan = atan2 = _word
    sinh = cosh = tanh = asinh = acosh = atanh = popcount = bitcast = _word
    parallel = vectorized = unrolled = unravel = prefetch = bind = pipeline = tensorize = _word

# Each name is loaded at first use: pytest imports this package in every project, for the plugin,
# and must not wait for NumPy. A name that is not here may be a word or a type of the language.
_MODULES = {
    "BuildError": "errors",
    "CallError": "errors",
    "Error": "errors",
    "ProgramError": "errors",
    "ScheduleError": "errors",
    "ValidationError": "errors",
    "define_intrinsic": "targets.registry",
    "sizes": "text.language",
    "Program": "ir.program",
    "Layout": "ir.tiling",
    "contraction_dimensions": "analysis.contraction",
    "Builder": "text.builder",
    "dot_general": "frontend",
    "einsum": "frontend",
    "from_jax": "frontend",
    "from_torch": "frontend",
    "interpret": "running.interpreter",
    "parse": "text.parser",
    "program": "text.parser",
}


def _words() -> dict[str, Any]:
    words: dict[str, Any] = importlib.import_module("tir.text.language").WORDS
    return words


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"tir.{_MODULES[name]}"), name)
    # Tools probe modules for names such as `__wrapped__`, which must load nothing.
    if not name.startswith("_") and name in _words():
        return _words()[name]
    raise AttributeError(f"module 'tir' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *_MODULES, *_words()]


# The words are left out: `from tir import *` must not hide Python's own sum, max and round.
__all__ = [
    "BuildError",
    "Builder",
    "CallError",
    "Error",
    "Layout",
    "Program",
    "ProgramError",
    "ScheduleError",
    "ValidationError",
    "bf16",
    "boolean",
    "contraction_dimensions",
    "define_intrinsic",
    "dot_general",
    "einsum",
    "f16",
    "f32",
    "f64",
    "from_jax",
    "from_torch",
    "i8",
    "i16",
    "i32",
    "i64",
    "interpret",
    "parse",
    "program",
    "sizes",
    "u8",
    "u16",
    "u32",
    "u64",
]
