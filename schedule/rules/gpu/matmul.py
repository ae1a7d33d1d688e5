"""The rule for contractions on a GPU: wgmma, mma.sync, or tiles in each thread's registers.

docs/rules.md describes the three.
"""

import math
from dataclasses import dataclass

from tir.analysis.facts import Facts
from tir.errors import ScheduleError
from tir.ir.arith import linear, simplify
from tir.ir.expr import Load, Var, op
from tir.ir.stmt import Block
from tir.ir.tree import substitute, touched
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.gpu.copies import (
    PANEL,
    copy_async,
    copy_async_if_possible,
    copy_by_ldmatrix,
    copy_by_threads,
    copy_by_tma,
    swizzle_in_panels,
)
from tir.schedule.rules.gpu.hardware import (
    ASYNC_BYTES,
    FRAGMENT,
    HALF_BYTES,
    MMA_RESERVE,
    WARP,
    WGMMA_RESERVE,
    WGMMA_ROWS,
    tensor_core_factors,
)
from tir.schedule.rules.matmul import Matmul, as_matmul, elementwise_consumer
from tir.schedule.rules.nests import inner_loops, is_fixed, isolate, likely_extent, loops_inside
from tir.schedule.rules.tile_sizes import tile_count
from tir.schedule.schedule import Schedule
from tir.schedule.strides import runs_along
from tir.targets.target import Target

SMALL = 2**28  # multiply-adds; under this, another launch costs more than asynchronous loads save
FEW_ROWS = 4  # up to here, it is bound by memory, and is scheduled as any reduction
LOAD_COST = 40  # of an operand's element, in multiply-adds
THREADS_PER_SIDE = 16  # of a block that does without tensor cores


@dataclass(frozen=True)
class _Grid:
    """The loops of a matmul that is cut into one tile for each block of threads."""

    io: LoopHandle
    jo: LoopHandle
    ko: LoopHandle
    ii: LoopHandle
    ji: LoopHandle
    ki: LoopHandle
    copies: list[str]  # of the operands, for shared memory
    epilogue: str  # the block that reads the accumulators


def schedule(sch: Schedule, gpu: Target, block: Block) -> None:
    if (matmul := as_matmul(sch, gpu, block.name)) is None:
        return
    operands = matmul.operands
    if matmul.i.extent <= FEW_ROWS:
        raise ScheduleError(f"with at most {FEW_ROWS} rows, a tile would share too little")
    if len(touched(operands)) != len(operands):
        raise ScheduleError("two of its operands lie in one buffer")

    if block.reducer == "sum" and tensor_core_factors(block) in (operands, operands[::-1]):
        is_small = _is_small(matmul)
        suits_tma = not is_small or all(_has_aligned_rows(sch, load) for load in operands)
        if "wgmma" in gpu.instructions and suits_tma:
            with sch.attempt("wgmma") as tried:
                _with_wgmma(matmul)
        else:
            with sch.attempt("mma.sync") as tried:
                _with_mma(matmul, aligns_rows=not is_small)
        if tried.refusal is None:
            return
    with sch.attempt("register tiles") as tried:
        _with_registers(matmul)
    if tried.refusal:
        raise tried.refusal


def _is_small(matmul: Matmul) -> bool:
    loops = [*matmul.outer, *(dimension.loop for dimension in matmul.dimensions)]
    return is_fixed(matmul.sch, *loops) and likely_extent(matmul.sch, *loops) < SMALL


def _has_aligned_rows(sch: Schedule, load: Load) -> bool:
    """Whether an operand is a whole argument, each of whose rows an asynchronous copy can read."""
    buffer = sch.program.buffers[load.buffer]
    is_plain = all(isinstance(index, Var) for index in load.indices)
    if sch.program.is_temporary(load.buffer) or buffer.layout or not is_plain:
        return False
    row_bytes = buffer.shape[-1] * load.dtype.bytes
    return Facts.of(sch.program).proves(op("==", row_bytes % ASYNC_BYTES, 0))


def _align_rows(matmul: Matmul) -> None:
    """Operands whose rows may be misaligned get a copy whose rows are not.

    A later rule schedules it, as it would any copy.
    """
    sch = matmul.sch
    for load in matmul.operands:
        if not _has_aligned_rows(sch, load):
            copy = sch.cache_read(matmul.block, load.buffer, "global")
            sch.storage_align(copy, 0, -2, PANEL, 0)


def _best_tile(matmul: Matmul, tiles: list[tuple[int, int]]) -> tuple[int, int]:
    """The one that needs the least time, over whole waves of blocks."""
    scale = 1 if matmul.i.is_fixed and matmul.j.is_fixed else 4  # symbolic sizes tend to be large
    rows, columns = matmul.i.extent * scale, matmul.j.extent * scale
    batch = likely_extent(matmul.sch, *matmul.outer)

    def time(tile: tuple[int, int]) -> int:
        blocks = batch * tile_count(rows, tile[0]) * tile_count(columns, tile[1])
        waves = tile_count(blocks, matmul.target.multiprocessors)
        return waves * (math.prod(tile) + LOAD_COST * sum(tile))

    return matmul.choose("tile", tiles, min(tiles, key=time))


def _stage_count(matmul: Matmul, height: int, width: int, reserve: int, default: int) -> int:
    """Of the pipeline, as far as its 16-bit tiles fit into shared memory."""
    stage_bytes = (height + width) * PANEL * HALF_BYTES
    room = (matmul.target.shared_bytes - reserve) // stage_bytes
    return matmul.choose("stages", range(2, min(room, default + 2) + 1), min(room, default))


def _operand_order(matmul: Matmul) -> str:
    """As in the intrinsics' names: "n" for an operand as a matmul has it, "t" for its transpose."""

    def letter(load: Load, down: str | None, across: str | None) -> str:
        # An index may be offset by the batch, as in a part of a long sum.
        indices = simplify(substitute(load.indices[-2:], dict.fromkeys(matmul.roles.batch, 0)))
        terms = [linear(index).terms for index in indices]
        plain = [{Var(axis or ""): 1} for axis in (down, across)]
        if terms not in (plain, plain[::-1]):
            raise ScheduleError(f"the last two indices of {load} are not those of the product")
        return "n" if terms == plain else "t"

    left = letter(matmul.roles.left_operands[0], matmul.i.axis, matmul.k.axis)
    return left + letter(matmul.roles.right_operands[0], matmul.k.axis, matmul.j.axis)


def _tiled(matmul: Matmul, height: int, width: int, depth: int) -> _Grid:
    """Tiles the loops, with the operands in shared memory and the result in registers."""
    sch, name = matmul.sch, matmul.block
    pads, crop = matmul.pad(height, width, depth)
    roles, result = matmul.current_roles(), sch.get(name).target.buffer
    copies = [
        load.buffer if load.buffer in pads else sch.cache_read(name, load.buffer, "shared").name
        for load in (*roles.left_operands, *roles.right_operands)
    ]
    epilogue = crop or sch.cache_write(name, result, "local").name
    for copy in copies:
        sch.set_scope(copy, "shared")
    sch.set_scope(sch.get(name).target.buffer, "local")
    _fold_consumers(sch, epilogue)

    io, ii = sch.split(matmul.i.loop, [None, height])
    jo, ji = sch.split(matmul.j.loop, [None, width])
    ko, ki = sch.split(matmul.k.loop, [None, depth])
    sch.reorder(*matmul.outer, io, jo, ii, ji, *matmul.k.others, ko, ki)
    return _Grid(io, jo, ko, ii, ji, ki, copies, epilogue)


def _fold_consumers(sch: Schedule, epilogue: str) -> None:
    """The block that reads the accumulators does the work of the elementwise blocks after it."""
    while found := elementwise_consumer(sch, epilogue):
        consumer, load = found
        if load.indices != consumer.target.indices:
            return
        with sch.attempt("epilogue") as tried:
            isolate(sch, consumer.name)
            sch.reverse_compute_inline(consumer.name)
        if tried.refusal:
            return


def _swizzled(sch: Schedule, copy: str, ko: LoopHandle) -> list[LoopHandle]:
    """Puts an operand's tile into swizzled panels. Gives the loops over its rows and columns."""
    sch.compute_at(copy, ko)
    swizzle_in_panels(sch, copy)
    return inner_loops(sch, copy, 2)


def _grouped(matmul: Matmul, grid: _Grid, default: int) -> list[LoopHandle]:
    """The loops over the tiles, in an order that keeps the operands in the level-2 cache.

    The blocks that run at the same time then cover a group of a few rows of tiles.
    """
    sch, count = matmul.sch, matmul.sch.get(grid.io).extent
    size = matmul.choose("group", [1, 4, 8, 16, 32], default)
    if isinstance(count, int) and size >= count // 4:  # one partial group would be a large share
        size = max(divisor for divisor in range(1, size + 1) if count % divisor == 0)
    groups, rows = sch.split(grid.io, [None, size])
    sch.reorder(groups, grid.jo, rows)
    return [*matmul.outer, groups, grid.jo, rows]


def _bind_tiles(matmul: Matmul, grid: _Grid) -> None:
    sch = matmul.sch
    *outer, columns, rows = _grouped(matmul, grid, 8)
    groups = sch.fuse(*outer)
    sch.bind(rows, "blockIdx.x")
    sch.bind(columns, "blockIdx.y")
    sch.bind(groups, "blockIdx.z")


def _with_wgmma(matmul: Matmul) -> None:
    """Each warpgroup has 64 rows of the tile.

    The blocks are persistent, so that one tile's loads overlap another's stores.
    """
    sch, order, dtype = matmul.sch, _operand_order(matmul), matmul.operands[0].dtype
    height, width = _best_tile(matmul, [(128, 256), (128, 128), (64, 128), (64, 64)])
    _align_rows(matmul)
    grid = _tiled(matmul, height, width, PANEL)
    warpgroups, rows = sch.split(grid.ii, [None, WGMMA_ROWS])
    steps, depth = sch.split(grid.ki, [None, FRAGMENT])
    sch.reorder(warpgroups, *matmul.k.others, grid.ko, steps, rows, grid.ji, depth)
    sch.bind(warpgroups, "warpgroup")
    sch.reverse_compute_at(grid.epilogue, warpgroups)
    for copy in grid.copies:
        copy_by_tma(sch, copy, _swizzled(sch, copy, grid.ko))
    sch.unroll(steps)
    sch.tensorize(rows, f"wgmma_{dtype}_{width}_{order}")
    sch.pipeline(grid.ko, _stage_count(matmul, height, width, WGMMA_RESERVE, 6))

    tiles = sch.fuse(*_grouped(matmul, grid, 8 * width // height))
    multiprocessors = matmul.target.multiprocessors
    if not is_fixed(sch, tiles) or likely_extent(sch, tiles) > multiprocessors:
        turns, tiles = sch.split(tiles, [None, multiprocessors])
        sch.reorder(tiles, turns)
    sch.bind(tiles, "blockIdx.x")


def _with_mma(matmul: Matmul, aligns_rows: bool) -> None:
    """Four warps, each with a quarter of the tile."""
    sch, order, dtype = matmul.sch, _operand_order(matmul), matmul.operands[0].dtype
    height, width = _best_tile(matmul, [(128, 128), (64, 128), (64, 64)])
    are_aligned = [aligns_rows or _has_aligned_rows(sch, load) for load in matmul.operands]
    if aligns_rows:
        _align_rows(matmul)
    grid = _tiled(matmul, height, width, PANEL)
    warps_down, io, ii = sch.split(grid.ii, [2, height // 2 // FRAGMENT, FRAGMENT])
    warps_across, jo, ji = sch.split(grid.ji, [2, width // 2 // FRAGMENT, FRAGMENT])
    steps, depth = sch.split(grid.ki, [None, FRAGMENT])
    sch.reorder(warps_down, warps_across, *matmul.k.others, grid.ko, steps, io, jo, ii, ji, depth)
    sch.reverse_compute_at(grid.epilogue, warps_across)
    sch.bind(sch.fuse(warps_down, warps_across), "warp")

    # ldmatrix transposes an operand whose rows do not run along k.
    are_transposed = (order[0] == "t", order[1] == "n")
    for at, (copy, side) in enumerate(zip(grid.copies, "ab", strict=True)):
        fragments = sch.cache_read(matmul.block, copy, "local").name
        sch.compute_at(fragments, steps)
        loops = _swizzled(sch, copy, grid.ko)
        if are_aligned[at]:
            copy_async(sch, copy, loops, 4 * WARP)
        else:
            copy_by_threads(sch, loops, 4 * WARP)
        copy_by_ldmatrix(sch, fragments, inner_loops(sch, fragments, 2), side, are_transposed[at])
    sch.unroll(steps)
    sch.tensorize(ii, f"mma_{dtype}_{order}")
    sch.pipeline(grid.ko, _stage_count(matmul, height, width, MMA_RESERVE, 3))
    _bind_tiles(matmul, grid)


def _with_registers(matmul: Matmul) -> None:
    """A square of threads, each with a tile of the result in its registers."""
    sch, side = matmul.sch, THREADS_PER_SIDE
    tiles = [(64, 64), (32, 32), (16, 16)]
    if matmul.dtype.bytes <= 4:
        tiles.insert(0, (128, 128))
    height, width = _best_tile(matmul, tiles)
    are_aligned = [
        _has_aligned_rows(sch, load)
        and any(runs_along(load, dimension.axis) for dimension in matmul.dimensions)
        for load in matmul.operands
    ]
    grid = _tiled(matmul, height, width, matmul.choose("k_step", [8, 16, 32], 16))
    threads_down, rows = sch.split(grid.ii, [side, height // side])
    threads_across, columns = sch.split(grid.ji, [side, width // side])
    sch.reorder(threads_down, threads_across, *matmul.k.others, grid.ko, grid.ki, rows, columns)
    sch.reverse_compute_at(grid.epilogue, threads_across, preserve_unit_loops=True)
    sch.bind(sch.fuse(threads_down, threads_across), "threadIdx.x")
    down, across = inner_loops(sch, grid.epilogue, 2)
    for loop in (grid.ki, rows, columns, down):
        sch.unroll(loop)
    with sch.attempt("vector stores"):
        sch.vectorize(across)

    for copy, is_aligned in zip(grid.copies, are_aligned, strict=False):
        sch.compute_at(copy, grid.ko)
        copy_async_if_possible(sch, copy, loops_inside(sch, copy, grid.ko), side * side, is_aligned)
    sch.pipeline(grid.ko, matmul.choose("stages", [2, 3, 4], 2))
    _bind_tiles(matmul, grid)
