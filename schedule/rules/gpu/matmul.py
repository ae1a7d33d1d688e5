"""The rules for contractions on a GPU: wgmma, mma.sync, or tiles in each thread's registers.
docs/cuda.md describes them.
"""

import math
from dataclasses import dataclass
from functools import partial

from tir.analysis.facts import Facts
from tir.codegen.cuda.driver import card
from tir.codegen.cuda.module import most_shared_bytes
from tir.errors import ScheduleError
from tir.ir.arith import linear, simplify
from tir.ir.dtypes import f32
from tir.ir.expr import Load, Op, Var, op, unrounded
from tir.ir.tree import reads, substitute
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.gpu.copies import PANEL, copy_by_tma, copy_together, swizzle_in_panels
from tir.schedule.rules.matmul import Matmul
from tir.schedule.rules.steps import inner_loops, isolate, likely_extent, runs_along, succeeds
from tir.schedule.schedule import Schedule

MULTIPROCESSORS = 132  # an H100's, if there is no card to ask
SMALL = 2**28  # multiply-adds; under this, another launch costs more than asynchronous loads save
FEW_ROWS = 4  # up to here, it is bound by memory, and is scheduled as any reduction


@dataclass(frozen=True)
class _Grid:
    """The loops of a matmul that is cut into one tile for each block."""

    io: LoopHandle
    jo: LoopHandle
    terms: list[LoopHandle]  # the reduction's other loops, which go around ko
    ko: LoopHandle
    i: LoopHandle
    j: LoopHandle
    k: LoopHandle
    copies: list[str]  # of the operands, for shared memory
    epilogue: str  # the block that reads the accumulators


def schedule(matmul: Matmul, architecture: str) -> None:
    sch, (rows, columns, depth), block = matmul.sch, matmul.extents, matmul.sch.get(matmul.block)
    operands = (*matmul.roles.left_operands, *matmul.roles.right_operands)
    if (
        matmul.axes[0] is None
        or rows <= FEW_ROWS
        or len({load.buffer for load in operands}) != len(operands)
    ):
        raise ScheduleError("no tile shares enough")
    is_product = unrounded(block.value) in [
        Op("*", tuple(map(f32, pair)), f32) for pair in (operands, operands[::-1])
    ]
    if (
        is_product
        and block.reducer == "sum"
        and len({load.dtype for load in operands}) == 1
        and operands[0].dtype.is_half
    ):
        is_fixed = all(
            isinstance(sch.get(loop).extent, int) for loop in (*matmul.outer, *matmul.loops)
        )
        is_small = is_fixed and likely_extent(sch, *matmul.outer) * rows * columns * depth < SMALL
        is_hopper = architecture == "sm_90a" and (
            not is_small or all(_is_aligned(sch, load) for load in operands)
        )
        if succeeds(
            sch,
            lambda: (
                _with_wgmma(matmul)
                if is_hopper
                else _with_mma(matmul, architecture, repitches=not is_small)
            ),
        ):
            return
    _with_registers(matmul)


def _is_aligned(sch: Schedule, load: Load) -> bool:
    """Whether each row of an operand surely starts at a multiple of 16 bytes."""
    buffer = sch.program.buffers[load.buffer]
    is_whole = (
        not sch.program.is_temporary(load.buffer)
        and not buffer.layout
        and all(isinstance(one, Var) for one in load.indices)
    )
    return is_whole and Facts.of(sch.program).proves(
        op("==", buffer.shape[-1] * load.dtype.bytes % 16, 0)
    )


def _best_tile(matmul: Matmul, tiles: list[tuple[int, int]]) -> tuple[int, int]:
    """The one that needs the least time over whole waves of blocks; its loads grow with its
    edges.
    """
    scale = (
        1 if all(isinstance(matmul.sch.get(loop).extent, int) for loop in matmul.loops[:2]) else 4
    )
    rows, columns, _ = (extent * scale for extent in matmul.extents)

    def time(tile: tuple[int, int]) -> float:
        blocks = (
            likely_extent(matmul.sch, *matmul.outer)
            * math.ceil(rows / tile[0])
            * math.ceil(columns / tile[1])
        )
        return math.ceil(blocks / _multiprocessors()) * (math.prod(tile) + 40 * sum(tile))

    return matmul.choose("tile", tiles, min(tiles, key=time))


def _stages(matmul: Matmul, room: int, default: int) -> int:
    """`room` is how many fit into shared memory."""
    return matmul.choose("stages", range(2, min(room, default + 2) + 1), min(room, default))


def _multiprocessors() -> int:
    return found.multiprocessors if (found := card()) else MULTIPROCESSORS


def _order(matmul: Matmul) -> str:
    """As in the intrinsics' names."""
    (m, n, k), left, right = (
        matmul.axes,
        matmul.roles.left_operands[0],
        matmul.roles.right_operands[0],
    )

    def letter(load: Load, down: str | None, across: str | None) -> str:
        # An index may be offset by the batch, as in a block of a long depth.
        own = simplify(substitute(load.indices[-2:], dict.fromkeys(matmul.roles.batch, 0)))
        found = [tuple(linear(index).terms.items()) for index in own]
        plain = [((Var(axis or ""), 1),) for axis in (down, across)]
        if found not in (plain, plain[::-1]):
            raise ScheduleError("the last two indices of an operand are not those of the product")
        return "n" if found == plain else "t"

    return letter(left, m, k) + letter(right, k, n)


def _repitch(matmul: Matmul) -> None:
    """Operands whose rows may be misaligned get a copy whose rows are not; it is scheduled later,
    as any copy.
    """
    for load in (*matmul.roles.left_operands, *matmul.roles.right_operands):
        if not _is_aligned(matmul.sch, load):
            matmul.sch.storage_align(
                matmul.sch.cache_read(matmul.block, load.buffer, "global"), 0, -2, PANEL, 0
            )


def _tiled(matmul: Matmul, *tile: int) -> _Grid:
    sch, name = matmul.sch, matmul.block
    padded, crop = matmul.pad(*tile)
    roles, result = matmul.current_roles(), sch.get(name).target.buffer
    copies = [
        load.buffer if load.buffer in padded else sch.cache_read(name, load.buffer, "shared").name
        for load in (*roles.left_operands, *roles.right_operands)
    ]
    epilogue = crop or sch.cache_write(name, result, "local").name
    for buffer, scope in (
        *((copy, "shared") for copy in copies),
        (sch.get(name).target.buffer, "local"),
    ):
        sch.set_scope(buffer, scope)
    while len(consumers := sch.get_consumers(epilogue)) == 1 and _is_elementwise(
        sch, consumers[0].name, epilogue
    ):
        if not succeeds(sch, partial(_fold, sch, consumers[0].name)):
            break
    (io, i), (jo, j), (ko, k) = (
        sch.split(loop, [None, size]) for loop, size in zip(matmul.loops, tile, strict=True)
    )
    sch.reorder(*matmul.outer, io, jo, i, j, *matmul.others[2], ko, k)
    return _Grid(io, jo, matmul.others[2], ko, i, j, k, copies, epilogue)


def _fold(sch: Schedule, consumer: str) -> None:
    isolate(sch, consumer)
    sch.reverse_compute_inline(consumer)


def _is_elementwise(sch: Schedule, consumer: str, producer: str) -> bool:
    block, made = sch.get(consumer), sch.get(producer).target
    uses = {load.indices for load in reads(block) if load.buffer == made.buffer}
    return (
        not block.reducer
        and uses == {block.target.indices}
        and set(block.target.indices) == set(map(Var, block.bindings))
    )


def _swizzled(sch: Schedule, copy: str, ko: LoopHandle) -> tuple[LoopHandle, LoopHandle]:
    """Puts an operand's tile into shared memory in panels of 128-byte rows.

    Gives the loops over its rows and its columns.
    """
    sch.compute_at(copy, ko)
    swizzle_in_panels(sch, copy)
    rows, columns = inner_loops(sch, copy, 2)
    return rows, columns


def _grouped(matmul: Matmul, grid: _Grid, most: int) -> list[LoopHandle]:
    """Blocks that run at the same time cover a few rows of tiles, and so share operands in the L2
    cache.
    """
    count, most = matmul.sch.get(grid.io).extent, matmul.choose("group", [1, 4, 8, 16, 32], most)
    size = max(
        one
        for one in range(1, most + 1)
        if not isinstance(count, int) or count % one == 0 or one == most < count // 4
    )
    group, row = matmul.sch.split(grid.io, [None, size])
    matmul.sch.reorder(group, grid.jo, row)
    return [*matmul.outer, group, grid.jo, row]


def _bind_tiles(matmul: Matmul, grid: _Grid) -> None:
    *outer, column, row = _grouped(matmul, grid, 8)
    for loop, axis in ((row, "x"), (column, "y"), (matmul.sch.fuse(*outer), "z")):
        matmul.sch.bind(loop, f"blockIdx.{axis}")


def _with_wgmma(matmul: Matmul) -> None:
    """Each warpgroup has 64 rows of the tile.

    The blocks are persistent, so that one tile's loads overlap another's stores.
    """
    sch, order, dtype = matmul.sch, _order(matmul), matmul.roles.left_operands[0].dtype
    height, width = _best_tile(matmul, [(128, 256), (128, 128), (64, 128), (64, 64)])
    _repitch(matmul)
    grid = _tiled(matmul, height, width, PANEL)
    (group, rows), (steps, depth) = sch.split(grid.i, [None, 64]), sch.split(grid.k, [None, 16])
    sch.reorder(group, *grid.terms, grid.ko, steps, rows, grid.j, depth)
    sch.bind(group, "warpgroup")
    sch.reverse_compute_at(grid.epilogue, group)
    for copy in grid.copies:
        copy_by_tma(sch, copy, *_swizzled(sch, copy, grid.ko))
    sch.unroll(steps)
    sch.tensorize(rows, f"wgmma_{dtype}_{width}_{order}")
    sch.pipeline(
        grid.ko,
        _stages(matmul, (most_shared_bytes("sm_90a") - 2048) // ((height + width) * PANEL * 2), 6),
    )
    tiles = sch.fuse(*_grouped(matmul, grid, 8 * width // height))
    if not isinstance(count := sch.get(tiles).extent, int) or count > _multiprocessors():
        turn, tiles = sch.split(tiles, [None, _multiprocessors()])
        sch.reorder(tiles, turn)
    sch.bind(tiles, "blockIdx.x")


def _with_mma(matmul: Matmul, architecture: str, repitches: bool) -> None:
    """Four warps, each with a quarter of the tile."""
    sch, order, dtype = matmul.sch, _order(matmul), matmul.roles.left_operands[0].dtype
    height, width = _best_tile(matmul, [(128, 128), (64, 128), (64, 64)])
    is_async = [
        repitches or _is_aligned(sch, load)
        for load in (*matmul.roles.left_operands, *matmul.roles.right_operands)
    ]
    if repitches:
        _repitch(matmul)
    grid = _tiled(matmul, height, width, PANEL)
    (iw, io, ii), (jw, jo, ji) = (
        sch.split(loop, [2, size // 32, 16]) for loop, size in ((grid.i, height), (grid.j, width))
    )
    steps, depth = sch.split(grid.k, [None, 16])
    sch.reorder(iw, jw, *grid.terms, grid.ko, steps, io, jo, ii, ji, depth)
    sch.reverse_compute_at(grid.epilogue, jw)
    sch.bind(sch.fuse(iw, jw), "warp")
    forms = "a" + "_trans" * (order[0] == "t"), "b" + "_trans" * (order[1] == "n")
    for copy, form, asynchronous in zip(grid.copies, forms, is_async, strict=True):
        fragments = sch.cache_read(matmul.block, copy, "local").name
        sch.compute_at(fragments, steps)
        copy_together(sch, copy, list(_swizzled(sch, copy, grid.ko)), 128, asynchronous)
        (down, rows), (across, _) = (
            sch.split(loop, [None, 16]) for loop in inner_loops(sch, fragments, 2)
        )
        sch.reorder(down, across, rows)
        sch.tensorize(rows, f"ldmatrix_{dtype}_{form}")
    sch.unroll(steps)
    sch.tensorize(ii, f"mma_{dtype}_{order}")
    sch.pipeline(
        grid.ko,
        _stages(
            matmul, (most_shared_bytes(architecture) - 1024) // ((height + width) * PANEL * 2), 3
        ),
    )
    _bind_tiles(matmul, grid)


def _with_registers(matmul: Matmul) -> None:
    """256 threads, each with a tile of the result in its registers."""
    sch, size = matmul.sch, matmul.sch.get(matmul.block).target.dtype.bytes
    operands = (*matmul.roles.left_operands, *matmul.roles.right_operands)
    height, width = _best_tile(matmul, [(128, 128), (64, 64), (32, 32), (16, 16)][size > 4 :])
    aligned = [
        _is_aligned(sch, load) and any(runs_along(load, axis) for axis in matmul.axes)
        for load in operands
    ]
    grid = _tiled(matmul, height, width, matmul.choose("k_step", [8, 16, 32], 16))
    (ty, rows), (tx, columns) = (
        sch.split(loop, [16, extent // 16]) for loop, extent in ((grid.i, height), (grid.j, width))
    )
    sch.reorder(ty, tx, *grid.terms, grid.ko, grid.k, rows, columns)
    sch.reverse_compute_at(grid.epilogue, tx, preserve_unit_loops=True)
    sch.bind(sch.fuse(ty, tx), "threadIdx.x")
    down, across = inner_loops(sch, grid.epilogue, 2)
    for loop in (grid.k, rows, columns, down):
        sch.unroll(loop)
    with sch.attempt():
        sch.vectorize(across)
    for copy, is_aligned in zip(grid.copies, aligned, strict=False):
        sch.compute_at(copy, grid.ko)
        loops = sch.get_loops(copy)
        own = loops[loops.index(grid.ko) + 1 :]
        if not (
            is_aligned and succeeds(sch, partial(copy_together, sch, copy, list(own), 256, True))
        ):
            copy_together(sch, copy, own, 256, False)
    sch.pipeline(grid.ko, matmul.choose("stages", [2, 3, 4], 2))
    _bind_tiles(matmul, grid)
