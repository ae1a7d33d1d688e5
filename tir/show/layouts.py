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
from tir.show.diagrams import MOST_CELLS, Cell, Grid
from tir.show.pictures import Picture


def layout(index_map: Callable[..., Any] | Layout | str, /, shape: Sequence[int]) -> Picture:
    """Where each element of an array is stored, under a layout as `transform_layout` takes it.

    The columns are the last dimension, and the rows all the others.
    """
    extents = _checked_shape(shape)
    buffer = Buffer("the array", f32, extents)
    traced = trace_layout(index_map, buffer, None)
    if sizes := size_names(traced):
        raise ProgramError(
            f"the layout uses the size {sizes[0]}; pass one with a number in its place"
        )
    buffer = replace(buffer, layout=traced)
    storage_shape = [evaluate(extent, {}) for extent in stored_shape(buffer)]
    storage_size = math.prod(storage_shape)
    offsets = _offsets(buffer, extents, storage_shape)

    *row_extents, width = extents
    *row_vars, column_var = traced.vars
    grid = Grid(
        title=layout_text(traced).strip('"'),
        axes=(",".join(row_vars), column_var),
        rows=[",".join(map(str, row)) for row in np.ndindex(*row_extents)],
        columns=[str(column) for column in range(width)],
        cells={
            divmod(position, width): Cell(str(offset), shade=offset / storage_size)
            for position, offset in enumerate(offsets)
        },
    )
    holes = storage_size - len(offsets)
    caption = f"Offsets in storage of shape {storage_shape}. Holes: {holes} of {storage_size}."
    return Picture([grid], caption)


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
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
    return extents


def _offsets(buffer: Buffer, shape: tuple[int, ...], storage_shape: Sequence[int]) -> list[int]:
    """Where each element is stored, row by row."""
    stored_indices = placement(buffer, {})
    elements: dict[int, list[int]] = {}  # by offset
    for element in np.ndindex(shape):
        place = [int(along_axis[element]) for along_axis in stored_indices]
        if min(place, default=0) < 0:
            raise ProgramError(
                f"the layout puts element {list(element)} at {place}, which is negative"
            )
        offset = 0
        for extent, position in zip(storage_shape, place, strict=True):
            offset = offset * extent + position
        if offset in elements:
            raise ProgramError(
                f"the layout puts elements {elements[offset]} and {list(element)} in one place"
            )
        elements[offset] = list(element)
    return list(elements)
