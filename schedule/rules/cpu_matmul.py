"""The rule for contractions on a CPU. docs/performance.md gives the reasons for its numbers."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from tir.codegen.c.host import Host, host
from tir.expr import Expr, Load, Var
from tir.schedule.handles import BlockHandle, LoopHandle
from tir.schedule.rules.matmul import FEW_ROWS, Matmul
from tir.schedule.rules.steps import (
    accesses,
    attempt,
    blocks_in,
    even_part,
    inner_loops,
    isolate,
    likely_extent,
    rounded_up,
    runs_along,
    untouched_nests,
)
from tir.schedule.schedule import Schedule
from tir.stmt import Block
from tir.tree import find, reads, variables

WORK_PER_THREAD = 2**18  # multiply-adds; less does not repay waking a thread
FEW_COLUMNS = 256  # up to here, packing the left operand costs more than it saves
FEW_TERMS = 32
TINY = 24  # rows and columns, up to which every tile is written out
MOST_ROWS = 1024  # that a thread packs at once


@dataclass(frozen=True)
class _Job:
    matmul: Matmul
    extents: tuple[int, int, int]
    itemsize: int
    cpu: Host
    threads: int  # for one matmul of the batch

    @property
    def lanes(self) -> int:
        return self.cpu.vector_bytes // self.itemsize


def schedule(matmul: Matmul) -> None:
    """Tiles a contraction for the registers, the caches and the threads."""
    sch, (rows, columns, depth), (_, n, k) = matmul.sch, matmul.totals, matmul.axes
    cpu, right = host(), matmul.roles.right_operands[0]
    work = likely_extent(sch, *matmul.batch) * max(rows, 4) * columns * depth
    threads = max(min(cpu.threads, work // WORK_PER_THREAD), 1)
    is_fixed = all(isinstance(sch.get(loop).extent, int) for loop in matmul.loops)
    if is_fixed and max(rows, columns) <= TINY and depth <= 4 * TINY and runs_along(right, n):
        rule = _tiny
    else:
        rule = _packed if rows > FEW_ROWS else _dot_products if runs_along(right, k) and not runs_along(right, n) else _streamed
    shared = matmul.batch if rule is _packed else matmul.outer
    by_batch = (batch := likely_extent(sch, *shared)) % threads == 0 or batch >= 4 * threads
    tasks = rule(_Job(matmul, matmul.extents, max(sch.get(matmul.block).target.dtype.bytes, 4), cpu, 1 if by_batch else threads))
    for loop in (shared if by_batch else tasks) if threads > 1 else ():
        with attempt(sch):
            sch.parallel(loop)


def _register_tile(job: _Job) -> tuple[int, int]:
    """The rows and columns that do the padded work in the fewest cycles, with two multiply-adds and two loads in each."""
    rows, columns, _ = job.extents

    def cycles(tile: tuple[int, int]) -> float:
        height, vectors = tile
        whole, rest = divmod(math.ceil(columns / job.lanes), vectors)
        widths = [vectors] * whole + [rest if _has_narrow_edge(job, vectors * job.lanes) else vectors] * bool(rest)
        steps = (
            max(height * width, 1.3 * (height + width), 11) + (height + width) / 4 for width in widths
        )  # fewer stall on the latency
        return rounded_up(rows, height) / height * sum(steps)

    tiles = [(height, vectors) for height in range(1, 15) for vectors in (1, 2, 3, 4)]
    height, vectors = min((tile for tile in tiles if tile[0] * tile[1] + tile[1] + 2 <= job.cpu.vector_registers), key=cycles)
    return height, vectors * job.lanes


def _has_narrow_edge(job: _Job, width: int) -> bool:
    """Whether a row is so few tiles that they are written out, and the last can have fewer vectors."""
    columns = job.matmul.sch.get(job.matmul.loops[1]).extent
    return isinstance(columns, int) and width < rounded_up(columns, job.lanes) < rounded_up(columns, width) <= 4 * width


def _accumulate_in_registers(
    job: _Job, ko: LoopHandle, tile: LoopHandle, ii: LoopHandle, ji: LoopHandle, crop: str | None
) -> BlockHandle:
    """Each iteration of `tile` sums its part of k in registers, and adds that to the result in place."""
    sch = job.matmul.sch
    partial: BlockHandle = sch.rfactor(ko, 0)
    if crop:
        sch.reverse_compute_inline(crop)
    sch.reverse_compute_at(job.matmul.block, tile, preserve_unit_loops=True)
    loops = sch.get_loops(job.matmul.block)
    own = loops[loops.index(tile) + 1 :]
    by_axis = dict(zip(sch.get(job.matmul.block).bindings, own, strict=False))
    rows, columns = by_axis.get(job.matmul.axes[0] or ""), by_axis[job.matmul.axes[1]]
    inner = [loop for loop in (rows, columns) if loop]
    sch.reorder(*(loop for loop in own if loop not in inner), *inner)
    for row, column in ((ii, ji), (rows, columns)):
        if row:
            sch.unroll(row)
        sch.vectorize(column)
    with attempt(sch):
        _fuse_epilogue(sch, job.matmul.block, tile)
    return partial


def _fuse_epilogue(sch: Schedule, block: str, tile: LoopHandle) -> None:
    """An elementwise consumer takes each tile as soon as it is finished."""
    consumers, result = [sch.get(one) for one in sch.get_consumers(block)], sch.get(block).target.buffer
    if len(consumers) != 1 or consumers[0].reducer or consumers[0].name not in blocks_in(untouched_nests(sch)):
        return
    name, (load, *others) = consumers[0].name, {load for load in reads(consumers[0]) if load.buffer == result}
    if (
        not others
        and load.indices[-1:] == tuple(map(Var, consumers[0].bindings))[-1:]
        and set(load.indices) == set(map(Var, consumers[0].bindings))
    ):
        isolate(sch, name)
        sch.reverse_compute_at(name, tile, preserve_unit_loops=True)
        sch.vectorize(sch.get_loops(name)[-1])


def _is_computed_elementwise(sch: Schedule, buffer: str) -> bool:
    return sch.program.is_temporary(buffer) and not any(
        one.reducer for one in find(sch.program.body, Block) if one.target.buffer == buffer
    )


def _fuse_prologue(sch: Schedule, buffer: str, copy: str) -> None:
    """An operand that only the packing reads is computed there."""
    for producer in sch.get_producers(copy):
        if sch.get(producer).target.buffer == buffer and [one.name for one in sch.get_consumers(producer)] == [copy]:
            with attempt(sch):
                sch.compute_inline(producer)


def _tiny(job: _Job) -> list[LoopHandle]:
    """All fits in the level-1 cache, so nothing is packed. With the tiles written out, each edge has just the code it needs."""
    sch, (i, j, k), (rows, columns, _) = job.matmul.sch, job.matmul.loops, job.extents
    vectors = math.ceil(even_part(columns, 3 * job.lanes, job.lanes) / job.lanes)
    height, width = even_part(rows, (job.cpu.vector_registers - 2) // vectors - 1), vectors * job.lanes
    padded, crop = job.matmul.pad(1, job.lanes, 1)
    for copy in sorted(padded):
        sch.compute_inline(copy)
    (io, ii), (jo, ji) = sch.split(i, [None, height]), sch.split(j, [None, width])
    ko, ki = sch.split(k, [1, None])
    sch.reorder(*job.matmul.outer, ko, io, jo, *job.matmul.others[2], ki, ii, ji)
    _accumulate_in_registers(job, ko, jo, ii, ji, crop)
    sch.unroll(io)
    sch.unroll(jo)
    return []


def _streamed(job: _Job) -> list[LoopHandle]:
    """Few rows: the large operand is read once and in place, a few of its rows side by side."""
    sch, (i, j, k), (rows, columns, _) = job.matmul.sch, job.matmul.loops, job.extents
    height = even_part(rows, job.cpu.vector_registers // 2)
    width = job.lanes * max(min(8 // height, 4, columns // job.lanes), 1)
    span = even_part(columns, job.cpu.cache_bytes[1] // 4 // (rows * job.itemsize), width, job.threads)
    io, ii = sch.split(i, [None, height])
    no, jo, ji = sch.split(j, [None, span // width, width])
    ko, ki = sch.split(k, [None, 8])
    sch.reorder(*job.matmul.outer, no, ko, jo, io, *job.matmul.others[2], ki, ii, ji)
    _accumulate_in_registers(job, ko, io if job.matmul.axes[0] else jo, ii, ji, None)
    sch.unroll(ki)
    return [no]


def _dot_products(job: _Job) -> list[LoopHandle]:
    """Few rows, and the large operand runs along k: so do the vectors."""
    sch, (i, j, k), rows = job.matmul.sch, job.matmul.loops, job.extents[0]
    height = even_part(rows, 4)
    io, ii = sch.split(i, [None, height])
    jo, ji = sch.split(j, [None, min((job.cpu.vector_registers - 1 - height) // height, 8)])
    sch.reorder(*job.matmul.outer, jo, io, *job.matmul.others[2], k, ji, ii)
    sch.vectorize(k)
    sch.unroll(ji)
    sch.unroll(ii)
    return [jo]


class _Cut(NamedTuple):
    """The loops of one dimension: those over the threads, over blocks that fit a cache, inside a block, and inside a tile."""

    threads: list[LoopHandle]
    outer: list[LoopHandle]
    inner: list[LoopHandle]
    tile: LoopHandle


def _cut(job: _Job, role: int, most: int, tile: int, threads: int) -> _Cut:
    """A block has about `most` iterations. Threads take turns at tiles of i or blocks of j, which is even at any size."""
    sch, loop, (others, reserved) = job.matmul.sch, job.matmul.loops[role], _by_contiguity(job, role)
    extent, turns, shared = likely_extent(sch, loop), [threads] * (threads > 1), []
    if others and turns:
        first, rest = sch.split(others[0], [None, even_part(likely_extent(sch, others[0]), 2**30, groups=threads)])
        shared, others, turns, threads = [first], [rest, *others[1:]], [], 1
    if role == 0:
        size = even_part(extent, most // reserved * threads, tile * threads) // threads
        blocks, tiles, *own, last = sch.split(loop, [None, size // tile, *turns, tile])
    else:
        size = even_part(extent, most // reserved, tile, threads)
        blocks, *own, tiles, last = sch.split(loop, [None, *turns, size // tile, tile])
    outer, inner = _filled(sch, others, max(most // size, reserved))
    return _Cut(shared + own, [*outer, blocks], [*inner, tiles], last)


def _by_contiguity(job: _Job, role: int) -> tuple[list[LoopHandle], int]:
    """A role's other loops, with one that an operand runs along last, and how much of that a block needs to use whole lines."""
    sch, others = job.matmul.sch, job.matmul.others[role]
    sources = accesses(sch.get(job.matmul.block))[1:]
    along = [loop for loop in others if any(runs_along(load, loop.name) for load in sources)][-1:]
    return [*(loop for loop in others if loop not in along), *along], min(likely_extent(sch, *along), 64 // job.itemsize)


def _filled(sch: Schedule, loops: list[LoopHandle], room: int) -> tuple[list[LoopHandle], list[LoopHandle]]:
    """The loops outside a block, and the last ones, which fit into it `room` iterations in all."""
    for at in reversed(range(len(loops))):
        if (extent := likely_extent(sch, loops[at])) > room:
            parts = sch.split(loops[at], [None, even_part(extent, room)]) if room > 1 else [loops[at]]
            return [*loops[:at], parts[0]], [*parts[1:], *loops[at + 1 :]]
        room //= extent
    return [], loops


def _packed(job: _Job) -> list[LoopHandle]:
    """The pad copies are the packing: the right operand as panels in the level-2 cache, the left as rows that stay in level 1."""
    matmul, (l1, l2, _), (height, width) = job.matmul, job.cpu.cache_bytes, _register_tile(job)
    sch, k, (rows, columns, depth) = matmul.sch, matmul.loops[2], matmul.totals
    grids = [(down, job.threads // down) for down in range(job.threads, 0, -1) if job.threads % down == 0]
    down, across = min(grids, key=lambda grid: rows / grid[0] + columns / grid[1])  # each thread packs what it uses
    most = l1 * 3 // 64 // job.itemsize
    most *= 2 if matmul.others[2] and depth <= 2 * most else 1  # short axes have no even parts, so one part is better
    terms, _ = _by_contiguity(job, 2)
    kc = even_part(job.extents[2], most)
    kc += 4 * (kc < job.extents[2] and kc * job.itemsize % 256 == 0)  # rows this far apart would contend for the same cache sets

    is_narrow = _has_narrow_edge(job, width)
    padded, crop = matmul.pad(height, job.lanes if is_narrow else width, 1)
    roles = matmul.current_roles()
    k_outer, k_inner = _filled(sch, terms, most // kc)
    ko, ki = sch.split(k, [None, kc])
    # The loops over blocks of k become one, which is affine only if no extent but the first is symbolic.
    symbolic = [loop for loop in (ko, *k_outer) if not isinstance(sch.get(loop).extent, int)]
    k_outer, k_inner = [*symbolic[:1], *(loop for loop in (*k_outer, ko) if loop not in symbolic)], [*symbolic[1:], *k_inner]
    block_depth = kc * likely_extent(sch, *k_inner)
    m = _cut(job, 0, MOST_ROWS, height, down)
    n = _cut(job, 1, l2 * 3 // 8 // (block_depth * job.itemsize), width, across)
    outside = [*matmul.batch, *m.threads, *n.threads, *m.outer, *k_outer, *n.outer]
    tiles = [*m.inner, *n.inner]
    if depth <= FEW_TERMS:  # the stores set the pace, so they go in order
        place = {name: at for at, index in enumerate(accesses(sch.get(matmul.block))[0].indices) for name in variables(index)}
        tiles.sort(key=lambda loop: place[loop.name])
    sch.reorder(*outside, *tiles, *k_inner, ki, m.tile, n.tile)
    ko = functools.reduce(sch.fuse, k_outer)
    partial = _accumulate_in_registers(job, ko, tiles[-1], m.tile, n.tile, crop)
    if rows * columns * job.itemsize > l2 // 2 and depth > FEW_TERMS:
        sch.prefetch(tiles[-1], sch.get(matmul.block).target.buffer, 0)

    def packed_at(load: Load, original: Load, loop: LoopHandle) -> tuple[str, list[LoopHandle]]:
        copy = load.buffer if load.buffer in padded else sch.cache_read(partial, load.buffer, "local").name
        _fuse_prologue(sch, original.buffer, copy)
        sch.compute_at(copy, loop, preserve_unit_loops=True)
        return copy, inner_loops(sch, copy, len(load.indices))

    for load, original in zip(roles.right_operands, matmul.roles.right_operands, strict=False):
        with attempt(sch):
            copy, own = packed_at(load, original, n.outer[-1])
            panel = _as_panels(job, copy, own, load, matmul.axes[1], width, 1)
            if depth * columns * job.itemsize > l2 and len(own) == 2 and original.buffer in sch.program.buffers:
                sch.prefetch(*((own[0], original.buffer, 8) if runs_along(load, matmul.axes[1]) else (panel, original.buffer, 1)))
    for load, original in zip(roles.left_operands, matmul.roles.left_operands, strict=False):
        with attempt(sch):
            is_ready = runs_along(load, matmul.axes[2]) and not k_inner and not _is_computed_elementwise(sch, original.buffer)
            if columns // across <= FEW_COLUMNS and is_ready:
                if load.buffer in padded:
                    sch.compute_inline(load.buffer)
                continue
            copy, own = packed_at(load, original, ko)
            _as_panels(job, copy, own, load, matmul.axes[0] or "", height, 1 if matmul.others[0] else down, as_rows=True)
    if is_narrow:
        sch.unroll(n.inner[-1])
    return [*m.threads, *n.threads]


def _as_panels(
    job: _Job, copy: str, loops: list[LoopHandle], load: Load, axis: str, size: int, threads: int, as_rows: bool = False
) -> LoopHandle:
    """Lays a copy out in the order in which tiles of `size` along `axis` read it, each thread's side by side.

    With `as_rows`, a source that runs along k keeps doing so. Gives the loop over the panels.
    """
    sch, roles, k = job.matmul.sch, job.matmul.roles, Var(job.matmul.axes[2])
    if Var(axis) not in load.indices:  # a convolution's window: the tiles overlap, so it stays as it is
        sch.vectorize(loops[-1])
        return loops[-1]
    at, keeps_rows = load.indices.index(Var(axis)), as_rows and load.indices[-1] == k
    terms = sorted(
        (n for n, one in enumerate(load.indices) if variables(one) & set(roles.contracting)), key=lambda n: load.indices[n] == k
    )
    rest = [n for n in range(len(loops)) if n != at and n not in terms]

    def layout(*i: Expr) -> tuple[Expr, ...]:
        panel = (i[at] // size % threads, i[at] // (size * threads)) if threads > 1 else (i[at] // size,)
        inside = [i[n] for n in terms]
        inside.insert(len(inside) - keeps_rows, i[at] % size)
        return *(i[n] for n in rest), *panel, *inside

    if not keeps_rows or threads > 1 or len(loops) > 2:
        sch.transform_layout(copy, layout)
    if keeps_rows:
        sch.vectorize(loops[-1])
        return loops[at]
    panels: list[LoopHandle] = sch.split(loops[at], [None, size])
    if loops[at + 1 :]:
        sch.reorder(*loops[at + 1 :], panels[1])
    sch.vectorize(panels[1])
    return panels[0]
