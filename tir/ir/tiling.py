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
    "D": "dimension level types", "L": "tail padding", "#": "an index type", "*": "a pointer type", "E": "an element size",
    "S": "a memory space", "SC": "a split", "P": "a physical shape", "M": "dynamic shape metadata",
}  # fmt: skip


@dataclass(frozen=True, init=False)
class Layout:
    """`Layout((0, 1), [(8, 128)])`, as JAX spells it, is `{1,0:T(8,128)}` in XLA's text, which
    starts at the minor dimension.
    """

    major_to_minor: tuple[int, ...]
    tiling: tuple[tuple[int | str, ...], ...]

    def __init__(
        self, major_to_minor: Sequence[int], tiling: Sequence[Sequence[Any]] | None = None
    ) -> None:
        try:
            order = tuple(map(operator.index, major_to_minor))
            tiles = tuple(
                tuple(
                    COMBINE if one in (COMBINE, -1, -(2**63)) else operator.index(one)
                    for one in tile
                )
                for tile in tiling or ()
            )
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
            if (
                not tile
                or tile[-1] == COMBINE
                or any(isinstance(one, int) and not 0 < one < 2**31 for one in tile)
            ):
                raise ProgramError(
                    f"the tile {_spelled(tile)} must have sizes from 1 to 2**31, and cannot end"
                    " with *"
                )
        object.__setattr__(self, "major_to_minor", order)
        object.__setattr__(self, "tiling", tiles)

    @staticmethod
    def parse(text: str) -> Layout:
        """Reads XLA's notation. A type and a shape before the brace are passed over."""
        found = isinstance(text, str) and re.fullmatch(
            r"(?:\w+\[[^\]]*\])?\{((?:[0-9]{1,9},?)*)(?::(.*))?\}", "".join(text.split())
        )
        if not found:
            raise ProgramError(f'a layout is written "{{1,0:T(8,128)}}", not {text!r}')
        tiles = re.match(
            r"(?:T((?:\((?:\*|[0-9]{1,10})(?:,(?:\*|[0-9]{1,10}))*\))+))?", rest := found[2] or ""
        )
        assert tiles is not None
        if rest := rest[tiles.end() :]:
            name = rest.partition("(")[0]
            raise ProgramError(
                f"the layout's attribute {name}(...), {ATTRIBUTES[name]}, is not supported"
                if name in ATTRIBUTES
                else f"{rest!r} in the layout {text!r} is no tile"
            )
        tiling = [
            [one if one == COMBINE else int(one) for one in tile.split(",")]
            for tile in re.findall(r"\((.*?)\)", tiles[1] or "")
        ]
        return Layout([int(one) for one in found[1].split(",") if one][::-1], tiling)

    def __str__(self) -> str:
        tiles = ":T" * bool(self.tiling) + "".join(map(_spelled, self.tiling))
        return f"{{{','.join(map(str, self.major_to_minor[::-1]))}{tiles}}}"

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
            axes = [(1, 0)] * (len(tile) - len(axes)) + axes
            axes, tiled, inner, joined = (
                axes[: len(axes) - len(tile)],
                axes[len(axes) - len(tile) :],
                [],
                None,
            )
            for size, (extent, at) in zip(tile, tiled, strict=True):
                extent, at = (
                    (extent, at)
                    if joined is None
                    else (joined[0] * extent, joined[1] * extent + at)
                )
                joined = (extent, at) if size == COMBINE else None
                if isinstance(size, int):
                    axes.append(((extent + (size - 1)) // size, at // size))
                    inner.append((size, at % size))
            axes += inner
        return tuple(extent for extent, _ in axes), tuple(at for _, at in axes)

    def size(self, shape: Sequence[int]) -> int:
        """How many elements the storage has, holes included."""
        return int(math.prod(self.place(_checked(shape), [0] * len(shape))[0]))

    def offset(self, shape: Sequence[int], index: Sequence[int]) -> int:
        """How many elements of the storage come before this one."""
        if len(index) != len(shape) or not all(
            0 <= at < extent for at, extent in zip(_checked(index), shape, strict=True)
        ):
            raise ProgramError(f"the index {list(index)} is outside the shape {list(shape)}")
        position = 0
        for extent, at in zip(*self.place(_checked(shape), _checked(index)), strict=True):
            position = position * extent + at
        return position

    def pack(self, array: Any, fill: Any = 0) -> np.ndarray[Any, Any]:
        """A new array in the shape of the storage, as a kernel takes it, with `fill` in the
        holes.
        """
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


def _spelled(tile: Sequence[int | str]) -> str:
    return f"({','.join(map(str, tile))})"


def _checked(numbers: Sequence[int]) -> tuple[int, ...]:
    if not all(hasattr(one, "__index__") and one >= 0 for one in numbers):
        raise ProgramError(f"{list(numbers)} must be whole numbers, none negative")
    return tuple(map(operator.index, numbers))
