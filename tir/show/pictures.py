"""Grids of labelled cells with arrows between them, and their form as text."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, TextIO

from pygments.console import ansiformat

from tir.errors import Error
from tir.ir.listing import wants_colour

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_CELLS = 40  # along one side of a grid; past that, labels cannot be read
_INKS = ("blue", "green", "magenta", "cyan", "yellow")


class Place(NamedTuple):
    grid: int
    row: int
    column: int


class Cell(NamedTuple):
    label: str
    tile: int = 0  # neighbours that differ in it get a line between them
    kind: Literal["plain", "padding", "skipped"] = "plain"
    repeats: int = 1
    shade: float | None = None  # from 0 to 1; without it, the tile decides the colour


class Arrow(NamedTuple):
    source: Place
    target: Place
    carries_value: bool


@dataclass(frozen=True)
class Grid:
    title: str
    axes: tuple[str, str]  # the names of the rows and of the columns
    rows: Sequence[str]
    columns: Sequence[str]
    cells: Mapping[tuple[int, int], Cell]


@dataclass(frozen=True, repr=False)
class Picture:
    """A notebook draws it, and `str` gives it as text."""

    grids: Sequence[Grid]
    caption: str
    arrows: Sequence[Arrow] = ()
    broken: Sequence[Place] = ()  # a counterexample's executions, the one depended on first

    def __repr__(self) -> str:
        return self._text(colour=False)

    def print(self, file: TextIO | None = None) -> None:
        """In colour on a terminal, and plain elsewhere."""
        file = file or sys.stdout
        print(self._text(wants_colour(file)), file=file)

    def figure(self) -> Figure:
        """A new matplotlib figure."""
        try:
            from tir.show.figures import draw
        except ModuleNotFoundError as error:
            raise Error(
                f"pictures need matplotlib ({error}): pip install '.[plot]', or use .print()"
            ) from None
        return draw(self)

    def save(self, file: str | os.PathLike[str] | io.BytesIO) -> None:
        """In the format that the name ends with, or else as PNG."""
        self.figure().savefig(
            file, bbox_inches="tight", pad_inches=0.15, facecolor="white", dpi=100
        )

    def _repr_png_(self) -> bytes:
        self.save(data := io.BytesIO())
        return data.getvalue()

    def _text(self, colour: bool) -> str:
        lines = []
        for at, grid in enumerate(self.grids):
            labels = {
                place: self._label(Place(at, *place), cell) for place, cell in grid.cells.items()
            }
            width = max(map(len, (*labels.values(), *grid.columns)))
            corner = " \\ ".join(filter(None, grid.axes))
            margin = max(map(len, (corner, *grid.rows)))
            for place, cell in grid.cells.items():
                ink = "*red*" if (at, *place) in self.broken else _INKS[cell.tile % len(_INKS)]
                labels[place] = (
                    ansiformat(ink, labels[place].rjust(width))
                    if colour
                    else labels[place].rjust(width)
                )
            lines += [
                grid.title,
                f"{corner:>{margin}} | {' '.join(name.rjust(width) for name in grid.columns)}",
            ]
            for row, name in enumerate(grid.rows):
                cells = (
                    labels.get((row, column), " " * width) for column in range(len(grid.columns))
                )
                lines.append(f"{name:>{margin}} | {' '.join(cells)}".rstrip())
        cells_used = [cell for grid in self.grids for cell in grid.cells.values()]
        key = {
            "(n) padding": any(cell.kind == "padding" for cell in cells_used),
            ". skipped by a guard": any(cell.kind == "skipped" for cell in cells_used),
            "n*r computed r times": any(cell.repeats > 1 for cell in cells_used),
            "!n the counterexample": bool(self.broken),
        }
        return "\n".join(
            filter(
                None,
                [
                    *lines,
                    self.caption,
                    "; ".join(words for words, is_used in key.items() if is_used),
                ],
            )
        )

    def _label(self, place: Place, cell: Cell) -> str:
        label = {"plain": cell.label, "padding": f"({cell.label})", "skipped": "."}[cell.kind]
        return "!" * (place in self.broken) + label + f"*{cell.repeats}" * (cell.repeats > 1)
