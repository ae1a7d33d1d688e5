"""Cuts a matmul into one tile for each block of threads. Every form of it on a GPU starts so."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from tir.analysis.facts import Facts
from tir.analysis.quotients import without_quotients
from tir.errors import ScheduleError
from tir.ir.arith import linear, simplify
from tir.ir.expr import Load
from tir.ir.traversal import variables
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.gpu.matrices import Matrices, Sources
from tir.schedule.rules.matmul import Matmul, elementwise_consumer
from tir.schedule.rules.nests import is_fixed, isolate, likely_extent
from tir.schedule.rules.tile_sizes import tile_count
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses

LOAD_COST = 40  # of an operand's element, in multiply-adds
LEAST_PART = 512  # terms, for a part of a sum to repay storing it, and the launch that adds it


class Tile(NamedTuple):
    height: int
    width: int
    depth: int  # of one step along k
    steps: int | None  # that one block takes, if several blocks share each sum

    def multiples(self, matmul: Matmul) -> dict[str | None, int]:
        """What the matmul's axes are padded to."""
        terms = self.depth * (self.steps or 1)
        return {matmul.i.axis: self.height, matmul.j.axis: self.width, matmul.k.axis: terms}


@dataclass(frozen=True)
class Grid:
    """A matmul that has been cut into tiles."""

    product: str  # the block that multiplies
    outer: list[LoopHandle]  # the loops over whole matrices, and over the parts of the sum
    io: LoopHandle
    jo: LoopHandle
    ko: LoopHandle
    ii: LoopHandle
    ji: LoopHandle
    ki: LoopHandle
    copies: list[str]  # of the operands, for shared memory
    epilogue: str  # the block that reads the accumulators
    copy_out: str | None  # the block of `reindex` that follows it


def choose_tile(
    matmul: Matmul, shapes: list[tuple[int, int]], depth: int, defaults: int | None = None
) -> Tile:
    """By default, that of the first `defaults` shapes which needs the least time in whole waves."""
    scale = 1 if matmul.i.is_fixed and matmul.j.is_fixed else 4  # symbolic sizes tend to be large
    rows, columns = matmul.i.extent * scale, matmul.j.extent * scale
    batch = likely_extent(matmul.sch, *matmul.outer)

    def blocks(shape: tuple[int, int]) -> int:
        return batch * tile_count(rows, shape[0]) * tile_count(columns, shape[1])

    def time(shape: tuple[int, int]) -> int:
        waves = tile_count(blocks(shape), matmul.target.multiprocessors)
        return waves * (math.prod(shape) + LOAD_COST * sum(shape))

    shape = matmul.choose("tile", shapes, min(shapes[:defaults], key=time))
    return Tile(*shape, depth, _steps_of_a_part(matmul, blocks(shape), depth))


def _steps_of_a_part(matmul: Matmul, blocks: int, depth: int) -> int | None:
    """If the tiles leave most of the card idle, blocks share each sum, as far as it is long."""
    loops = [*matmul.outer, *(dimension.loop for dimension in matmul.dimensions)]
    if not is_fixed(matmul.sch, *loops):
        return None
    most = min(matmul.target.multiprocessors // max(blocks, 1), matmul.k.total // LEAST_PART)
    steps = tile_count(matmul.k.extent, depth)
    most = min(most, steps)
    if most < 2:
        return None
    parts = matmul.choose("parts", sorted({1, max(most // 4, 1), most // 2, most}), most)
    return tile_count(steps, parts) if parts > 1 else None


def tiled(matrices: Matrices, sources: Sources, tile: Tile) -> Grid:
    """Tiles the loops, with the operands in shared memory and the result in registers.

    The parts of a shared sum go to global memory. Later rules schedule the block that adds them.
    """
    matmul = matrices.matmul
    sch, product = matmul.sch, matmul.block
    pads, crop = matmul.pad(*tile.multiples(matmul).values())
    roles = matmul.current_roles()
    copies = [
        load.buffer if load.buffer in pads else sch.cache_read(product, load.buffer, "shared").name
        for load in (*roles.left_operands, *roles.right_operands)
    ]
    for copy in copies:
        sch.set_scope(copy, "shared")
    for copy in sources.inlined:
        sch.compute_inline(copy)

    outer, terms, copy_out = matmul.outer, matmul.k.loop, matrices.copy_out
    if tile.steps:
        parts, terms = sch.split(terms, [None, tile.steps * tile.depth])
        outer = [*outer, parts]
        product = sch.rfactor(parts).name
        _add_parts_in_place(sch, matmul.block, [name for name in (crop, copy_out) if name])
        crop = copy_out = None
    epilogue = crop or sch.cache_write(product, sch.get(product).target.buffer, "local").name
    sch.set_scope(sch.get(product).target.buffer, "local")

    io, ii = sch.split(matmul.i.loop, [None, tile.height])
    jo, ji = sch.split(matmul.j.loop, [None, tile.width])
    ko, ki = sch.split(terms, [None, tile.depth])
    sch.reorder(*outer, io, jo, ii, ji, *matmul.k.others, ko, ki)
    return Grid(product, outer, io, jo, ko, ii, ji, ki, copies, epilogue, copy_out)


def _add_parts_in_place(sch: Schedule, total: str, copies: list[str]) -> None:
    """The block that adds up the parts of a sum moves into the copies of its result."""
    for copy in copies[1:]:
        sch.reverse_compute_inline(copy)
    if copies:
        sch.compute_at(total, sch.get_loops(copies[0])[-1])


def place_epilogue(sch: Schedule, grid: Grid, loop: LoopHandle, keeps_loops: bool = False) -> None:
    """Moves the epilogue into a loop. There it does the work of the elementwise blocks after it.

    It stops at one that transposes, as its stores would be scattered.
    """
    sch.reverse_compute_at(grid.epilogue, loop, preserve_unit_loops=keeps_loops)
    if grid.copy_out and not _folds(sch, grid, grid.copy_out):
        return
    while found := elementwise_consumer(sch, grid.epilogue):
        consumer, load = found
        keeps_rows = variables(load.indices[-1:]) <= variables(consumer.target.indices[-1:])
        if not keeps_rows or not _folds(sch, grid, consumer.name):
            return


def _folds(sch: Schedule, grid: Grid, consumer: str) -> bool:
    before = accumulator_of(sch, grid, grid.epilogue)
    with sch.attempt("epilogue") as tried:
        isolate(sch, consumer)
        sch.reverse_compute_inline(consumer)
        after = accumulator_of(sch, grid, grid.epilogue)
        if list(map(linear, after.indices)) != list(map(linear, before.indices)):
            raise ScheduleError(f"block {consumer} would index the registers by quotients")
    return tried.refusal is None


def accumulator_of(sch: Schedule, grid: Grid, block: str) -> Load:
    """The element of the product that a block uses, in terms of its loops."""
    name = sch.get(grid.product).target.buffer
    used = simplify(next(load for load in accesses(sch.get(block)) if load.buffer == name))
    facts = Facts.of(sch.program)
    return replace(used, indices=tuple(without_quotients(index, facts) for index in used.indices))


def group_size(matmul: Matmul, grid: Grid, default: int) -> int:
    """The rows of tiles that the blocks which run at the same time should cover."""
    count = matmul.sch.get(grid.io).extent
    size = matmul.choose("group", [1, 4, 8, 16, 32], default)
    if isinstance(count, int) and size >= count // 4:  # one partial group would be a large share
        return max(divisor for divisor in range(1, size + 1) if count % divisor == 0)
    return size


def grouped(sch: Schedule, grid: Grid, size: int) -> list[LoopHandle]:
    """The loops over the tiles, in groups of rows that keep the operands in the level-2 cache."""
    groups, rows = sch.split(grid.io, [None, size])
    sch.reorder(groups, grid.jo, rows)
    return [*grid.outer, groups, grid.jo, rows]


def bind_tiles(matmul: Matmul, grid: Grid) -> None:
    sch = matmul.sch
    *outer, columns, rows = grouped(sch, grid, group_size(matmul, grid, 8))
    groups = sch.fuse(*outer)
    sch.bind(rows, "blockIdx.x")
    sch.bind(columns, "blockIdx.y")
    sch.bind(groups, "blockIdx.z")
