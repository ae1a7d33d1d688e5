"""Factorizations, triangular solves and other products that read what they write.

The terms of such a product come in two kinds. A term is *near* if the row or column that it reads
is in the same panel as its result, and may so be unfinished. All others are *far*, and are an
ordinary product, which gets register tiles. Panels of two widths leave few terms near.
"""

from collections.abc import Iterator

from tir.analysis.facts import Facts
from tir.analysis.fills import block_facts
from tir.errors import ScheduleError
from tir.ir.arith import simplify, stride
from tir.ir.expr import Expr, Var, any_of, negate, op, select
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import changed_nests, substitute
from tir.schedule.estimates import vector_lanes
from tir.schedule.rules.cpu.bands import Band, Column, tiles_of
from tir.schedule.rules.cpu.products import (
    Product,
    has_own_loops,
    may_be_product,
    product_of,
    spelled_as_product,
)
from tir.schedule.rules.cpu.register_tiles import RegisterTiles
from tir.schedule.rules.cpu.threads import share_among_threads
from tir.schedule.rules.cpu.vectors import vectorize_innermost
from tir.schedule.rules.nests import blocks_in, handle, one_proof_budget
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses
from tir.targets.target import Target

WIDE = 96  # a multiple of most register tiles' sides
NARROW = 8  # or a vector's lanes, if those are more
ACROSS = 2 * WIDE  # the side of a tile along which the terms do not depend on the result


def schedule(sch: Schedule, cpu: Target, nest: For) -> None:
    candidates = [name for name in blocks_in(nest) if may_be_product(sch, name)]
    trial = sch.copy()
    names = [name for name in candidates if spelled_as_product(trial, name)]
    if not names or all(_needs_no_panels(trial, name) for name in names):
        return
    with one_proof_budget(nest):
        products = {name: product for name in names if (product := spelled_as_product(sch, name))}
        _Panels(sch, cpu, Band(sch, handle(nest)), products).apply()


def _needs_no_panels(sch: Schedule, name: str) -> bool:
    block, product = sch.get(name), product_of(sch, name)
    is_in_place = block.target.buffer in {load.buffer for load in accesses(block)[1:]}
    return product is not None and has_own_loops(sch, name, product) and not is_in_place


class _Panels:
    def __init__(self, sch: Schedule, cpu: Target, band: Band, products: dict[str, Product]):
        self.sch, self.cpu, self.band = sch, cpu, band
        name, product = next(iter(products.items()))
        places = [_row_of(band, name, var) for var in product]
        # The rows for the result's two sides, and for the terms.
        self.x, self.y, self.z = (_aligned(sch, band.rows[at], name) for at in places)
        self.batch = [row for at, row in enumerate(band.rows) if at not in places]
        self.limits, self.terms_come_first = self._limits(list(products))
        self.narrow = max(NARROW, vector_lanes(cpu, sch.get(name).target.dtype))
        self.wide = sch.sample_categorical([48, WIDE, 192], default=WIDE, name=f"{name}.panel")
        self.stores = {(sch.get(one).target, sch.get(one).value): one for one in products}
        self.bindings = {one: dict(sch.get(one).bindings) for one in products}

    def _limits(self, products: list[str]) -> tuple[list[Column], bool]:
        """The sides that bound the terms, as `j` does in `k < j`, and whether from above."""
        for comparison in ("<=", ">="):
            limits: list[Column] = []
            for name in products:
                facts = block_facts(self.sch.program, self.sch.get(name))
                sides = [
                    side
                    for side in (self.y, self.x)
                    if facts.proves(op(comparison, self.z[name], side[name]))
                ]
                limits += _tightest(facts, name, sides, comparison)
            if limits:
                return [side for side in (self.x, self.y) if side in limits], comparison == "<="
        raise ScheduleError("no index of the result bounds the terms, as it does in a triangle")

    def _is_near(self, name: str, size: int) -> Expr:
        comparison = ">=" if self.terms_come_first else "<="
        term = self.z[name] // size
        return any_of(op(comparison, term, limit[name] // size) for limit in self.limits)

    def _phase(self, size: int) -> Column:
        """It puts the far terms and the near ones in the order that the terms' own row has."""
        near = {name: self._is_near(name, size) for name in self.z}
        return near if self.terms_come_first else {name: negate(near[name]) for name in near}

    def _if_near(self, size: int, column: Column) -> Column:
        return {name: select(self._is_near(name, size), one, 0) for name, one in column.items()}

    def apply(self) -> None:
        sch, band, wide, narrow = self.sch, self.band, self.wide, self.narrow
        sides = sorted([self.y, self.x], key=lambda side: side not in self.limits)
        tiles = [tiles_of(side, wide if side in self.limits else ACROSS) for side in sides]
        outer = [
            *band.order_of_tiles([*self.batch, *tiles], self.cpu.threads),
            self._phase(wide),
            *(self._if_near(wide, tiles_of(limit, narrow)) for limit in self.limits),
            self._phase(narrow),
            self._if_near(narrow, self.z),
        ]
        # Innermost is a side that no term waits for, if there is one.
        inner = [dict(row) for row in (self.z, *(sides if len(self.limits) == 1 else sides[::-1]))]
        for name, loops in band.loops_of_other_units(self.bindings).items():
            for row, value in zip(inner, (0, 0, 0, *loops)[-3:], strict=True):
                row[name] = value
        places: Column = {name: at for at, name in enumerate(band.names)}
        before = sch.program
        band.reschedule([*outer, band.statement_order(outer), *inner, places])

        nests = changed_nests(before, sch.program)
        for block in list(find(nests, Block)):
            with sch.attempt("register tiles") as tried:
                is_tiled = self._in_register_tiles(block)
            if tried.refusal or not is_tiled:
                with sch.attempt("vectors"):
                    vectorize_innermost(sch, block.name)
        for nest in nests:
            if isinstance(nest, For) and self.cpu.threads > 1:
                share_among_threads(sch, self.cpu, sch.get(handle(nest)), depth=2)

    def _in_register_tiles(self, block: Block) -> bool:
        """Tiles a copy of a product if its terms are far."""
        sch, origin = self.sch, self.stores.get((block.target, block.value))
        product = product_of(sch, block.name, least=1) if origin else None
        if origin is None or product is None or not has_own_loops(sch, block.name, product):
            return False
        for is_narrow, size in ((False, self.wide), (True, self.narrow)):
            near = substitute(self._in_axes(origin, self._is_near(origin, size)), block.bindings)
            if not block_facts(sch.program, block).allow([near]):
                x, y = (size if side in self.limits else ACROSS for side in (self.x, self.y))
                tiles = RegisterTiles(sch, self.cpu, block.name, product)
                tiles.depth = min(tiles.depth, self.wide) if is_narrow else tiles.depth
                tiles.apply(tiles.shape(x, y, must_divide=True), (x, y), is_narrow)
                return True
        return False

    def _in_axes(self, name: str, expr: Expr) -> Expr:
        axes = {str(loop): Var(axis) for axis, loop in self.bindings[name].items()}
        return substitute(expr, axes)


def _row_of(band: Band, name: str, var: str) -> int:
    for at, row in enumerate(band.rows):
        if variables(row[name]) == {var} and stride(row[name], var) in (1, -1):
            return at
    raise ScheduleError(f"the dependences do not allow tiles along loop {var} of block {name}")


def _aligned(sch: Schedule, row: Column, name: str) -> Column:
    """The row, shifted so that its tiles start at multiples of their size in a block's operands."""
    (var,) = variables(row[name])
    for index in _indices(sch.get(name)):
        if variables(index) == {var} and stride(index, var) in (1, -1):
            wanted = index if stride(index, var) == stride(row[name], var) else -1 - index
            shift = simplify(wanted - row[name])
            return {one: simplify(value + shift) for one, value in row.items()}
    return row


def _indices(block: Block) -> Iterator[Expr]:
    for load in accesses(block)[1:]:
        yield from load.indices


def _tightest(facts: Facts, name: str, sides: list[Column], comparison: str) -> list[Column]:
    for side in sides:
        if all(facts.proves(op(comparison, side[name], other[name])) for other in sides):
            return [side]
    return sides
