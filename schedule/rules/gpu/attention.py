"""Attention on a GPU: with wgmma, with mma.sync, or on plain threads.

docs/cuda.md describes the schedules.
"""

import itertools
from collections.abc import Callable

from tir.analysis.definitions import downstream
from tir.errors import ScheduleError
from tir.ir.expr import Expr, Load
from tir.ir.traversal import find, variables
from tir.ir.tree import substitute, touched, written
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.attention import Chain
from tir.schedule.rules.attention_search import AttentionBlocks
from tir.schedule.rules.gpu.attention_tiles import (
    Product,
    SharedTile,
    Tiles,
    copy_loops,
    fuse_all,
    head_size,
    in_groups,
    loop_along,
)
from tir.schedule.rules.gpu.building import require_buildable
from tir.schedule.rules.gpu.copies import (
    PANEL,
    copy_async_if_possible,
    copy_by_ldmatrix,
    copy_by_threads,
    copy_by_tma,
    swizzle_in_panels,
)
from tir.schedule.rules.gpu.decoding import FEW_ROWS, is_faster_apart
from tir.schedule.rules.gpu.hardware import (
    FRAGMENT,
    HALF_BYTES,
    MMA_RESERVE,
    WARP,
    WARPGROUP,
    WGMMA_RESERVE,
    WGMMA_ROWS,
    bind_grid,
    tensor_core_factors,
)
from tir.schedule.rules.nests import blocks_in, likely_extent, loops_by_axis, own_loops
from tir.schedule.rules.tile_sizes import rounded_up, tile_count
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses
from tir.targets.target import Target

WIDEST_HEAD = 256  # whose running sums a thread's registers hold
MMA_STAGES = 2
MMA_GAP = 8  # elements after each row of a tile, so that ldmatrix meets no bank twice

Form = Callable[[Chain, Target], Tiles]


def schedule(sch: Schedule, gpu: Target, blocks: AttentionBlocks, skip_neutral: bool) -> None:
    """Takes the first form whose steps are all allowed and whose kernel can be built."""
    chain = Chain(sch, blocks)
    if is_faster_apart(chain, gpu):
        raise ScheduleError("so few queries are faster apart, where blocks can share their keys")
    for name, form in _forms(chain, gpu).items():
        with sch.attempt(name) as tried:
            _as_kernel(chain, gpu, form(chain, gpu), skip_neutral)
        if tried.refusal is None:
            return
    assert tried.refusal is not None
    raise tried.refusal


def _forms(chain: Chain, gpu: Target) -> dict[str, Form]:
    """Those that suit the shapes and types, the fastest first."""
    sch, products = chain.sch, [*chain.products, chain.output]
    forms: dict[str, Form] = {}
    if min(chain.query_count, chain.key_count) > FEW_ROWS:
        if any(tensor_core_factors(sch.get(name)) for name in products):
            with sch.attempt("tensor cores"):  # so that `explain` says why they are not used
                _require_tensor_core_products(chain)
                if "wgmma" in gpu.instructions:
                    forms["wgmma"] = _with_wgmma
                forms["mma.sync"] = _with_mma
        if all(_head_fits_registers(chain, name) for name in products):
            forms["a thread for each query"] = _with_a_thread_for_each_query
    forms["threads along the head"] = _with_threads_along_the_head
    return forms


def _require_tensor_core_products(chain: Chain) -> None:
    for name in (*chain.products, chain.output):
        if not tensor_core_factors(chain.sch.get(name)):
            advice = "; cast the weights to the type of the values" if name == chain.output else ""
            raise ScheduleError(
                f"block {name} does not multiply two operands of one 16-bit type in f32{advice}"
            )
        if not _head_fits_registers(chain, name):
            raise ScheduleError(
                f"the head of block {name} is not one axis of a fixed size from 2 to {WIDEST_HEAD}"
            )


def _head_fits_registers(chain: Chain, product: str) -> bool:
    loops = loops_by_axis(chain.sch, product)
    sizes = [chain.sch.get(loops[axis]).extent for axis in chain.axes[product].head]
    return len(sizes) == 1 and isinstance(sizes[0], int) and 1 < sizes[0] <= WIDEST_HEAD


def _as_kernel(chain: Chain, gpu: Target, tiles: Tiles, skip_neutral: bool) -> None:
    """The steps that every form ends with."""
    sch = chain.sch
    if skip_neutral:
        weights = downstream(sch.program, written(sch.get(chain.scores)))
        values = touched(sch.get(chain.output).value) - weights
        with sch.attempt("skipped tiles"):
            sch.skip_neutral(tiles.key_tiles, assume_finite=sorted(values))
            # Under a causal mask, the last queries have the most work.
            with sch.attempt("last queries first"):
                sch.reverse(tiles.query_tiles)
    bind_grid(sch, [tiles.query_tiles], tiles.batch[-1:], tiles.batch[:-1])
    require_buildable(sch, gpu, tiles.key_tiles)


def _load(sch: Schedule, tile: SharedTile, threads: int) -> None:
    copy_async_if_possible(sch, tile.copy, copy_loops(sch, tile), threads, tile.is_aligned)


def _swizzle(sch: Schedule, tile: SharedTile) -> None:
    swizzle_in_panels(sch, tile.copy, *tile.dimensions)


def _leave_gaps(sch: Schedule, tile: SharedTile, gap: int) -> None:
    """Leaves some elements free after each row of a tile, so that a column lies in all banks."""

    def layout(*point: Expr) -> tuple[Expr, ...]:
        others = [index for at, index in enumerate(point) if at not in tile.dimensions]
        return *others, *(point[at] for at in tile.dimensions)

    sch.transform_layout(tile.copy, layout)
    sch.storage_align(tile.copy, 0, -2, 2 * gap, gap)


def _tile_bytes(chain: Chain, depth: int, gap: int = 0) -> tuple[int, int]:
    """Of the 16-bit operands, for each query and for each key."""

    def row_bytes(product: str) -> int:
        return HALF_BYTES * (rounded_up(head_size(chain, product), depth) + gap)

    per_query = sum(map(row_bytes, chain.products))
    return per_query, per_query + row_bytes(chain.output)


def _with_wgmma(chain: Chain, gpu: Target) -> Tiles:
    """A warpgroup for each 64 queries. One's softmax runs while the other's products do."""
    sch = chain.sch
    per_query, per_key = _tile_bytes(chain, PANEL)
    group_counts = [2, 1] if chain.query_count > WGMMA_ROWS else [1]
    groups = sch.sample_categorical(group_counts, name="warpgroups")
    is_long = chain.key_count > 64 and per_key <= 512
    keys = sch.sample_categorical([128, 64] if is_long else [64], name="wgmma_keys")
    free_bytes = gpu.shared_bytes - WGMMA_RESERVE - groups * WGMMA_ROWS * per_query
    room = free_bytes // (keys * per_key)
    stage_counts = [min(max(room, 2), 3), *(count for count in (2, 4) if count <= room)]
    stages = sch.sample_categorical(stage_counts, name="wgmma_stages")

    tiles = in_groups(chain, "warpgroup", groups, WGMMA_ROWS, keys, PANEL)
    for product in tiles.products:
        left, right = product.left, product.right
        if not right.is_aligned:
            raise ScheduleError(f"TMA cannot load {right.copy}, whose rows may be misaligned")
        _swizzle(sch, right)
        copy_by_tma(sch, right.copy, copy_loops(sch, right))
        if left:
            _swizzle(sch, left)
            _load(sch, left, groups * WARPGROUP)
        _multiply_by_wgmma(sch, product)
    sch.pipeline(tiles.key_tiles, stages)
    return tiles


def _multiply_by_wgmma(sch: Schedule, product: Product) -> None:
    i, j, k = (loop_along(sch, product.block, axis) for axis in (product.i, product.j, product.k))
    width = next(width for width in (256, 128, 64) if sch.get(j).extent % width == 0)
    jo, ji = sch.split(j, [None, width])
    steps, depth = sch.split(k, [None, FRAGMENT])
    sch.reorder(steps, jo, i, ji, depth)
    sch.unroll(steps)
    dtype = sch.get(product.right.copy).target.dtype
    sch.tensorize(i, f"wgmma_{dtype}_{width}_{product.order('r')}")


def _with_mma(chain: Chain, gpu: Target) -> Tiles:
    """A warp with 32 queries uses each fragment of K and V twice."""
    sch = chain.sch
    shapes = [(min(tile_count(chain.query_count, FRAGMENT), 4), FRAGMENT)]
    if chain.query_count > 64 and head_size(chain, chain.output) <= 128:
        shapes = [(4, 32), (8, 16), (4, 16)]
    warps, rows = sch.sample_categorical(shapes, name="warps_and_rows")
    default_keys, default_layout = _fitting_step(chain, gpu, warps * rows)
    keys = sch.sample_categorical([64, 32, 128], default=default_keys, name="mma_keys")
    stages = sch.sample_categorical([MMA_STAGES, 3], name="mma_stages")
    layouts = ["gaps", "swizzled"]
    swizzles = sch.sample_categorical(layouts, default=default_layout, name="mma_layout") != "gaps"

    tiles = in_groups(chain, "warp", warps, rows, keys, FRAGMENT)
    for product in tiles.products:
        _multiply_by_mma(sch, product, warps * WARP, swizzles)
    sch.pipeline(tiles.key_tiles, stages)
    return tiles


def _fitting_step(chain: Chain, gpu: Target, queries: int) -> tuple[int, str]:
    """The most keys in a step, and a layout, for which the tiles fit into shared memory.

    Gaps come first, as a swizzle costs each ldmatrix 3 instructions.
    """
    steps = [64, 32] if _tile_bytes(chain, FRAGMENT)[1] <= 256 else [32]
    gaps = {"gaps": MMA_GAP}
    if all(head_size(chain, name) % PANEL == 0 for name in (*chain.products, chain.output)):
        gaps["swizzled"] = 0
    for keys, (layout, gap) in itertools.product(steps, gaps.items()):
        per_query, per_key = _tile_bytes(chain, FRAGMENT, gap)
        if queries * per_query + MMA_STAGES * keys * per_key + MMA_RESERVE <= gpu.shared_bytes:
            return keys, layout
    return FRAGMENT, "gaps"


def _multiply_by_mma(sch: Schedule, product: Product, threads: int, swizzles: bool) -> None:
    name = product.block
    io, ii = sch.split(loop_along(sch, name, product.i), [None, FRAGMENT])
    jo, ji = sch.split(loop_along(sch, name, product.j), [None, FRAGMENT])
    steps, depth = sch.split(loop_along(sch, name, product.k), [None, FRAGMENT])
    sch.reorder(steps, jo, io, ii, ji, depth)
    for tile, side, loop in ((product.left, "a", steps), (product.right, "b", jo)):
        if tile is None:
            continue
        fragments = sch.cache_read(name, tile.copy, "local").name
        sch.compute_at(fragments, loop)
        loops = copy_loops(sch, tile._replace(copy=fragments))
        copy_by_ldmatrix(sch, fragments, loops, side, is_transposed=tile.axes[0] == product.k)
        if swizzles and likely_extent(sch, copy_loops(sch, tile)[-1]) % PANEL == 0:
            _swizzle(sch, tile)
        else:
            _leave_gaps(sch, tile, MMA_GAP)
        _load(sch, tile, threads)
    sch.unroll(steps)
    dtype = sch.get(product.right.copy).target.dtype
    sch.tensorize(ii, f"mma_{dtype}_{product.order('n')}")


def _with_a_thread_for_each_query(chain: Chain, gpu: Target) -> Tiles:
    """A query's scores and sums are in its thread's registers.

    All threads read the same elements of K and V at once.
    """
    sch = chain.sch
    counts = [64, 128, WARP] if chain.query_count > WARP else [WARP]
    threads = sch.sample_categorical(counts, name="threads")
    keys = sch.sample_categorical([16, 8], name="thread_keys")
    tiles = in_groups(chain, "threadIdx.x", threads, 1, keys, 1)
    for product in tiles.products:
        name = product.block
        sch.reorder(loop_along(sch, name, product.k), loop_along(sch, name, product.j))
        for tile in filter(None, (product.left, product.right)):
            copy_by_threads(sch, copy_loops(sch, tile), threads)
        if product.left:
            _leave_gaps(sch, product.left, 1)
    for name in blocks_in(sch.get(tiles.query_tiles)):
        _unroll_over_registers(sch, name)
    return tiles


def _unroll_over_registers(sch: Schedule, name: str) -> None:
    """A local buffer stays in registers only if its indices are constants."""
    block, buffers = sch.get(name), sch.program.buffers
    local = [load for load in find(block, Load) if buffers[load.buffer].scope == "local"]
    indexing = variables(substitute(local, block.bindings))
    for loop in own_loops(sch, name):
        if loop.name in indexing:
            with sch.attempt("unrolling"):
                sch.unroll(loop)


def _with_threads_along_the_head(chain: Chain, gpu: Target) -> Tiles:
    """K and V are read once, where they are. This takes any shape, and suits a few queries."""
    sch = chain.sch
    keys = sch.sample_categorical([128, 64, 256], name="keys")
    tiling = chain.tile(min(chain.query_count, FEW_ROWS), keys)
    fuse_all(chain, tiling.key_tiles, tiling.query_tiles)
    for name in blocks_in(sch.get(tiling.query_tiles)):
        _bind_last_loops(sch, name)
    return Tiles(tiling.batch, tiling.query_tiles, tiling.key_tiles)


def _bind_last_loops(sch: Schedule, name: str) -> None:
    """Gives a block's innermost loop to the threads of a warp, and the next to eight warps."""
    kept = variables(accesses(sch.get(name))[0])
    spatial: list[LoopHandle] = []
    reducing: list[LoopHandle] = []
    bindings: list[tuple[LoopHandle, str]] = []
    for loop, axis, count in zip(reversed(own_loops(sch, name)), "xy", (WARP, 8), strict=False):
        turns, threads = sch.split(loop, [None, count])
        if loop.name in kept:
            spatial = [turns, threads, *spatial]
        else:
            reducing = [turns, threads, *reducing]
        bindings.insert(0, (threads, f"threadIdx.{axis}"))
    if bindings:
        sch.reorder(*spatial, *reducing)  # each thread reduces by itself for as long as it can
    for threads, axis in bindings:
        sch.bind(threads, axis)
