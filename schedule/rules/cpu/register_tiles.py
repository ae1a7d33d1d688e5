"""Register tiles for a product in any affine loops: triangular, inside others, or in place.

The contraction rule pads a box to whole tiles. Here the tiles keep their guards, and lowering
gives the full ones a version without.
"""

from typing import cast

from tir.errors import ScheduleError
from tir.ir.arith import linear
from tir.ir.expr import Expr, Load
from tir.ir.stmt import For
from tir.ir.traversal import find
from tir.ir.tree import substitute
from tir.schedule.estimates import WORK_FOR_THREADS, lane_bytes, likely_work, vector_lanes
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.cpu.loops import vectorize_blocks
from tir.schedule.rules.cpu.products import (
    Product,
    has_arithmetic,
    has_own_loops,
    is_plain_contraction,
    operands,
    product_of,
    works_in_place,
)
from tir.schedule.rules.cpu.tiles import time_per_term
from tir.schedule.rules.nests import (
    blocks_in,
    likely_extent,
    loops_by_name,
    one_proof_budget,
    own_loops,
)
from tir.schedule.rules.tile_sizes import even_part, tile_count
from tir.schedule.schedule import Schedule
from tir.schedule.strides import all_run_along
from tir.targets.target import Target

MOST_ROWS = 1024  # of the left operand that are packed at once
CONFLICTING_PITCH = 2048  # rows a multiple of these bytes apart share too few sets of the cache


def unless_plain(sch: Schedule, cpu: Target, nest: For) -> None:
    """The contraction rule has more forms for a box of plain operands."""
    if not is_plain_contraction(sch, nest):
        schedule(sch, cpu, nest)


def schedule(sch: Schedule, cpu: Target, nest: For) -> None:
    """Takes the products of a nest that have loops of their own, and then the rest of it."""
    found = {name: product_of(sch, name) for name in blocks_in(nest)}
    products = {
        name: product
        for name, product in found.items()
        if product and has_own_loops(sch, name, product) and not works_in_place(sch.get(name))
    }
    if not products:
        return
    with one_proof_budget(nest):
        tasks = [_tiled_for_caches(sch, cpu, name, one) for name, one in products.items()]
        others = [name for name in found if name not in products]
        vectorize_blocks(sch, cpu, others)
        for loops in tasks if cpu.threads > 1 else ():
            _first_that_is_parallel(sch, cpu, loops)


def _tiled_for_caches(sch: Schedule, cpu: Target, name: str, product: Product) -> list[LoopHandle]:
    """Gives the loops that threads might share, the best first."""
    loops = loops_by_name(sch, name)
    if sch.get(name).over:
        init = sch.decompose_reduction(name, own_loops(sch, name)[0])
        sch.vectorize(loops_by_name(sch, init.name)[product.j])
    tiles = RegisterTiles(sch, cpu, name, product)
    rows, columns = (likely_extent(sch, loops[free]) for free in (product.i, product.j))
    height, width = tiles.shape(rows, columns)
    room = cpu.cache_bytes[1] * 3 // 8 // (tiles.depth * tiles.item_bytes * len(tiles.right))
    spans = even_part(rows, MOST_ROWS, height), even_part(columns, room, width, cpu.threads)
    batch = [loop for loop in loops.values() if loop.name not in product]
    return [*batch, tiles.apply((height, width), spans, is_narrow=False)]


def _first_that_is_parallel(sch: Schedule, cpu: Target, loops: list[LoopHandle]) -> None:
    for loop in loops:
        is_long = likely_extent(sch, loop) >= (
            cpu.threads if loop == loops[-1] else 4 * cpu.threads
        )
        if is_long and likely_work(sch.get(loop)) >= 8 * WORK_FOR_THREADS:
            with sch.attempt("threads") as tried:
                sch.parallel(loop)
            if tried.refusal is None:
                return


class RegisterTiles:
    """The steps for one product, which has its three loops to itself."""

    def __init__(self, sch: Schedule, cpu: Target, name: str, product: Product) -> None:
        self.sch, self.cpu, self.name, self.product = sch, cpu, name, product
        block = sch.get(name)
        self.lanes = vector_lanes(cpu, block.target.dtype)
        self.item_bytes = lane_bytes(block.target.dtype)
        self.left, self.right = (
            substitute(tuple(operands(block, product, free)), block.bindings)
            for free in (product.i, product.j)
        )
        if not self.left or not self.right:
            raise ScheduleError(f"the operands of block {name} are read under conditions")
        # As many terms as keep a tile's rows of the left operand in level 1.
        most = cpu.cache_bytes[0] // 16 // self.item_bytes
        self.depth = even_part(likely_extent(sch, loops_by_name(sch, name)[product.k]), most, 8)

    def shape(self, rows: int, columns: int, must_divide: bool = False) -> tuple[int, int]:
        """The tile that covers so many rows and columns in the least time."""

        def fits(height: int, vectors: int) -> bool:
            needed = (height + len(self.right)) * vectors + 2 * len(self.left)
            divides = rows % height == columns % (vectors * self.lanes) == 0
            return needed <= self.cpu.vector_registers and (divides or not must_divide)

        def time(tile: tuple[int, int]) -> float:
            count = tile_count(rows, tile[0]) * tile_count(columns, tile[1] * self.lanes)
            return count * time_per_term(*tile)

        tiles = [(h, v) for h in range(1, 13) for v in (1, 2, 3, 4) if fits(h, v)]
        if not tiles:
            raise ScheduleError(f"the operands of block {self.name} need too many registers")
        ranked = sorted(tiles, key=time)[:6]
        height, vectors = self.sch.sample_categorical(ranked, name=f"{self.name}.tile")
        return height, vectors * self.lanes

    def apply(self, shape: tuple[int, int], spans: tuple[int, int], is_narrow: bool) -> LoopHandle:
        """`spans` are the rows and columns of a cache tile. Gives the loop over its columns.

        Where the product `is_narrow`, an operand is packed only if it is of no use as it lies.
        """
        sch, name, (height, width) = self.sch, self.name, shape
        loops = loops_by_name(sch, name)
        i, j, k = (loops[var] for var in self.product)
        others = [loop for loop in own_loops(sch, name) if loop not in (i, j, k)]
        packs_left = not self._lies_along(self.left, k) or self._has_conflicting_rows()
        packs_right = not is_narrow or not self._lies_along(self.right, j)

        row_factors = [spans[0] // height, height] if packs_left else [height]
        *ic, io, ii = sch.split(i, [None, *row_factors], absolute=True)
        jc, jo, ji = sch.split(j, [None, spans[1] // width, width], absolute=True)
        kc, ki = sch.split(k, [None, self.depth], absolute=True)
        sch.reorder(*others, *ic, kc, jc, io, jo, ki, ii, ji)
        sch.unroll(ii)
        sch.vectorize(ji)
        if packs_right:
            copies = sch.precompute(name, jc, jo, ki, ji, whole_tiles=True)
            for copy in copies if not self._lies_along(self.right, j, or_computed=True) else ():
                self._transpose_in_registers(copy.name)
        if packs_left:
            is_by_rows = self._lies_along(self.left, k, or_computed=True)
            order = (io, ii, ki) if is_by_rows else (io, ki, ii)
            for copy in sch.precompute(name, kc, *order, whole_tiles=True):
                if is_by_rows:
                    sch.vectorize(sch.get_loops(copy)[-1])
        sch.accumulate_at(name, jo, whole_tiles=True)
        return cast(LoopHandle, jc)

    def _lies_along(
        self, side: tuple[Expr, ...], loop: LoopHandle, or_computed: bool = False
    ) -> bool:
        is_plain = or_computed or not any(map(has_arithmetic, side))
        return is_plain and all_run_along(find(side, Load), loop.name)

    def _has_conflicting_rows(self) -> bool:
        buffers = [self.sch.program.buffers[load.buffer] for load in find(self.left, Load)]
        pitches = [linear(one.shape[-1] * one.dtype.bytes) for one in buffers if one.shape]
        return any(not one.terms and one.constant % CONFLICTING_PITCH == 0 for one in pitches)

    def _transpose_in_registers(self, copy: str) -> None:
        """Lowering turns unrolled loads of neighbouring terms into whole vectors and shuffles."""
        _, few = self.sch.split(self.sch.get_loops(copy)[-2], [None, min(self.lanes, 8)])
        self.sch.unroll(few)
