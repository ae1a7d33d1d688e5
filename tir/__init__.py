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
    from tir.frontend import dot_general, einsum, from_jax
    from tir.ir.dtypes import bf16, boolean, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64
    from tir.ir.program import Program
    from tir.ir.tiling import Layout
    from tir.running.interpreter import interpret
    from tir.targets.registry import define_intrinsic
    from tir.text.builder import Builder
    from tir.text.language import WORDS as _WORDS
    from tir.text.language import sizes
    from tir.text.parser import parse, program

    # The words of the language, spelled out so that editors and type checkers see them.
    alloc, block, grid, inf = (_WORDS[name] for name in ("alloc", "block", "grid", "inf"))
    sum, prod, max, min, any, all, argmax, argmin = (
        _WORDS[name] for name in "sum prod max min any all argmax argmin".split()
    )
    maximum, minimum, floor, ceil, round = (
        _WORDS[name] for name in "maximum minimum floor ceil round".split()
    )
    exp, exp2, log, tanh, erf, sqrt, rsqrt, sin, cos = (
        _WORDS[name] for name in "exp exp2 log tanh erf sqrt rsqrt sin cos".split()
    )
    rounded = _WORDS["rounded"]
    parallel, vectorized, unrolled, unravel = (
        _WORDS[name] for name in "parallel vectorized unrolled unravel".split()
    )
    constant, assume_finite = _WORDS["constant"], _WORDS["assume_finite"]
    prefetch, bind, pipeline, tensorize = (
        _WORDS[name] for name in "prefetch bind pipeline tensorize".split()
    )

# Each name is loaded at first use: pytest imports this package in every project, for the plugin,
# and must not wait for NumPy.
_MODULES = {
    **dict.fromkeys("bf16 boolean f16 f32 f64 i8 i16 i32 i64 u8 u16 u32 u64".split(), "ir.dtypes"),
    **dict.fromkeys(
        "BuildError CallError Error ProgramError ScheduleError ValidationError".split(), "errors"
    ),
    "define_intrinsic": "targets.registry",
    "sizes": "text.language",
    "Program": "ir.program",
    "Layout": "ir.tiling",
    "contraction_dimensions": "analysis.contraction",
    "Builder": "text.builder",
    "dot_general": "frontend",
    "einsum": "frontend",
    "from_jax": "frontend",
    "interpret": "running.interpreter",
    "parse": "text.parser",
    "program": "text.parser",
}
_WORD_NAMES = """alloc block grid inf sum prod max min any all argmax argmin maximum minimum floor ceil round rounded
exp exp2 log tanh erf sqrt rsqrt sin cos parallel vectorized unrolled unravel constant assume_finite
prefetch bind pipeline tensorize""".split()


def __getattr__(name: str) -> Any:
    if name in _WORD_NAMES:
        return importlib.import_module("tir.text.language").WORDS[name]
    if name not in _MODULES:
        raise AttributeError(f"module 'tir' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tir.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULES, *_WORD_NAMES]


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
    "contraction_dimensions", "define_intrinsic",
    "dot_general",
    "einsum",
    "f16",
    "f32",
    "f64",
    "from_jax",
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
]  # fmt: skip
