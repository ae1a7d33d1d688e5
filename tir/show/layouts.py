"""A layout, as the offset of each element."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tir.errors import ProgramError
from tir.ir.dtypes import f32
from tir.ir.layouts import stored_shape, trace_layout
from tir.ir.printer import layout_text
from tir.ir.program import Buffer
from tir.ir.tiling import Layout
from tir.ir.traversal import size_names
from tir.running.arguments import evaluate
from tir.running.interpreter import placement
from tir.show.pictures import MOST_CELLS, Cell, Grid, Picture


def layout(index_map: Callable[..., Any] | Layout | str, /, shape: Sequence[int]) -> Picture:
    """Where each element of an array is stored, under a layout as `transform_layout` takes it.

    The columns are the last dimension, and the rows all the others.
    """
    try:
        extents = tuple(map(operator.index, shape))
    except TypeError:
        raise ProgramError(
            f"pass a shape of whole numbers, such as (8, 12), not {shape!r}"
        ) from None
    if not extents or min(extents) < 1 or max(math.prod(extents[:-1]), extents[-1]) > MOST_CELLS:
        raise ProgramError(
            f"pass a shape that makes 1 to {MOST_CELLS} rows and columns, such as (8, 12), not"
            f" {shape!r}"
        )
    buffer = Buffer("the array", f32, extents)
    traced = trace_layout(index_map, buffer, None)
    if sizes := size_names(traced):
        raise ProgramError(
            f"the layout uses the size {sizes[0]}; pass one with a number in its place"
        )
    buffer = replace(buffer, layout=traced)
    stored, places = (
        [evaluate(extent, {}) for extent in stored_shape(buffer)],
        placement(buffer, {}),
    )
    offsets: dict[int, tuple[int, ...]] = {}
    for index in np.ndindex(extents):
        offset, place = 0, [int(axis[index]) for axis in places]
        if min(place, default=0) < 0:
            raise ProgramError(
                f"the layout puts element {list(index)} at {place}, which is negative"
            )
        for extent, at in zip(stored, place, strict=True):
            offset = offset * extent + at
        if offsets.setdefault(offset, index) != index:
            raise ProgramError(
                f"the layout puts elements {list(offsets[offset])} and {list(index)} in one place"
            )

    size = math.prod(stored)
    cells = {
        divmod(at, extents[-1]): Cell(str(offset), shade=offset / size)
        for at, offset in enumerate(offsets)
    }
    rows, columns = (
        [",".join(map(str, row)) for row in np.ndindex(extents[:-1])],
        list(map(str, range(extents[-1]))),
    )
    grid = Grid(
        layout_text(traced).strip('"'),
        (",".join(traced.vars[:-1]), traced.vars[-1]),
        rows,
        columns,
        cells,
    )
    return Picture(
        [grid], f"Offsets in storage of shape {stored}. Holes: {size - len(offsets)} of {size}."
    )
