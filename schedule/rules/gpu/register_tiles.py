"""Matmuls without tensor cores: each thread has a small tile of the result in its registers."""

from typing import NamedTuple

from tir.errors import ScheduleError
from tir.ir.expr import Expr, Load, Var
from tir.ir.traversal import variables
from tir.ir.tree import touched
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.gpu.copies import SWIZZLE_BYTES, copy_async_if_possible
from tir.schedule.rules.gpu.matrices import Matrices, as_matrices, place_operands
from tir.schedule.rules.gpu.tiling import (
    Grid,
    accumulator_of,
    bind_tiles,
    choose_tile,
    place_epilogue,
    tiled,
)
from tir.schedule.rules.matmul import Dimension, Matmul
from tir.schedule.rules.nests import inner_loops, loops_inside
from tir.schedule.schedule import Schedule
from tir.schedule.strides import runs_along

LEAST_THREADS = 8  # along a side of the tile
THREAD_BYTES = 32  # along a side of a thread's own tile, if the tile is large enough
MOST_PER_THREAD = 8  # elements along such a side
LEAST_SWIZZLE = 32  # bytes
LARGE = 1024  # rows and columns


class _Side(NamedTuple):
    """How the threads share a tile's rows, or its columns: they take turns, `lanes` at a time."""

    turns: int
    threads: int
    lanes: int


def with_registers(written: Matmul) -> None:
    """A thread reads shared memory in vectors, along whichever axis an operand's rows run."""
    sch, matrices = written.sch, Matrices(written, [], None)
    with sch.attempt("whole matrices"):  # threads can copy the tiles of any other operands too
        matrices = as_matrices(written)
    matmul = matrices.matmul
    if len(touched(matmul.operands)) < len(matmul.operands):
        raise ScheduleError("two of its operands lie in one buffer")
    widest = max(matmul.dtype.bytes, *(load.dtype.bytes for load in matmul.operands))
    own = min(THREAD_BYTES // widest, MOST_PER_THREAD)
    lanes = min(matmul.target.vector_bytes // widest, own)
    full = [(16 * own, 16 * own), (16 * own, 8 * own), (8 * own, 8 * own)]
    # A thread with fewer results waits for shared memory, so only a narrow product gets such tiles.
    is_narrow = min(matmul.i.extent, matmul.j.extent) <= 4 * own
    shapes = [*full, (4 * own, 4 * own), (2 * own, 2 * own)]
    depth = matmul.choose("k_step", [8, 16, 32], 16)
    tile = choose_tile(matmul, shapes, depth, defaults=None if is_narrow else len(full))

    def side(dimension: Dimension, extent: int, operands: tuple[Load, ...]) -> _Side:
        threads = max(extent // own, LEAST_THREADS)
        is_along = any(runs_along(load, dimension.axis) for load in operands)
        run = min(lanes, extent // threads) if is_along else 1
        return _Side(extent // threads // run, threads, run)

    down = side(matmul.i, tile.height, matmul.roles.left_operands)
    across = side(matmul.j, tile.width, matmul.roles.right_operands)
    sources = place_operands(matrices, tile.multiples(matmul), _repays_copies(matmul))
    grid = tiled(matrices, sources, tile)
    place_epilogue(sch, grid, grid.jo, keeps_loops=True)
    _lay_out_by_threads(matmul, grid, down, across)
    inits = []
    if sch.get(grid.product).over:
        inits.append(sch.decompose_reduction(grid.product, grid.ii).name)

    threads, rows, columns = _share(sch, grid.ii, grid.ji, down, across, [])
    steps, terms = sch.split(grid.ki, [None, lanes])
    sch.reorder(*matmul.k.others, grid.ko, steps, terms, *rows, *columns)
    for copy in grid.copies:
        sch.compute_at(copy, grid.ko)
    for free, cut in ((rows, down), (columns, across)):
        with sch.attempt("vector loads"):
            loops = [terms, *free] if cut.lanes > 1 else [*free, terms]
            for loaded in sch.precompute(grid.product, steps, *loops):
                _in_vectors(sch, inner_loops(sch, loaded.name, len(loops)))
    for loop in (steps, terms, *rows, *columns):
        sch.unroll(loop)

    for copy, load, is_loadable in zip(
        grid.copies, matmul.operands, sources.are_loadable, strict=True
    ):
        row_bytes = depth * load.dtype.bytes
        if runs_along(load, matmul.k.axis) and row_bytes >= LEAST_SWIZZLE:
            sch.swizzle(copy, min(row_bytes, SWIZZLE_BYTES))  # neighbours read down a column
        loops = loops_inside(sch, copy, grid.ko)
        copy_async_if_possible(sch, copy, loops, down.threads * across.threads, is_loadable)
    # Last, as the proofs above are far cheaper while these two run through a tile in order.
    before = [_by_threads(matmul, grid, init, down, across) for init in inits]
    sch.merge(*before, threads, _by_threads(matmul, grid, grid.epilogue, down, across))
    sch.pipeline(grid.ko, matmul.choose("stages", [2, 3, 4], 2))
    bind_tiles(matmul, grid)


def _repays_copies(matmul: Matmul) -> bool:
    """Whether operands with misaligned rows are worth copying, so that cp.async can load them."""
    is_large = all(one.is_fixed and one.extent >= LARGE for one in (matmul.i, matmul.j))
    return is_large and matmul.sch.get(matmul.block).reducer == "sum"  # others pad with no zeros


def _in_vectors(sch: Schedule, loops: list[LoopHandle]) -> None:
    """Writes out a nest over a thread's registers, with the last loop as a vector."""
    for loop in loops[:-1]:
        sch.unroll(loop)
    sch.vectorize(loops[-1])


def _share(
    sch: Schedule,
    i: LoopHandle,
    j: LoopHandle,
    down: _Side,
    across: _Side,
    others: list[LoopHandle],
) -> tuple[LoopHandle, list[LoopHandle], list[LoopHandle]]:
    """Gives the loop over the threads, and those over one thread's rows and its columns."""
    row_turns, threads_down, row_lanes = sch.split(i, list(down))
    column_turns, threads_across, column_lanes = sch.split(j, list(across))
    rows, columns = [row_turns, row_lanes], [column_turns, column_lanes]
    sch.reorder(threads_down, threads_across, *others, *rows, *columns)
    threads = sch.fuse(threads_down, threads_across)
    sch.bind(threads, "threadIdx.x")
    return threads, rows, columns


def _by_threads(matmul: Matmul, grid: Grid, block: str, down: _Side, across: _Side) -> LoopHandle:
    """Runs a block where the accumulators that it uses are. Gives its loop over the threads."""
    sch = matmul.sch
    loops = loops_inside(sch, block, grid.jo)
    result, used = sch.get(grid.product).target, accumulator_of(sch, grid, block)

    def loop_along(dimension: Dimension) -> LoopHandle:
        index = used.indices[result.indices.index(Var(str(dimension.axis)))]
        return next(loop for loop in loops if loop.name in variables(index))

    i, j = loop_along(matmul.i), loop_along(matmul.j)
    units = [loop for loop in loops if loop not in (i, j)]
    threads, rows, columns = _share(sch, i, j, down, across, units)
    _in_vectors(sch, [*rows, *columns])
    return threads


def _lay_out_by_threads(matmul: Matmul, grid: Grid, down: _Side, across: _Side) -> None:
    """Puts the results of one thread side by side, so that its registers hold no others."""
    sch = matmul.sch
    result = sch.get(grid.product).target
    sides: dict[Expr, _Side] = {Var(str(matmul.i.axis)): down, Var(str(matmul.j.axis)): across}

    def layout(*point: Expr) -> tuple[Expr, ...]:
        outer, own = [], []
        for index, place in zip(result.indices, point, strict=True):
            if side := sides.get(index):
                outer.append(place // side.lanes % side.threads)
                own += [place // (side.lanes * side.threads), place % side.lanes]
            else:
                outer.append(place)
        return *outer, *own

    sch.transform_layout(result.buffer, layout)
