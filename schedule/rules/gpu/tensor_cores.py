"""Matmuls of 16-bit floats or of bytes, by wgmma or by mma.sync."""

from tir.errors import ScheduleError
from tir.ir.arith import simplify, stride
from tir.ir.dtypes import i8, i32, u8
from tir.ir.expr import Expr, Load, Op, Var, dtype_of
from tir.ir.stmt import Block
from tir.ir.tree import reads, touched
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.gpu.copies import (
    SWIZZLE_BYTES,
    copy_async,
    copy_by_ldmatrix,
    copy_by_threads,
    copy_by_tma,
    fragment_depth,
    panel_of,
    swizzle_in_panels,
)
from tir.schedule.rules.gpu.hardware import (
    FRAGMENT,
    MMA_RESERVE,
    WARP,
    WGMMA_RESERVE,
    WGMMA_ROWS,
    tensor_core_factors,
)
from tir.schedule.rules.gpu.matrices import (
    Matrices,
    as_matrices,
    has_aligned_rows,
    is_multiple,
    place_operands,
)
from tir.schedule.rules.gpu.tiling import (
    Grid,
    Tile,
    bind_tiles,
    choose_tile,
    group_size,
    grouped,
    place_epilogue,
    tiled,
)
from tir.schedule.rules.matmul import Matmul
from tir.schedule.rules.nests import inner_loops, is_fixed, likely_extent, loops_inside
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses

SMALL = 2**28  # multiply-adds; under this, another launch costs more than asynchronous loads save
STAGED_PANELS = (
    2  # of the result that a TMA store takes at once; more would cost the pipeline a stage
)


def factors_of(block: Block) -> tuple[Expr, Expr] | None:
    """Those of a sum's term, if tensor cores can multiply them."""
    if block.reducer != "sum":
        return None
    match block.value:
        case Op("*", (Op("cast", (left,)), Op("cast", (right,))), dtype) if dtype is i32:
            are_bytes = {dtype_of(left), dtype_of(right)} <= {i8, u8}
            return (left, right) if are_bytes and block.target.dtype is i32 else None
    return tensor_core_factors(block)


def with_tensor_cores(written: Matmul, factors: tuple[Expr, Expr]) -> None:
    sch = written.sch
    matrices = as_matrices(
        written,
        along_k=dtype_of(factors[0]).bytes == 1,  # no instruction transposes bytes
        is_masked=not all(isinstance(factor, Load) for factor in factors),
    )
    matmul = matrices.matmul
    if set(factors_of(sch.get(matmul.block)) or ()) != set(matmul.operands):
        raise ScheduleError("tensor cores take their factors from memory, and these are computed")

    is_small, depth = _is_small(matmul), panel_of(matmul.operands[0].dtype)
    if "wgmma" in matmul.target.instructions:
        with sch.attempt("wgmma") as tried:
            tile = choose_tile(matmul, [(128, 256), (128, 128), (64, 128), (64, 64)], depth)
            _with_wgmma(matrices, tile, may_copy=not is_small)
        if tried.refusal is None:
            return
    with sch.attempt("mma.sync") as tried:
        tile = choose_tile(matmul, [(128, 128), (64, 128), (64, 64)], depth)
        _with_mma(matrices, tile, may_copy=not is_small)
    if tried.refusal:
        raise tried.refusal


def _is_small(matmul: Matmul) -> bool:
    loops = [*matmul.outer, *matmul.k.others, *(one.loop for one in matmul.dimensions)]
    return is_fixed(matmul.sch, *loops) and likely_extent(matmul.sch, *loops) < SMALL


def _stage_count(matmul: Matmul, tile: Tile, reserve: int, default: int) -> int:
    """Of the pipeline, as far as its tiles fit into shared memory."""
    stage_bytes = (tile.height + tile.width) * SWIZZLE_BYTES
    room = (matmul.target.shared_bytes - reserve) // stage_bytes
    return matmul.choose("stages", range(2, min(room, default + 2) + 1), min(room, default))


def _operand_types(matmul: Matmul) -> str:
    """As in the intrinsics' names."""
    return "".join(dict.fromkeys(load.dtype.name for load in matmul.operands))


def _operand_order(matmul: Matmul) -> str:
    """As in the intrinsics' names: "n" for a matrix as a matmul has it, "t" for its transpose."""
    left, right = matmul.operands
    j, k = Var(str(matmul.j.axis)), Var(str(matmul.k.axis))
    order = ("n" if left.indices[-1] == k else "t") + ("n" if right.indices[-1] == j else "t")
    result = matmul.sch.get(matmul.block).target.indices
    is_transposed = result.index(j) < result.index(Var(str(matmul.i.axis)))
    return f"{order}t" if is_transposed else order


def _swizzled(sch: Schedule, copy: str, ko: LoopHandle) -> list[LoopHandle]:
    """Puts an operand's tile into swizzled panels. Gives the loops over its rows and columns."""
    sch.compute_at(copy, ko)
    swizzle_in_panels(sch, copy)
    return inner_loops(sch, copy, 2)


def _with_wgmma(matrices: Matrices, tile: Tile, may_copy: bool) -> None:
    """Each warpgroup has 64 rows of the tile.

    The blocks are persistent, so that one tile's loads overlap another's stores.
    """
    matmul = matrices.matmul
    sch, order = matmul.sch, _operand_order(matmul)
    sources = place_operands(matrices, tile.multiples(matmul), may_copy)
    if not all(sources.are_loadable):
        raise ScheduleError("TMA would need a copy of an operand, and the product is too small")
    grid = tiled(matrices, sources, tile)
    warpgroups, rows = sch.split(grid.ii, [None, WGMMA_ROWS])
    steps, depth = sch.split(grid.ki, [None, fragment_depth(matmul.operands[0].dtype)])
    sch.reorder(warpgroups, *matmul.k.others, grid.ko, steps, rows, grid.ji, depth)
    place_epilogue(sch, grid, warpgroups)
    sch.bind(warpgroups, "warpgroup")
    group = group_size(matmul, grid, 8 * tile.width // tile.height)
    is_paired = _can_pair(matmul, grid, group) and matmul.choose("multicast", [False, True], False)
    for copy, load in zip(
        grid.copies, ("tma", "tma_multicast" if is_paired else "tma"), strict=True
    ):
        copy_by_tma(sch, copy, _swizzled(sch, copy, grid.ko), load)
    reserve = WGMMA_RESERVE
    with sch.attempt("TMA store"):
        reserve += _store_by_tma(matmul, grid, tile, warpgroups)
    sch.unroll(steps)
    sch.tensorize(rows, f"wgmma_{_operand_types(matmul)}_{tile.width}_{order}")
    sch.pipeline(grid.ko, _stage_count(matmul, tile, reserve, 6))

    tiles = sch.fuse(*grouped(sch, grid, group))
    multiprocessors = matmul.target.multiprocessors
    if not is_fixed(sch, tiles) or likely_extent(sch, tiles) > multiprocessors:
        turns, tiles = sch.split(tiles, [None, multiprocessors])
        sch.reorder(tiles, turns)
    sch.bind(tiles, "blockIdx.x")


def _can_pair(matmul: Matmul, grid: Grid, group: int) -> bool:
    """Whether each two neighbouring blocks have tiles in one column, and so the same part of B."""
    sch = matmul.sch
    if not is_fixed(sch, *grid.outer, grid.io, grid.jo):
        return False
    count = sch.get(grid.io).extent
    return bool(count % group == 0) and group % 2 == matmul.target.multiprocessors % 2 == 0


def _store_by_tma(matmul: Matmul, grid: Grid, tile: Tile, warpgroups: LoopHandle) -> int:
    """The results leave through shared memory, some panels at a time. Gives the bytes for that."""
    sch = matmul.sch
    epilogue, loops = sch.get(grid.epilogue), loops_inside(sch, grid.epilogue, warpgroups)
    result = simplify(accesses(epilogue)[0])
    if epilogue.reducer or result.buffer in touched(reads(epilogue)):
        raise ScheduleError(f"block {epilogue.name} needs the old values of {result.buffer}")
    if sch.program.is_temporary(result.buffer) and not sch.get_consumers(grid.epilogue):
        raise ScheduleError(f"nothing reads {result.buffer}, so it need not be in global memory")
    if [sch.get(loop).extent for loop in loops] != [WGMMA_ROWS, tile.width]:
        raise ScheduleError(f"block {epilogue.name} does not store whole tiles")
    rows, columns = loops
    steps = [stride(index, rows.name) for index in result.indices]
    if steps.count(0) != len(steps) - 1 or 1 not in steps[:-1]:
        raise ScheduleError(f"the rows of a tile are not neighbouring rows of {result.buffer}")
    panel = panel_of(result.dtype)
    row_start = result.indices[-1] - Var(columns.name)
    if not has_aligned_rows(sch, result) or not is_multiple(row_start, panel):
        raise ScheduleError(
            f"the tiles of {result.buffer} do not start at multiples of {SWIZZLE_BYTES} bytes"
        )
    width = min(tile.width, STAGED_PANELS * panel)
    if width % panel:
        raise ScheduleError(f"a row of a tile has fewer than {SWIZZLE_BYTES} bytes")
    if not matmul.choose("tma_store", [False, True], True):
        return 0

    parts, _ = sch.split(columns, [None, width])
    sch.reorder(parts, rows)
    store = sch.cache_write(grid.epilogue, result.buffer, "shared").name
    sch.reverse_compute_at(store, parts)
    swizzle_in_panels(sch, sch.get(grid.epilogue).target.buffer, rows=steps.index(1))
    copy_by_tma(sch, store, inner_loops(sch, store, 2), "tma_store")
    return tile.height * width * result.dtype.bytes


def _with_mma(matrices: Matrices, tile: Tile, may_copy: bool) -> None:
    """Four warps, each with a quarter of the tile."""
    matmul = matrices.matmul
    sch, order = matmul.sch, _operand_order(matmul)
    sources = place_operands(matrices, tile.multiples(matmul), may_copy)
    grid = tiled(matrices, sources, tile)
    warps_down, io, ii = sch.split(grid.ii, [2, tile.height // 2 // FRAGMENT, FRAGMENT])
    warps_across, jo, ji = sch.split(grid.ji, [2, tile.width // 2 // FRAGMENT, FRAGMENT])
    steps, depth = sch.split(grid.ki, [None, fragment_depth(matmul.operands[0].dtype)])
    sch.reorder(warps_down, warps_across, *matmul.k.others, grid.ko, steps, io, jo, ii, ji, depth)
    place_epilogue(sch, grid, warps_across)
    sch.bind(sch.fuse(warps_down, warps_across), "warp")

    # ldmatrix transposes an operand whose rows do not run along k.
    are_transposed = (order[0] == "t", order[1] == "n")
    for at, (copy, side) in enumerate(zip(grid.copies, "ab", strict=True)):
        fragments = sch.cache_read(grid.product, copy, "local").name
        sch.compute_at(fragments, steps)
        loops = _swizzled(sch, copy, grid.ko)
        if sources.are_loadable[at]:
            copy_async(sch, copy, loops, 4 * WARP)
        else:
            copy_by_threads(sch, loops, 4 * WARP)
        copy_by_ldmatrix(sch, fragments, inner_loops(sch, fragments, 2), side, are_transposed[at])
    sch.unroll(steps)
    sch.tensorize(ii, f"mma_{_operand_types(matmul)}_{order}")
    sch.pipeline(grid.ko, _stage_count(matmul, tile, MMA_RESERVE, 3))
    bind_tiles(matmul, grid)
