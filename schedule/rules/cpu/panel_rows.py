"""A band for a nest with a product that works in place: two rows for the result, one for the terms.

isl's scheduler takes the first rows that are legal, and those may leave no third. So this searches
among the few rows that can be wanted: the indices that each block reads its operands at.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tir.analysis.fills import block_facts
from tir.errors import ScheduleError
from tir.ir.arith import simplify, stride
from tir.ir.expr import Expr, Size, Var, op
from tir.ir.traversal import size_names, variables
from tir.schedule.rules.cpu.bands import Band, Column
from tir.schedule.rules.cpu.products import Product
from tir.schedule.rules.nests import as_function, blocks_in
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses

BEYOND = 2**30  # times the sizes; as a row's value, it puts a block before or after all terms


@dataclass(frozen=True)
class PanelRows:
    outer: list[Column]  # loops that stay outside the tiles, such as one over a batch
    x: Column  # the result's rows
    y: Column  # and its columns
    z: Column  # the terms
    limits: list[Column]  # those of x and y that bound the terms, as `j` does in `k < j`
    own_limits: dict[str, list[Column]]  # for each block, those that it can reach first
    terms_come_first: bool  # whether they bound them from above


def cut_at_diagonal(sch: Schedule, name: str, product: Product) -> list[str]:
    """Gives each triangle its own copy of a block whose terms both sides bound, as in LU.

    Each copy's terms then have one limit. Returns the blocks that there are now.
    """
    facts = block_facts(sch.program, sch.get(name))
    row, column, term = (_index_of(sch, name, var) for var in product)
    for comparison in ("<=", ">="):
        has_both = facts.proves(op(comparison, term, row)) and facts.proves(
            op(comparison, term, column)
        )
        if has_both and not any(facts.proves(op(one, row, column)) for one in ("<=", ">=")):
            *_, inner = (loop for loop in sch.get_loops(name) if loop.name in product[:2])
            gap = simplify(row - column)
            diagonal = Var(inner.name) - gap * (stride(gap, inner.name) or 1)
            size = simplify(diagonal - sch.get(inner).start)
            parts = sch.loop_partition(inner, [as_function(size), None])
            return blocks_in([sch.get(part) for part in parts])
    return [name]


def panel_rows(sch: Schedule, band: Band, products: dict[str, Product]) -> PanelRows:
    """Rows are an operand's index, or if they fall, -1 less that. So their tiles are aligned."""
    name, product = next(iter(products.items()))
    loops = [loop.name for loop in sch.get_loops(name)]
    first = next(at for at, var in enumerate(loops) if var in product)
    shared = sch.get_loops(name)[:first]
    if any(sch.get_loops(other)[:first] != shared for other in band.names):
        raise ScheduleError(f"some blocks stand outside loop {loops[first - 1]}")
    outer: list[Column] = [dict.fromkeys(band.names, Var(var)) for var in loops[:first]]

    facts = block_facts(sch.program, sch.get(name))
    row, column, term = (_index_of(sch, name, var) for var in product)
    for comparison, sign in (("<=", 1), (">=", -1)):
        bounding = [facts.proves(op(comparison, term, side)) for side in (row, column)]
        for terms_come_first in (True, False) if any(bounding) else ():
            direction = sign if terms_come_first else -sign
            search = _Search(sch, band, products, outer, direction)
            if found := search.rows(
                [direction if one else 1 for one in bounding], terms_come_first
            ):
                from_above = "<=" if terms_come_first else ">="
                own = {one: _limits(sch, one, found, from_above) for one in band.names}
                limits = [side for side in found[:2] if any(side in own[one] for one in products)]
                own = {one: own[one] if len(limits) > 1 and own[one] else limits for one in own}
                return PanelRows(outer, *found, limits, own, terms_come_first)
    raise ScheduleError(f"the dependences allow no tiles along all three loops of block {name}")


def _index_of(sch: Schedule, name: str, var: str) -> Expr:
    """How a block's operands, or else its result, are indexed by one of its loops.

    Temporaries come last, as a scalar's copies are counted from the start of the loop.
    """
    result, *sources = accesses(sch.get(name))
    for load in sorted((*sources, result), key=lambda one: sch.program.is_temporary(one.buffer)):
        for index in load.indices:
            if variables(index) == {var} and stride(index, var) in (1, -1):
                return simplify(index)
    return Var(var)


class _Search:
    def __init__(
        self,
        sch: Schedule,
        band: Band,
        products: dict[str, Product],
        outer: list[Column],
        direction: int,
    ) -> None:
        self.sch, self.band, self.outer, self.direction = sch, band, outer, direction
        unit_of = band.dependences.unit_of
        self.products = {unit_of[name].name: (name, one) for name, one in products.items()}
        self.units = [*self.products, *(x.name for x in band.dependences.units)]
        self.units = list(dict.fromkeys(self.units))

    def rows(
        self, signs: list[int], terms_come_first: bool
    ) -> tuple[Column, Column, Column] | None:
        sizes = sum(map(Size, size_names(self.band.nest)), start=1)
        beyond = simplify(sizes * (-BEYOND if terms_come_first else BEYOND))
        terms = {unit: self._for_terms(unit, beyond) for unit in self.units}
        if (z := next(self._legal(terms), None)) is None:
            return None
        for x in self._legal({unit: self._for_side(unit, signs[0], 0) for unit in self.units}):
            columns = {}
            for unit in self.units:
                options = self._for_side(unit, signs[1], 1)
                unused = [one for one in options if variables(one) != variables(x[unit])]
                columns[unit] = unused if unit in self.products else [*unused, *options]
            if y := next(self._legal(columns), None):
                return x, y, z
        return None

    def _legal(self, options: dict[str, list[Expr]]) -> Iterator[Column]:
        return self.band.dependences.rising_rows(options, self.band.times(self.outer))

    def _along(self, unit: str, names: list[str], sign: int) -> list[Expr]:
        name = self.products[unit][0] if unit in self.products else unit
        indices = [_index_of(self.sch, name, var) for var in names]
        return [index if sign > 0 else simplify(-1 - index) for index in indices]

    def _loops(self, unit: str) -> list[str]:
        return [loop.name for loop in self.sch.get_loops(unit)[len(self.outer) :]]

    def _for_terms(self, unit: str, beyond: Expr) -> list[Expr]:
        if unit in self.products:
            return self._along(unit, [self.products[unit][1].k], self.direction)
        return [beyond, *self._along(unit, self._loops(unit)[::-1], self.direction)]

    def _for_side(self, unit: str, sign: int, side: int) -> list[Expr]:
        """A block goes with the product that it stands in the same loops as, if it can."""
        if unit in self.products:
            product = self.products[unit][1]
            is_first = unit == self.units[0]
            return self._along(
                unit, [product[side], product[1 - side]][: 1 if is_first else 2], sign
            )
        loops = self.sch.get_loops(unit)
        beside = [
            product[side]
            for name, product in self.products.values()
            if self.sch.get_loops(name)[: len(loops)] == loops
            and product[side] in self._loops(unit)
        ]
        return self._along(unit, list(dict.fromkeys([*beside, *self._loops(unit)])), sign)


def _limits(sch: Schedule, name: str, rows: tuple[Column, ...], comparison: str) -> list[Column]:
    """The sides that bound a block's terms. If one of them is always the tighter, just that."""
    (x, y, z), facts = rows, block_facts(sch.program, sch.get(name))
    sides = [side for side in (y, x) if facts.proves(op(comparison, z[name], side[name]))]
    for side in sides:
        if all(facts.proves(op(comparison, side[name], other[name])) for other in sides):
            return [side]
    return sides
