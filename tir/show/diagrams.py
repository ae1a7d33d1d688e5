"""What a picture shows: grids of labelled cells, with arrows between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

MOST_CELLS = 40  # along one side of a grid; past that, labels cannot be read

CellKind = Literal["plain", "padding", "skipped"]


class Place(NamedTuple):
    grid: int
    row: int
    column: int


class Cell(NamedTuple):
    label: str
    tile: int = 0  # neighbours in different tiles get a line between them
    kind: CellKind = "plain"
    repeats: int = 1  # how often it is computed
    shade: float | None = None  # from 0 to 1; without it, the tile decides the colour


class Arrow(NamedTuple):
    source: Place
    target: Place
    carries_value: bool  # if not, the target only reuses the source's storage


@dataclass(frozen=True)
class Grid:
    title: str
    axes: tuple[str, str]  # the names of the rows and of the columns
    rows: Sequence[str]
    columns: Sequence[str]
    cells: Mapping[tuple[int, int], Cell]  # by row and column


@dataclass(frozen=True, repr=False)
class Diagram:
    grids: Sequence[Grid]
    caption: str
    arrows: Sequence[Arrow] = ()
    broken: Sequence[Place] = ()  # a counterexample's executions, the one depended on first

    @property
    def cells(self) -> list[Cell]:
        return [cell for grid in self.grids for cell in grid.cells.values()]

    @property
    def has_repeats(self) -> bool:
        return any(cell.repeats > 1 for cell in self.cells)

    def has(self, kind: CellKind) -> bool:
        return any(cell.kind == kind for cell in self.cells)
