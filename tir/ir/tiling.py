"""XLA's layouts: an order of dimensions, and tiles."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tir.errors import ProgramError

COMBINE = "*"  # in a tile: this dimension joins the next before it is tiled
ATTRIBUTES = {
    "D": "dimension level types",
    "L": "tail padding",
    "#": "an index type",
    "*": "a pointer type",
    "E": "an element size",
    "S": "a memory space",
    "SC": "a split",
    "P": "a physical shape",
    "M": "dynamic shape metadata",
}
# An optional type and shape, then in braces the order of dimensions and the attributes.
NOTATION = re.compile(r"(?:\w+\[[^\]]*\])?\{((?:[0-9]{1,9},?)*)(?::(.*))?\}")
TILE_SIZE = r"(?:\*|[0-9]{1,10})"
TILES = re.compile(rf"(?:T((?:\({TILE_SIZE}(?:,{TILE_SIZE})*\))+))?")  # as in T(8,128)(2,1)


@dataclass(frozen=True, init=False)
class Layout:
    """An order of dimensions, and tiles, as JAX spells them: `Layout((0, 1), [(8, 128)])`.

    XLA's text for that is `{1,0:T(8,128)}`, which starts at the minor dimension.
    """

    major_to_minor: tuple[int, ...]
    tiling: tuple[tuple[int | str, ...], ...]

    def __init__(
        self, major_to_minor: Sequence[int], tiling: Sequence[Sequence[Any]] | None = None
    ) -> None:
        try:
            order = tuple(map(operator.index, major_to_minor))
            tiles = tuple(tuple(map(_tile_size, tile)) for tile in tiling or ())
        except TypeError:
            raise ProgramError(
                f"a layout is written Layout((0, 1), [(8, 128)]), not with {major_to_minor!r} and"
                f" {tiling!r}"
            ) from None
        if sorted(order) != list(range(len(order))):
            raise ProgramError(
                f"the order of a layout must have each dimension from 0 to {len(order) - 1} once,"
                f" unlike {list(order)}"
            )
        for tile in tiles:
            is_in_range = all(0 < size < 2**31 for size in tile if isinstance(size, int))
            if not tile or tile[-1] == COMBINE or not is_in_range:
                raise ProgramError(
                    f"the tile {_spelled(tile)} must have sizes from 1 to 2**31, and cannot end"
                    " with *"
                )
        object.__setattr__(self, "major_to_minor", order)
        object.__setattr__(self, "tiling", tiles)

    @staticmethod
    def parse(text: str) -> Layout:
        """Reads XLA's notation. A type and a shape before the brace are passed over."""
        found = NOTATION.fullmatch("".join(text.split())) if isinstance(text, str) else None
        if found is None:
            raise ProgramError(f'a layout is written "{{1,0:T(8,128)}}", not {text!r}')
        minor_to_major = [int(axis) for axis in found[1].split(",") if axis]
        attributes = found[2] or ""
        tiles = TILES.match(attributes)
        assert tiles is not None  # it may match nothing
        if rest := attributes[tiles.end() :]:
            name = rest.partition("(")[0]
            if name in ATTRIBUTES:
                what = f"{name}(...), {ATTRIBUTES[name]}"
                raise ProgramError(f"the layout's attribute {what}, is not supported")
            raise ProgramError(f"{rest!r} in the layout {text!r} is no tile")
        tiling = [
            [size if size == COMBINE else int(size) for size in tile.split(",")]
            for tile in re.findall(r"\((.*?)\)", tiles[1] or "")
        ]
        return Layout(minor_to_major[::-1], tiling)

    def __str__(self) -> str:
        order = ",".join(map(str, reversed(self.major_to_minor)))
        tiles = "".join(map(_spelled, self.tiling))
        return f"{{{order}:T{tiles}}}" if tiles else f"{{{order}}}"

    def __repr__(self) -> str:
        return f'Layout.parse("{self}")'

    def place(
        self, shape: Sequence[Any], index: Sequence[Any]
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The shape of the storage, and where in it an element is.

        Numbers, arrays and expressions all serve.
        """
        if not len(shape) == len(index) == len(self.major_to_minor):
            raise ProgramError(
                f"the layout {self} is for {len(self.major_to_minor)} dimensions, not for the shape"
                f" {list(shape)}"
            )
        axes = [(shape[at], index[at]) for at in self.major_to_minor]
        for tile in self.tiling:
            axes = _tiled(axes, tile)
        return tuple(extent for extent, _ in axes), tuple(at for _, at in axes)

    def size(self, shape: Sequence[int]) -> int:
        """How many elements the storage has, holes included."""
        return int(math.prod(self.place(_checked(shape), [0] * len(shape))[0]))

    def offset(self, shape: Sequence[int], index: Sequence[int]) -> int:
        """How many elements of the storage come before this one."""
        if len(index) != len(shape) or not all(map(operator.lt, _checked(index), shape)):
            raise ProgramError(f"the index {list(index)} is outside the shape {list(shape)}")
        position = 0
        for extent, at in zip(*self.place(_checked(shape), _checked(index)), strict=True):
            position = position * extent + at
        return position

    def pack(self, array: Any, fill: Any = 0) -> np.ndarray[Any, Any]:
        """A new array in the storage's shape, as a kernel takes it, with `fill` in the holes."""
        array = np.asarray(array)
        stored, places = self._places(array.shape)
        packed = np.full(stored, fill, array.dtype)
        packed[places] = array
        return packed

    def unpack(self, packed: Any, shape: Sequence[int]) -> np.ndarray[Any, Any]:
        """A new array of this shape, from storage of any shape."""
        stored, places = self._places(_checked(shape))
        if np.size(packed) != math.prod(stored):
            raise ProgramError(
                f"the shape {list(shape)} takes {math.prod(stored)} elements in the layout {self},"
                f" not {np.size(packed)}"
            )
        return np.array(np.reshape(np.asarray(packed), stored)[places])

    def _places(self, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[Any, ...]]:
        stored, places = self.place(shape, np.indices(shape, sparse=True))
        return stored, tuple(np.broadcast_to(one, shape) for one in places)


def _tile_size(size: Any) -> int | str:
    """JAX and XLA each have a number for `*`."""
    return COMBINE if size in (COMBINE, -1, -(2**63)) else operator.index(size)


def _tiled(axes: list[tuple[Any, Any]], tile: Sequence[int | str]) -> list[tuple[Any, Any]]:
    """Each axis is an extent and an index. A tile splits the last few, and its own go last."""
    missing = max(len(tile) - len(axes), 0)
    axes = [(1, 0)] * missing + axes
    first = len(axes) - len(tile)
    outer, inner = axes[:first], []
    combined = None  # the axes before this one that join it
    for size, (extent, at) in zip(tile, axes[first:], strict=True):
        if combined is not None:
            extent, at = combined[0] * extent, combined[1] * extent + at
        if isinstance(size, int):
            outer.append(((extent + (size - 1)) // size, at // size))
            inner.append((size, at % size))
        combined = (extent, at) if size == COMBINE else None
    return outer + inner


def _spelled(tile: Sequence[int | str]) -> str:
    return f"({','.join(map(str, tile))})"


def _checked(numbers: Sequence[int]) -> tuple[int, ...]:
    if not all(hasattr(one, "__index__") and one >= 0 for one in numbers):
        raise ProgramError(f"{list(numbers)} must be whole numbers, none negative")
    return tuple(map(operator.index, numbers))
