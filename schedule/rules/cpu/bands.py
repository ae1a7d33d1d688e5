"""Tiles of a permutable band, which the rules for panels and for time tiles share.

A band gives each block of a nest a few affine *rows*, none of which falls along any dependence.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from tir.analysis.dependences import Dependences
from tir.errors import ScheduleError
from tir.ir.arith import stride
from tir.ir.expr import Expr, Var, is_const, number
from tir.ir.inits import reduction_vars
from tir.ir.program import IndexMap
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import path_to, paths, substitute
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.nests import loops_by_axis, require_plain_loops
from tir.schedule.schedule import Schedule

Column: TypeAlias = dict[str, Expr]  # one entry of the times: its value for each block


class Band:
    def __init__(self, sch: Schedule, nest: LoopHandle) -> None:
        """The nest's inits become blocks, so that they get rows of their own."""
        for block in list(find(sch.get(nest), Block)):
            require_plain_loops(sch, block.name)
            if block.over:
                summed = reduction_vars(block, path_to(sch.program, sch.get(block.name)))
                loops = sch.get_loops(block.name)
                sch.decompose_reduction(block.name, next(x for x in loops if x.name in summed))
        self.sch, self.nest = sch, sch.get(nest)
        self.dependences = Dependences(sch.program, self.nest)
        self.names = list(self.dependences.unit_of)

    @functools.cached_property
    def rows(self) -> list[Column]:
        """Those that isl's scheduler finds."""
        rows = self.dependences.band()
        return [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]

    def row_along(self, name: str, var: str) -> Column:
        """The one that follows just this loop of a block, forwards or backwards."""
        for row in self.rows:
            if variables(row[name]) == {var} and stride(row[name], var) in (1, -1):
                return row
        raise ScheduleError(f"the dependences do not allow tiles along loop {var} of block {name}")

    def places(self) -> Column:
        """As the last entry, it keeps the blocks of a unit in their order."""
        return {name: at for at, name in enumerate(self.names)}

    def carries(self, row: Column) -> bool:
        return not self.dependences.are_independent(self.times([row]))

    def order_of_tiles(self, tiles: Sequence[Column], threads: int) -> list[Column]:
        """So that the first entry, or else the second, gives a loop that threads can share.

        That is a row which carries nothing, or else the tiles of one wavefront.
        """
        free = [tile for tile in tiles if not self.carries(tile)]
        rest = [tile for tile in tiles if tile not in free]
        if free or threads == 1 or len(tiles) < 2:
            return [*free, *rest]
        first, second, *others = tiles
        return [{name: first[name] + second[name] for name in first}, second, *others]

    def statement_order(self, outer: Sequence[Column]) -> Column:
        """A constant for each block, which orders those that some outer entries leave tied."""
        ranks = self.dependences.ranks(self.times(outer))
        if ranks is None:
            raise ScheduleError("the blocks of one step depend on each other in a cycle")
        return dict(ranks)

    def loops_of_other_units(self, names: Iterable[str]) -> dict[str, list[Expr]]:
        """The loops as written of each block that stands apart from these."""
        unit_of = self.dependences.unit_of
        units = {unit_of[name] for name in names}
        others = {name: unit for name, unit in unit_of.items() if unit not in units}
        return {name: list(map(Var, unit.model.vars)) for name, unit in others.items()}

    def reschedule(self, columns: Sequence[Column]) -> None:
        reschedule(self.sch, self.times(columns))

    def written_order(self) -> list[Column]:
        """The entries that say the order as written: loops, and places between them."""
        times: dict[str, list[Expr]] = {}
        for block, path in paths((self.nest,)):
            if isinstance(block, Block):
                times[block.name] = []
                for loop, inner in zip(path, (*path[1:], block), strict=True):
                    assert isinstance(loop, For)
                    place = next(at for at, one in enumerate(loop.body) if one is inner)
                    times[block.name] += [Var(loop.var), place]
        length = max(map(len, times.values()))
        return [
            {name: time[at] if at < len(time) else 0 for name, time in times.items()}
            for at in range(length)
        ]

    def times(self, columns: Sequence[Column]) -> dict[str, list[Expr]]:
        return {name: [column[name] for column in columns] for name in self.names}


def tiles_of(row: Column, size: int) -> Column:
    return {name: value // size for name, value in row.items()}


def reschedule(sch: Schedule, times: Mapping[str, Sequence[Expr]]) -> None:
    """The times are written in the blocks' loops, which must be their axes."""
    functions = {}
    for name, time in times.items():
        require_plain_loops(sch, name)
        axes = {loop.name: Var(axis) for axis, loop in loops_by_axis(sch, name).items()}
        entries = tuple(int(number(entry)) if is_const(entry) else entry for entry in time)
        functions[name] = IndexMap(tuple(sch.get(name).bindings), substitute(entries, axes))
    sch.reschedule(functions)
