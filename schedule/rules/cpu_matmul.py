"""The rule for contractions on a CPU. docs/performance.md gives the reasons for its numbers."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tir.codegen.c.host import Host, host
from tir.expr import Expr, Load, Var
from tir.schedule.handles import BlockHandle, LoopHandle
from tir.schedule.rules.matmul import FEW_ROWS, Matmul
from tir.schedule.rules.steps import attempt, even_part, likely_extent, rounded_up, runs_along
from tir.tree import variables

WORK_PER_THREAD = 2**18  # multiply-adds; less does not repay waking a thread
FEW_COLUMNS = 256  # up to here, packing the left operand costs more than it saves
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
    sch, (rows, columns, depth), (_, n, k) = matmul.sch, matmul.extents, matmul.axes
    cpu, batch, right = host(), likely_extent(sch, *matmul.outer), matmul.roles.right_operands[0]
    threads = max(min(cpu.threads, batch * max(rows, 4) * columns * depth // WORK_PER_THREAD), 1)
    by_batch = batch % threads == 0 or batch >= 4 * threads
    job = _Job(matmul, matmul.extents, max(sch.get(matmul.block).target.dtype.bytes, 4), cpu, 1 if by_batch else threads)
    rule = _packed if rows > FEW_ROWS else _dot_products if runs_along(right, k) and not runs_along(right, n) else _streamed
    tasks = rule(job)
    for loop in (matmul.outer if by_batch else tasks) if threads > 1 else ():
        with attempt(sch):
            sch.parallel(loop)


def _register_tile(job: _Job) -> tuple[int, int]:
    """The rows and columns that do the padded work in the fewest cycles, with two multiply-adds and two loads in each."""
    rows, columns, _ = job.extents

    def cycles(tile: tuple[int, int]) -> float:
        height, vectors = tile
        step = max(height * vectors, height + vectors, 8) + (height + vectors) / 4  # 8 in flight hide the latency
        return rounded_up(rows, height) / height * math.ceil(columns / (vectors * job.lanes)) * step

    tiles = [(height, vectors) for height in range(1, 15) for vectors in (1, 2, 3, 4)]
    height, vectors = min((tile for tile in tiles if tile[0] * tile[1] + tile[1] + 2 <= job.cpu.vector_registers), key=cycles)
    return height, vectors * job.lanes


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
    return partial


def _streamed(job: _Job) -> list[LoopHandle]:
    """Few rows: the large operand is read once and in place, a few of its rows side by side."""
    sch, (i, j, k), (rows, columns, _) = job.matmul.sch, job.matmul.loops, job.extents
    height = even_part(rows, job.cpu.vector_registers // 2)
    width = job.lanes * max(min(8 // height, 4, columns // job.lanes), 1)
    span = even_part(columns, job.cpu.cache_bytes[1] // 4 // (rows * job.itemsize), width, job.threads)
    io, ii = sch.split(i, [None, height])
    no, jo, ji = sch.split(j, [None, span // width, width])
    ko, ki = sch.split(k, [None, 8])
    sch.reorder(*job.matmul.outer, no, ko, jo, io, *job.matmul.inner, ki, ii, ji)
    _accumulate_in_registers(job, ko, io if job.matmul.axes[0] else jo, ii, ji, None)
    sch.unroll(ki)
    return [no]


def _dot_products(job: _Job) -> list[LoopHandle]:
    """Few rows, and the large operand runs along k: so do the vectors."""
    sch, (i, j, k), rows = job.matmul.sch, job.matmul.loops, job.extents[0]
    height = even_part(rows, 4)
    io, ii = sch.split(i, [None, height])
    jo, ji = sch.split(j, [None, min((job.cpu.vector_registers - 1 - height) // height, 8)])
    sch.reorder(*job.matmul.outer, jo, io, *job.matmul.inner, k, ji, ii)
    sch.vectorize(k)
    sch.unroll(ji)
    sch.unroll(ii)
    return [jo]


def _packed(job: _Job) -> list[LoopHandle]:
    """The pad copies are the packing: the right operand as panels in the level-2 cache, the left as rows that stay in level 1."""
    sch, (i, j, k), (rows, columns, depth), (m, n, _) = job.matmul.sch, job.matmul.loops, job.extents, job.matmul.axes
    (l1, l2, _), (height, width) = job.cpu.cache_bytes, _register_tile(job)
    # Threads take turns at the tiles' rows and at the panels, which is even for any size. Each packs what it uses.
    grids = [(down, job.threads // down) for down in range(job.threads, 0, -1) if job.threads % down == 0]
    down, across = min(grids, key=lambda grid: rows / grid[0] + columns / grid[1])
    steps = likely_extent(sch, *job.matmul.inner)
    kc = even_part(depth, l1 * 3 // 64 // job.itemsize // steps)
    kc += 4 * (kc < depth and kc * job.itemsize % 256 == 0)  # packed rows this far apart would contend for the same cache sets
    nc = even_part(columns, l2 * 3 // 8 // (kc * steps * job.itemsize), width, across)
    mc = even_part(rows, MOST_ROWS * down, height * down)

    padded, crop = job.matmul.pad(height, width, 1)
    roles = job.matmul.current_roles()
    mo, io, *it, ii = sch.split(i, [None, mc // (height * down), *[down] * (down > 1), height])
    no, *jt, jo, ji = sch.split(j, [None, *[across] * (across > 1), nc // width, width])
    ko, ki = sch.split(k, [None, kc])
    sch.reorder(*job.matmul.outer, *it, *jt, mo, ko, no, io, jo, *job.matmul.inner, ki, ii, ji)
    partial = _accumulate_in_registers(job, ko, jo, ii, ji, crop)
    if rows * columns * job.itemsize > l2 // 2:
        sch.prefetch(jo, sch.get(job.matmul.block).target.buffer, 0)

    def packed_at(load: Load, loop: LoopHandle) -> tuple[str, list[LoopHandle]]:
        copy = load.buffer if load.buffer in padded else sch.cache_read(partial, load.buffer, "local").name
        sch.compute_at(copy, loop, preserve_unit_loops=True)
        return copy, sch.get_loops(copy)[-len(load.indices) :]

    for load, original in zip(roles.right_operands, job.matmul.roles.right_operands, strict=False):
        with attempt(sch):
            copy, own = packed_at(load, no)
            at = next(at for at, index in enumerate(load.indices) if n in variables(index))
            panel, lanes = sch.split(own[at], [None, width])
            sch.reorder(*own[at + 1 :], lanes)
            sch.vectorize(lanes)
            if load.indices[at] == Var(n):
                sch.transform_layout(copy, _panels(at, width))
            if depth * columns * job.itemsize > l2 and len(own) > 1:
                sch.prefetch(*((own[-2], original.buffer, 8) if at == len(own) - 1 else (panel, original.buffer, 1)))
    for load in roles.left_operands:
        with attempt(sch):
            if columns // across <= FEW_COLUMNS and runs_along(load, job.matmul.axes[2]):
                if load.buffer in padded:
                    sch.compute_inline(load.buffer)
                continue
            copy, own = packed_at(load, ko)
            sch.vectorize(own[-1])
            if Var(m or "") in load.indices and (down > 1 or load.indices[-1] == Var(m or "")):
                sch.transform_layout(copy, _own_rows(load.indices.index(Var(m or "")), height, down))
    return [*it, *jt]


def _panels(at: int, width: int) -> Callable[..., tuple[Expr, ...]]:
    return lambda *i: (i[at] // width, *i[:at], *i[at + 1 :], i[at] % width)


def _own_rows(at: int, height: int, threads: int) -> Callable[..., tuple[Expr, ...]]:
    """The tiles of one thread, side by side."""
    return lambda *i: (i[at] // height % threads, i[at] // (height * threads), *i[:at], i[at] % height, *i[at + 1 :])
