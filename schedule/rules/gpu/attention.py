"""Attention on a GPU: with wgmma, with mma.sync, or on plain threads. docs/cuda.md describes the
schedules.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tir.analysis.definitions import downstream
from tir.analysis.facts import Facts
from tir.analysis.limits import proof_budget
from tir.codegen.cuda.emit import emit
from tir.codegen.cuda.lower import lower
from tir.codegen.cuda.module import most_shared_bytes
from tir.errors import BuildError, ScheduleError
from tir.ir.arith import stride
from tir.ir.dtypes import f32
from tir.ir.expr import Load, Op, Var, dtype_of, op, unrounded
from tir.ir.stmt import For
from tir.ir.traversal import find, size_names, variables
from tir.ir.tree import holding, reads, substitute, touched, written
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.attention import Chain
from tir.schedule.rules.gpu.copies import PANEL, copy_by_tma, copy_together, swizzle_in_panels
from tir.schedule.rules.steps import blocks_in, likely_extent, loops_by_axis, rounded_up, succeeds
from tir.schedule.schedule import Schedule

FEW_ROWS = 4  # queries or keys; up to here, a tile of them would be mostly padding
WIDEST_HEAD = 256  # whose running sums a thread's registers hold


class _Operand(NamedTuple):
    """A tile in shared memory.

    `axes` run down and across it, and `dimensions` are where its buffer has them.
    """

    name: str
    axes: tuple[str, ...]
    dimensions: tuple[int, ...]
    is_aligned: bool


class _Product(NamedTuple):
    """`C[i, j] += left[i, k] * right[k, j]`, where i is the query.

    The weights are no tile in shared memory, and are None.
    """

    name: str
    axes: tuple[str, str, str]
    left: _Operand | None
    right: _Operand
    result: str  # "t" if it has j before i

    def order(self, in_registers: str) -> str:
        """As in the intrinsics' names."""
        left = "nt"[self.left.axes[0] != self.axes[0]] if self.left else in_registers
        return left + "nt"[self.right.axes[0] != self.axes[2]] + self.result


@dataclass(frozen=True)
class _Tiles:
    batch: list[LoopHandle]
    queries: LoopHandle  # over the tiles of queries
    keys: LoopHandle
    products: tuple[_Product, ...] = ()


def schedule(chain: Chain, architecture: str, skips: bool) -> None:
    """Takes the first way whose steps are all allowed and whose kernel can be built."""
    sch, ways = chain.sch, list[Callable[[Chain, str], _Tiles]]()
    names = [*chain.products, chain.output]
    heads = [
        [sch.get(loops_by_axis(sch, name)[axis]).extent for axis in chain.axes[name].own]
        for name in names
    ]
    is_narrow = all(
        len(head) == 1 and isinstance(head[0], int) and 1 < head[0] <= WIDEST_HEAD for head in heads
    )
    rows = chain.axes[chain.leader]
    if (
        is_narrow
        and min(chain.extent(chain.leader, axis) for axis in (rows.query, rows.key)) > FEW_ROWS
    ):
        if all(_suits_tensor_cores(sch, name) for name in names):
            ways += [_with_wgmma] * (architecture == "sm_90a") + [_with_mma]
        ways.append(_with_a_thread_for_each_query)

    def finish(way: Callable[[Chain, str], _Tiles]) -> None:
        tiles = way(chain, architecture)
        values = touched(sch.get(chain.output).value) - downstream(
            sch.program, written(sch.get(chain.scores))
        )
        if skips and succeeds(
            sch, lambda: sch.skip_neutral(tiles.keys, assume_finite=sorted(values))
        ):
            with sch.attempt():
                sch.reverse(
                    tiles.queries
                )  # under a causal mask, the blocks with the most work then start first
        for loops, axis in zip(
            ([tiles.queries], tiles.batch[-1:], tiles.batch[:-1]), "xyz", strict=True
        ):
            if loops:
                sch.bind(sch.fuse(*loops), f"blockIdx.{axis}")
        _require_buildable(sch, tiles.keys, architecture)

    if not any(succeeds(sch, partial(finish, way)) for way in ways):
        finish(_with_threads_along_the_head)


def _suits_tensor_cores(sch: Schedule, name: str) -> bool:
    match unrounded(sch.get(name).value):
        case Op("*", (Op("cast", (left,)), Op("cast", (right,))), dtype):
            return dtype is f32 and dtype_of(left) is dtype_of(right) and dtype_of(left).is_half
    return False


def _require_buildable(sch: Schedule, loop: LoopHandle, architecture: str) -> None:
    """Lowers a loop's nest, with just those others that decide how its temporaries are stored."""
    program, own = (
        sch.program,
        set(filter(sch.program.is_temporary, touched(holding(sch.program, loop.id)))),
    )
    body = holding(program, loop.id, *own)
    given = tuple(
        replace(one, scope="global")
        for one in program.temporaries
        if one.name in touched(body) - own
    )
    temporaries = tuple(one for one in program.temporaries if one.name in own)
    part = replace(program, params=(*program.params, *given), temporaries=temporaries, body=body)
    try:
        with proof_budget(BuildError, len(list(find(body, For)))):
            emit(lower(part, architecture), size_names(program.params), architecture)
    except BuildError as error:
        raise ScheduleError(str(error)) from None


def _loop_of(sch: Schedule, name: str, axis: str) -> LoopHandle:
    """The innermost loop along an axis of a block."""
    loops = [
        loop for loop in sch.get_loops(name) if loop.name in variables(sch.get(name).bindings[axis])
    ]
    if not loops or blocks_in(sch.get(loops[-1])) != [name]:
        raise ScheduleError(f"block {name} has no loop of its own along {axis}")
    return loops[-1]


def _head(chain: Chain, name: str) -> int:
    return chain.extent(name, chain.axes[name].own[0])


def _is_aligned(sch: Schedule, load: Load, axis: str) -> bool:
    """Whether the runs along an axis are contiguous, and start at multiples of 16 bytes."""
    buffer, last, count = sch.program.buffers[load.buffer], load.indices[-1], 16 // load.dtype.bytes
    starts = (buffer.shape[-1], substitute(last, {axis: 0}))
    is_run = not buffer.layout and stride(last, axis) == 1
    return is_run and all(Facts.of(sch.program).proves(op("==", one % count, 0)) for one in starts)


def _operand(
    sch: Schedule, name: str, load: Load, axes: tuple[str, str], pads: set[str], made: set[str]
) -> _Operand:
    """`pads` are the buffers that padding made, and `made` those that `_own_buffers` did."""
    found = sorted(
        (at, axis)
        for at, index in enumerate(load.indices)
        for axis in axes
        if axis in variables(index)
    )
    if sorted(axis for _, axis in found) != sorted(axes) or found[0][0] == found[1][0]:
        raise ScheduleError(f"the part of {load.buffer} that a tile reads is no matrix")
    copy = load.buffer if load.buffer in pads else sch.cache_read(name, load.buffer, "shared").name
    sch.set_scope(copy, "shared")
    source, buffers = reads(sch.get(copy))[0].buffer, sch.program.buffers
    if (
        source in made and buffers[source].shape[-1] == buffers[copy].shape[-1]
    ):  # no row grew, so it can be read where it is
        sch.compute_inline(source)
    block = sch.get(copy)
    is_aligned = _is_aligned(sch, reads(block)[0], str(block.target.indices[found[1][0]]))
    return _Operand(
        copy, tuple(axis for _, axis in found), tuple(at for at, _ in found), is_aligned
    )


def _product(chain: Chain, name: str, pads: set[str], made: set[str]) -> _Product:
    sch, axes, block = chain.sch, chain.axes[name], chain.sch.get(name)
    i, j, k = axes.query or "", axes.key, axes.own[0]
    if name == chain.output:  # it has taken the leader's axes
        rows = chain.axes[chain.leader]
        i, j, k = rows.query or "", block.axes[-1].name, rows.key
    sides = [
        [load for load in dict.fromkeys(reads(block)) if axis in variables(load)] for axis in (i, j)
    ]
    if list(map(len, sides)) != [1, 1]:
        raise ScheduleError(f"block {name} is no product of two operands")
    left = _operand(sch, name, sides[0][0], (i, k), pads, made) if name != chain.output else None
    places = [
        [axis in variables(index) for index in block.target.indices].index(True) for axis in (i, j)
    ]
    return _Product(
        name,
        (i, j, k),
        left,
        _operand(sch, name, sides[1][0], (k, j), pads, made),
        "t" * (places[0] > places[1]),
    )


def _fused(chain: Chain, keys: LoopHandle, rows: LoopHandle) -> None:
    """The scores are computed in the loop over keys, and the results in `rows`, which is around
    that.
    """
    for name in dict.fromkeys((chain.fuse(keys, base_two=True), *chain.products)):
        chain.sch.compute_at(name, keys, whole_tiles=True)
    chain.finish(rows)


def _own_buffers(chain: Chain, depth: int) -> set[str]:
    """Copies operands that are slices of one buffer, or whose heads lie side by side with no room
    for padding.
    """
    made: set[str] = set()
    for name in (*chain.products, chain.output):
        loads, axes = set(reads(chain.sch.get(name))), chain.axes[name]
        is_packed = any(
            axes.own[0] in variables(index) and index != Var(axes.own[0])
            for load in loads
            for index in load.indices
        )
        if len(touched(list(loads))) < len(loads) or (is_packed and _head(chain, name) % depth):
            made |= {stage.name for stage in chain.sch.reindex(name, [[axes.key], axes.own]).reads}
    return made


def _in_groups(chain: Chain, axis: str, groups: int, rows: int, keys: int, depth: int) -> _Tiles:
    """Each of a block's groups of threads has some rows to itself, and all their values are local.

    Operands are shared.
    """
    sch, made = chain.sch, _own_buffers(chain, depth)
    before = set(sch.program.buffers)
    chain.pad(groups * rows, keys, depth)
    pads = set(sch.program.buffers) - before
    batch, (io, ko), (ii, _) = chain.tiled(groups * rows, keys)
    group = sch.split(ii, [None, rows])[0] if rows > 1 else ii
    sch.reorder(group, ko)
    _fused(chain, ko, group)
    for name in sorted(filter(sch.program.is_temporary, written(sch.get(group)))):
        if len(holding(sch.program, name)) == 1:
            sch.set_scope(name, "local")
    products = tuple(_product(chain, name, pads, made) for name in (*chain.products, chain.output))
    sch.bind(group, axis)
    ko, _ = sch.split(
        ko, [None, 1]
    )  # the inner loop holds all the work, so that every copy lands before it
    for product in products:
        sch.compute_at(product.right.name, ko, whole_tiles=True)
        if product.left:
            sch.compute_at(product.left.name, io, whole_tiles=True)
    return _Tiles(batch, io, ko, products)


def _copy_loops(sch: Schedule, operand: _Operand) -> list[LoopHandle]:
    indices = sch.get(operand.name).target.indices
    return [_loop_of(sch, operand.name, str(indices[at])) for at in operand.dimensions]


def _load(sch: Schedule, operand: _Operand, threads: int) -> None:
    """cp.async fills only what lies past the buffer's end, so a padded slice of its rows needs
    plain loads.
    """
    copy = partial(copy_together, sch, operand.name, _copy_loops(sch, operand), threads)
    if not (operand.is_aligned and succeeds(sch, partial(copy, is_async=True))):
        copy(is_async=False)


def _lay_out(sch: Schedule, operand: _Operand, gap: int = 0) -> None:
    """Swizzles a tile, or leaves a gap of some elements after each row, so that a column lies in
    all banks.
    """
    if not gap:
        return swizzle_in_panels(sch, operand.name, *operand.dimensions)
    sch.transform_layout(
        operand.name,
        lambda *i: tuple(
            i[at] for at in sorted(range(len(i)), key=operand.dimensions.__contains__)
        ),
    )
    sch.storage_align(operand.name, 0, -2, 2 * gap, gap)


def _tile_bytes(chain: Chain, depth: int) -> tuple[int, int]:
    """Of the 16-bit operands, for each query and for each key."""
    of_scores = sum(2 * rounded_up(_head(chain, name), depth) for name in chain.products)
    return of_scores, of_scores + 2 * rounded_up(_head(chain, chain.output), depth)


def _with_wgmma(chain: Chain, architecture: str) -> _Tiles:
    """A warpgroup for each 64 queries. One's softmax runs while the other's products do."""
    sch, axes, (per_query, per_key) = chain.sch, chain.axes[chain.leader], _tile_bytes(chain, PANEL)
    groups = sch.sample_categorical(
        [2, 1] if chain.extent(chain.leader, axes.query) > 64 else [1], name="warpgroups"
    )
    is_long = chain.extent(chain.leader, axes.key) > 64 and per_key <= 512
    keys = sch.sample_categorical([128, 64] if is_long else [64], name="wgmma_keys")
    room = (most_shared_bytes(architecture) - 2048 - groups * 64 * per_query) // (keys * per_key)
    stages = sch.sample_categorical(
        [min(max(room, 2), 3), *(one for one in (2, 4) if one <= room)], name="wgmma_stages"
    )
    tiles = _in_groups(chain, "warpgroup", groups, 64, keys, PANEL)
    for product in tiles.products:
        if not product.right.is_aligned:
            raise ScheduleError(f"TMA cannot load {product.right.name}")
        _lay_out(sch, product.right)
        copy_by_tma(sch, product.right.name, *_copy_loops(sch, product.right))
        if product.left:
            _lay_out(sch, product.left)
            _load(sch, product.left, groups * 128)
        i, j, k = (_loop_of(sch, product.name, axis) for axis in product.axes)
        width = next(one for one in (256, 128, 64) if sch.get(j).extent % one == 0)
        (jo, ji), (steps, depth) = sch.split(j, [None, width]), sch.split(k, [None, 16])
        sch.reorder(steps, jo, i, ji, depth)
        sch.unroll(steps)
        sch.tensorize(
            i, f"wgmma_{sch.get(product.right.name).target.dtype}_{width}_{product.order('r')}"
        )
    sch.pipeline(tiles.keys, stages)
    return tiles


def _with_mma(chain: Chain, architecture: str) -> _Tiles:
    """A warp with 32 queries uses each fragment of K and V twice."""
    sch, axes, (_, per_key) = chain.sch, chain.axes[chain.leader], _tile_bytes(chain, 16)
    queries, is_wide = chain.extent(chain.leader, axes.query), _head(chain, chain.output) > 128
    shapes = (
        [(4, 32), (8, 16), (4, 16)]
        if queries > 64 and not is_wide
        else [(min(-(-queries // 16), 4), 16)]
    )
    warps, rows = sch.sample_categorical(shapes, name="warps_and_rows")
    keys = sch.sample_categorical(
        [64, 32, 128], default=64 if per_key <= 256 else 32, name="mma_keys"
    )
    stages = sch.sample_categorical([2, 3], name="mma_stages")
    layout = sch.sample_categorical(
        ["gaps", "swizzled"], name="mma_layout"
    )  # a swizzle costs each ldmatrix 3 instructions
    tiles = _in_groups(chain, "warp", warps, rows, keys, 16)
    for product in tiles.products:
        loops = (sch.split(_loop_of(sch, product.name, axis), [None, 16]) for axis in product.axes)
        ((io, ii), (jo, ji), (steps, depth)), dtype = (
            loops,
            sch.get(product.right.name).target.dtype,
        )
        sch.reorder(steps, jo, io, ii, ji, depth)
        for operand, form, loop in ((product.left, "a", steps), (product.right, "b", jo)):
            if operand:
                fragments = operand._replace(
                    name=sch.cache_read(product.name, operand.name, "local").name
                )
                sch.compute_at(fragments.name, loop)
                (down, row), (across, _) = (
                    sch.split(one, [None, 16]) for one in _copy_loops(sch, fragments)
                )
                sch.reorder(down, across, row)
                sch.tensorize(
                    row,
                    f"ldmatrix_{dtype}_{form}" + "_trans" * (operand.axes[0] == product.axes[2]),
                )
                width = likely_extent(sch, _copy_loops(sch, operand)[-1])
                _lay_out(sch, operand, gap=8 * (layout == "gaps" or width % PANEL > 0))
                _load(sch, operand, warps * 32)
        sch.unroll(steps)
        sch.tensorize(ii, f"mma_{dtype}_{product.order('n')}")
    sch.pipeline(tiles.keys, stages)
    return tiles


def _with_a_thread_for_each_query(chain: Chain, architecture: str) -> _Tiles:
    """A query's scores and sums are in its thread's registers.

    All threads read the same elements of K and V at once.
    """
    sch, queries = chain.sch, chain.extent(chain.leader, chain.axes[chain.leader].query)
    threads = sch.sample_categorical([64, 128, 32] if queries > 32 else [32], name="threads")
    tiles = _in_groups(
        chain, "threadIdx.x", threads, 1, sch.sample_categorical([16, 8], name="thread_keys"), 1
    )
    for product in tiles.products:
        sch.reorder(*(_loop_of(sch, product.name, axis) for axis in product.axes[:0:-1]))
        for operand in filter(None, (product.left, product.right)):
            copy_together(sch, operand.name, _copy_loops(sch, operand), threads, is_async=False)
        if product.left:
            _lay_out(sch, product.left, gap=1)
    local = {name for name, buffer in sch.program.buffers.items() if buffer.scope == "local"}
    for name in blocks_in(sch.get(tiles.queries)):
        block = sch.get(name)
        indexing = variables(
            substitute([load for load in find(block, Load) if load.buffer in local], block.bindings)
        )
        for loop in _own_loops(sch, name):
            if loop.name in indexing:
                with sch.attempt():
                    sch.unroll(loop)
    return tiles


def _own_loops(sch: Schedule, name: str) -> list[LoopHandle]:
    return [loop for loop in sch.get_loops(name) if blocks_in(sch.get(loop)) == [name]]


def _with_threads_along_the_head(chain: Chain, architecture: str) -> _Tiles:
    """K and V are read once, where they are. This takes any shape, and suits a few queries."""
    sch, queries = chain.sch, chain.extent(chain.leader, chain.axes[chain.leader].query)
    batch, (io, ko), _ = chain.tiled(
        min(queries, FEW_ROWS), sch.sample_categorical([128, 64, 256], name="keys")
    )
    _fused(chain, ko, io)
    for name in blocks_in(sch.get(io)):
        block, parts = sch.get(name), []
        spatial = variables(substitute(block.target, block.bindings))
        for loop, axis, threads in zip(
            reversed(_own_loops(sch, name)), "xy", (32, 8), strict=False
        ):
            turns, own = sch.split(loop, [None, threads])
            parts.append((loop.name not in spatial, [turns, own], axis))
        parts.reverse()
        if parts:  # each thread reduces by itself for as long as it can
            sch.reorder(
                *(loop for _, loops, _ in sorted(parts, key=lambda part: part[0]) for loop in loops)
            )
        for _, (_, own), axis in parts:
            sch.bind(own, f"threadIdx.{axis}")
    return _Tiles(batch, io, ko)
