"""How far a kernel's floats may be from the reference's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tir.ir.dtypes import DType, bf16, f16, f32, f64, from_numpy
from tir.ir.expr import Load, Op, dtype_of
from tir.ir.program import Program
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import bound_by, paths, touched
from tir.running.arguments import evaluate
from tir.running.arrays import Array

ULPS = 8  # for one result that is no long sum: two implementations of exp may each be 4 off
# An absolute error that is always allowed. Denormal results in f32 and f64 may be flushed to 0.
TINY = {"float16": 2.0**-24, "float32": 2.0**-126, "float64": 2.0**-1022}


def epsilon(dtype: DType) -> float:
    return 2.0 ** -{f16: 10, bf16: 7, f32: 23, f64: 52}[dtype.strong]


def _feeding(program: Program, output: str | None) -> list[Block]:
    """The blocks whose results can reach an output; for None, all blocks."""
    blocks = list(find(program.body, Block))
    if output is None:
        return blocks
    reached, count = {output}, 0
    while len(reached) > count:
        count = len(reached)
        reached |= touched([block for block in blocks if block.target.buffer in reached])
    return [block for block in blocks if block.target.buffer in reached]


def tolerance(program: Program, sizes: Mapping[str, int], output: str | None = None) -> float:
    """The relative error of rounding in one output, or in any.

    It is a few ulps of the coarsest type, and a random walk over the terms of each reduction.
    """
    blocks = _feeding(program, output)
    # Reading a 16-bit float rounds nothing.
    rounded = [
        *find(blocks, Op),
        *(block.target for block in blocks),
        *(load for load in find(blocks, Load) if not load.dtype.is_half),
    ]
    floats = {dtype for dtype in map(dtype_of, rounded) if dtype.is_float}
    # A 16-bit float is computed exactly as the reference does it, from an f32 that may fall on
    # either side of a tie.
    error = max((epsilon(dtype) * (2 if dtype.is_half else ULPS) for dtype in floats), default=0)
    sums = [one for one in blocks if one.reducer in ("sum", "prod") and one.target.dtype.is_float]
    for block, path in paths(program.body):
        if isinstance(block, Block) and block in sums:
            terms = _term_count(program, block, path, sizes)
            error += 2 * epsilon(block.target.dtype) * math.sqrt(terms)
    return error


def _term_count(
    program: Program, block: Block, path: Sequence[Any], sizes: Mapping[str, int]
) -> int:
    """About how many terms a reduction has.

    A loop whose extent varies counts as long as the longest axis of any buffer.
    """
    reduced_axes = set(block.over) or set(block.bindings) - variables(block.target)
    reduced_vars = variables([block.bindings[axis] for axis in reduced_axes])
    count = 1
    for loop in path:
        if set(bound_by((loop,))) & reduced_vars:
            for extent in [loop.extent] if isinstance(loop, For) else loop.extents:
                value = evaluate(extent, sizes)
                count *= max(value if isinstance(value, int) else _longest_axis(program, sizes), 1)
    return count


def _longest_axis(program: Program, sizes: Mapping[str, int]) -> int:
    extents = [extent for buffer in program.buffers.values() for extent in buffer.shape]
    return max((evaluate(extent, sizes) for extent in extents), default=1)


def holds_floats(array: Array) -> bool:
    return from_numpy(array.dtype) in (f16, bf16, f32, f64)


def wrong_elements(got: Array, want: Array, relative: float, slack: Any = 0.0) -> Array:
    """A mask of the elements that differ by too much.

    A float may be off by `relative` times its own size and the array's typical one, plus `slack`.
    inf and NaN must match.
    """
    mine, theirs = got.astype(float), want.astype(float)
    if not holds_floats(got):
        return np.asarray((got != want) & (np.abs(mine - theirs) >= slack))
    tiny = TINY.get(got.dtype.name, TINY["float32"])
    magnitudes = np.abs(theirs[np.isfinite(theirs) & (theirs != 0)])
    typical = np.median(magnitudes) if magnitudes.size else 0
    allowed = relative * (np.abs(theirs) + 2 * typical) + tiny + slack
    is_close = np.isfinite(theirs) & (np.abs(mine - theirs) <= allowed)
    return np.asarray(~(is_close | (mine == theirs) | (np.isnan(mine) & np.isnan(theirs))))


def jittered(array: Array, relative: float, rng: np.random.Generator) -> Array:
    """Floats moved by about as much as rounding moves the values computed from them."""
    if not holds_floats(array):
        return array
    factors = 1 + relative * rng.uniform(-1, 1, array.shape)
    return np.asarray(array.astype(float) * factors).astype(array.dtype)
