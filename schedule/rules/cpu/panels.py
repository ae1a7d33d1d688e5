"""Factorizations, triangular solves and other products that read what they write.

The terms of such a product come in two kinds. A term is *near* if the row or column that it reads
is in the same panel as its result, and may so be unfinished. All others are *far*, and are an
ordinary product, which gets register tiles. Panels of two widths leave few terms near.
"""

from tir.analysis.fills import block_facts
from tir.analysis.statements import same_statement
from tir.ir.expr import FALSE, Expr, any_of, negate, op, select
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import changed_nests, substitute
from tir.schedule.estimates import vector_lanes
from tir.schedule.rules.cpu.bands import Band, Column, tiles_of
from tir.schedule.rules.cpu.panel_rows import cut_at_diagonal, panel_rows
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
        names = [x for name, one in products.items() for x in cut_at_diagonal(sch, name, one)]
        products = {name: product for name in names if (product := product_of(sch, name))}
        panels = _Panels(sch, cpu, Band(sch, handle(nest)), products)
        times = panels.times()
    panels.apply(times)


def _needs_no_panels(sch: Schedule, name: str) -> bool:
    block, product = sch.get(name), product_of(sch, name)
    is_in_place = block.target.buffer in {load.buffer for load in accesses(block)[1:]}
    return product is not None and has_own_loops(sch, name, product) and not is_in_place


class _Panels:
    def __init__(self, sch: Schedule, cpu: Target, band: Band, products: dict[str, Product]):
        self.sch, self.cpu, self.band, self.products = sch, cpu, band, products
        self.rows = panel_rows(sch, band, products)
        self.originals = {name: sch.get(name) for name in products}
        name, first = next(iter(self.originals.items()))
        self.narrow = max(NARROW, vector_lanes(cpu, first.target.dtype))
        self.wide = sch.sample_categorical([48, WIDE, 192], default=WIDE, name=f"{name}.panel")

    def apply(self, times: list[Column]) -> None:
        sch, before = self.sch, self.sch.program
        self.band.reschedule(times)
        nests = changed_nests(before, sch.program)
        for block in list(find(nests, Block)):
            with sch.attempt("register tiles") as tried:
                is_tiled = self._in_register_tiles(block)
            if tried.refusal or not is_tiled:
                with sch.attempt("vectors"):
                    vectorize_innermost(sch, block.name)
        for nest in nests:
            if isinstance(nest, For) and self.cpu.threads > 1:
                depth = len(self.rows.outer) + 2
                share_among_threads(sch, self.cpu, sch.get(handle(nest)), depth)

    def times(self) -> list[Column]:
        """A tile of the result takes its far terms, and then goes through its narrow panels."""
        rows, band, wide, narrow = self.rows, self.band, self.wide, self.narrow
        limits = rows.limits
        sides = sorted([rows.y, rows.x], key=lambda side: side not in limits)
        tiles = [tiles_of(side, wide if side in limits else ACROSS) for side in sides]
        outer = [*rows.outer, *band.order_of_tiles(tiles, self.cpu.threads), self._phase(wide)]
        outer += [self._if_near(wide, tiles_of(limit, narrow)) for limit in limits]
        outer.append(self._phase(narrow))
        if limits == [rows.y]:  # near terms then run down columns, whose lines must stay in level 1
            outer.append(self._if_near(narrow, tiles_of(rows.x, NARROW)))
        # With two limits, isl could not start a loop at the lesser of them.
        steps = {name: z % narrow if len(limits) > 1 else z for name, z in rows.z.items()}
        outer.append(self._if_near(narrow, steps))

        # Innermost in a product is a side that no term waits for, if there is one.
        inner = [dict(row) for row in (rows.z, *(sides if len(limits) == 1 else sides[::-1]))]
        for name, loops in band.loops_of_other_units(self.products).items():
            for row, value in zip(inner, (0, 0, 0, *loops)[-3:], strict=True):
                row[name] = value
        return [*outer, band.statement_order(outer), *inner, band.places()]

    def _is_near(self, name: str, size: int) -> Expr:
        rows = self.rows
        if not variables(rows.z[name]):  # it is before or after all terms
            return FALSE
        comparison, term = ">=" if rows.terms_come_first else "<=", rows.z[name] // size
        return any_of(op(comparison, term, limit[name] // size) for limit in rows.own_limits[name])

    def _phase(self, size: int) -> Column:
        """It puts the far terms and the near ones in the order that the terms' own row has."""
        near = {name: self._is_near(name, size) for name in self.band.names}
        return near if self.rows.terms_come_first else {one: negate(near[one]) for one in near}

    def _if_near(self, size: int, column: Column) -> Column:
        return {name: select(self._is_near(name, size), one, 0) for name, one in column.items()}

    def _in_register_tiles(self, block: Block) -> bool:
        """Tiles a block if it is a copy of a product, with far terms."""
        sch, rows = self.sch, self.rows
        product = product_of(sch, block.name, least=1)
        if product is None or not has_own_loops(sch, block.name, product):
            return False
        for name, original in self.originals.items():
            if not same_statement(original, block):
                continue
            # The original's loops, in the copy's.
            values = {str(loop): block.bindings[axis] for axis, loop in original.bindings.items()}
            for is_narrow, size in ((False, self.wide), (True, self.narrow)):
                if block_facts(sch.program, block).allow(
                    [substitute(self._is_near(name, size), values)]
                ):
                    continue
                x, y = (size if side in rows.limits else ACROSS for side in (rows.x, rows.y))
                spans = (x, y) if self.products[name].j in variables(rows.y[name]) else (y, x)
                tiles = RegisterTiles(sch, self.cpu, block.name, product)
                tiles.depth = min(tiles.depth, self.wide) if is_narrow else tiles.depth
                tiles.apply(tiles.shape(*spans, must_divide=True), spans, is_narrow)
                return True
        return False
