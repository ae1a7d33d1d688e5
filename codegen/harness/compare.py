"""How far a kernel's floats may be from the reference's."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tir.ir.dtypes import DType, bf16, f16, f32, f64, from_numpy
from tir.ir.expr import Load, Op, dtype_of
from tir.ir.program import Program
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import bound_by, paths, touched
from tir.running.arguments import Array, evaluate

ULPS = 8  # for one result that is no long sum: two implementations of exp may each be 4 off


def epsilon(dtype: DType) -> float:
    return 2.0 ** -{f16: 10, bf16: 7, f32: 23, f64: 52}[dtype.strong]


def _feeding(program: Program, output: str | None) -> list[Block]:
    """The blocks whose results can reach an output."""
    blocks, reached = list(find(program.body, Block)), {output}
    for _ in blocks:
        reached |= touched([block for block in blocks if block.target.buffer in reached])
    return [block for block in blocks if output is None or block.target.buffer in reached]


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
    for block, path in paths(program.body):
        if (
            isinstance(block, Block)
            and block in blocks
            and block.reducer in ("sum", "prod")
            and block.target.dtype.is_float
        ):
            over = set(block.over) or set(block.bindings) - variables(block.target)
            loops = [
                loop
                for loop in path
                if set(bound_by((loop,))) & variables([block.bindings[name] for name in over])
            ]
            extents = [
                evaluate(extent, sizes)
                for loop in loops
                for extent in ([loop.extent] if isinstance(loop, For) else loop.extents)
            ]
            longest = max(
                [
                    1,
                    *(
                        max(evaluate(extent, sizes), 1)
                        for buffer in program.buffers.values()
                        for extent in buffer.shape
                    ),
                ]
            )
            error += (
                2
                * epsilon(block.target.dtype)
                * math.sqrt(
                    math.prod(max(one, 1) if isinstance(one, int) else longest for one in extents)
                )
            )
    return error


def holds_floats(array: Array) -> bool:
    return from_numpy(array.dtype) in (f16, bf16, f32, f64)


def wrong_elements(got: Array, want: Array, relative: float, slack: Any = 0.0) -> Array:
    """Floats may be off by `relative` times their own size and the array's typical one, plus
    `slack`. inf and NaN must match.
    """
    if not holds_floats(got):
        return np.asarray((got != want) & (np.abs(got.astype(float) - want.astype(float)) >= slack))
    tiny = 2.0 ** {"float16": -24, "float64": -1022}.get(
        got.dtype.name, -126
    )  # f32 and f64 results may be flushed to 0
    mine, theirs = got.astype(float), want.astype(float)
    sizes = np.abs(theirs[np.isfinite(theirs) & (theirs != 0)])
    allowed = (
        relative * (np.abs(theirs) + 2 * (np.median(sizes) if sizes.size else 0)) + tiny + slack
    )
    is_close = np.isfinite(theirs) & (np.abs(mine - theirs) <= allowed)
    return np.asarray(~(is_close | (mine == theirs) | (np.isnan(mine) & np.isnan(theirs))))


def jittered(array: Array, relative: float, rng: np.random.Generator) -> Array:
    """Floats moved by about as much as rounding moves the values computed from them."""
    if not holds_floats(array):
        return array
    return np.asarray(
        array.astype(float) * (1 + relative * rng.uniform(-1, 1, array.shape))
    ).astype(array.dtype)
