"""One block's executions, seen along two of its axes as a grid."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set

from tir.errors import ProgramError
from tir.ir.expr import Var
from tir.ir.stmt import Block, For, Unravel
from tir.ir.traversal import variables
from tir.ir.tree import Path, bound_by
from tir.running.executions import Execution
from tir.show.diagrams import MOST_CELLS, Cell, CellKind, Grid, Place

USE_SMALLER_SIZES = (
    "schedule a program with symbolic or smaller sizes in the same way, and pass small ones, such"
    " as N=8"
)


class Projection:
    """The last chosen axis runs along the columns. With fewer than two, there is only one row."""

    def __init__(
        self,
        number: int,
        block: Block,
        path: Path,
        axes: Sequence[str] | None,
        executions: Sequence[Execution],
        marked: Sequence[Execution],
    ) -> None:
        """`number` is that of its grid in the picture, and `marked` has a counterexample."""
        self._number = number
        self._block = block
        self._path = path
        # The block's own executions, by their positions among all.
        self._own = {
            time: one for time, one in enumerate(executions) if one.block.name == block.name
        }
        if not any(one.runs for one in self._own.values()):
            raise ProgramError(f"block {block.name} never runs at these sizes; pass larger ones")
        self._chosen = _default_axes(block, marked) if axes is None else _named_axes(block, axes)
        if self._is_skewed():
            # Its guards only give it its shape, and are not the edge of a tile.
            self._own = {time: one for time, one in self._own.items() if one.runs}

        rows, columns = zip(*map(self._point, self._own.values()), strict=True)
        self._rows = range(min(rows), max(rows) + 1)
        self._columns = range(min(columns), max(columns) + 1)
        if max(len(self._rows), len(self._columns)) > MOST_CELLS:
            raise ProgramError(
                f"block {block.name} makes {len(self._rows)} x {len(self._columns)} cells, and a"
                f" side holds {MOST_CELLS}; {USE_SMALLER_SIZES}"
            )

    def _is_skewed(self) -> bool:
        """Whether the two chosen axes share a loop."""
        loops = [variables(self._block.axes[axis].value) for axis in self._chosen]
        return len(loops) == 2 and not loops[0].isdisjoint(loops[1])

    def _point(self, execution: Execution) -> tuple[int, int]:
        row = column = 0
        for axis in self._chosen:
            value = execution.instance[axis]
            if value is None:
                raise ProgramError(
                    f"an axis of block {self._block.name} comes from data, so its instances are not"
                    " known"
                )
            row, column = column, value
        return row, column

    def place(self, execution: Execution) -> Place:
        row, column = self._point(execution)
        return Place(self._number, row - self._rows.start, column - self._columns.start)

    def tile_loops(self, shown: Iterable[Projection]) -> list[str]:
        """The variables of the outer loops of which each iteration is one tile.

        They reach to the innermost loop that shares a chosen axis with a loop inside it, or that
        holds another block of the picture too. A loop that is itself an axis only skews the others.
        """
        loops = bound_by(self._path)
        around_others = {id(loop) for other in shown if other is not self for loop in other._path}
        shared = tuple(loop for loop in self._path if id(loop) in around_others)
        depth = len(bound_by(shared))
        for axis in self._chosen:
            feeding = [var for var in loops if var in self._loops_feeding(axis)]
            cutting = [var for var in feeding[:-1] if Var(var) not in self._block.bindings.values()]
            depth = max([depth, *(loops.index(var) + 1 for var in cutting)])
        return loops[:depth]

    def _loops_feeding(self, axis: int) -> set[str]:
        feeding = variables(self._block.axes[axis].value)
        for loop in self._path:
            if isinstance(loop, Unravel) and feeding & set(loop.vars):
                feeding = (feeding - set(loop.vars)) | set(loop.pieces)
        # After `reschedule`, a loop over tiles shows only in the bounds of the loops inside it.
        in_axes = variables(self._block.axes)
        for loop in self._path:
            if isinstance(loop, For) and loop.var in feeding:
                feeding = feeding | (variables((loop.start, loop.stop)) - in_axes)
        return feeding

    def grid(
        self,
        order: Mapping[Place, int],
        padding: Set[int],
        tile_loops: Sequence[str],
        tiles: dict[object, int],
    ) -> Grid:
        """`tiles` numbers the iterations of `tile_loops`. All the grids of a picture add to it."""
        times_by_place = defaultdict(list)
        for time, execution in self._own.items():
            times_by_place[self.place(execution)].append(time)

        cells = {}
        for place, times in times_by_place.items():
            running = [time for time in times if self._own[time].runs]
            first = self._own[(running or times)[0]]
            # Two nests may use the same variables, so the outermost loop is part of the key.
            iteration = tuple((id(self._path[0]), var, first.loops[var]) for var in tile_loops)
            tile = tiles.setdefault(iteration, len(tiles))
            if running:
                kind: CellKind = "padding" if padding >= set(running) else "plain"
                repeats = max(Counter(self._own[time].instance for time in running).values())
                cell = Cell(str(order[place]), tile, kind, repeats)
            else:
                cell = Cell("", tile, "skipped")
            cells[place.row, place.column] = cell

        names = [self._block.axes[axis].name for axis in self._chosen]
        *_, row_axis, column_axis = ["", "", *names]
        rows = _labels(row_axis, self._rows)
        columns = _labels(column_axis, self._columns)
        return Grid(f"block {self._block.name}", (row_axis, column_axis), rows, columns, cells)


def _labels(axis: str, values: range) -> list[str]:
    return [str(value) if axis else "" for value in values]


def _default_axes(block: Block, marked: Sequence[Execution]) -> list[int]:
    """The first two, but those in which a counterexample's instances differ are preferred."""
    instances = [one.instance for one in marked if one.block.name == block.name]
    axes = range(len(block.axes))
    differing = [axis for axis in axes if len({instance[axis] for instance in instances}) > 1]
    others = [axis for axis in axes if axis not in differing]
    return sorted([*differing, *others][:2])


def _named_axes(block: Block, axes: Sequence[str]) -> list[int]:
    own = list(block.bindings)
    are_known = isinstance(axes, list | tuple) and all(name in own for name in axes)
    if not are_known or len(axes) not in (1, 2) or len(set(axes)) < len(axes):
        raise ProgramError(
            f"axes is a list of one or two of the axes {own} of block {block.name}, not {axes!r}"
        )
    return [own.index(name) for name in axes]
