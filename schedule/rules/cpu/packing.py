"""Contractions on a CPU that are large enough to repay packing their operands."""

import functools
from typing import NamedTuple

from tir.ir.expr import Expr, Load, Var
from tir.ir.stmt import Block
from tir.ir.traversal import find, variables
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.cpu.tiles import (
    Job,
    accumulate_in_registers,
    has_narrow_edge,
    register_tile,
)
from tir.schedule.rules.steps import accesses, even_part, inner_loops, likely_extent, runs_along
from tir.schedule.schedule import Schedule

FEW_COLUMNS = 256  # up to here, packing the left operand costs more than it saves
FEW_TERMS = 32  # up to here, storing a result costs more than computing it
MOST_ROWS = 1024  # that a thread packs at once


def _is_computed_elementwise(sch: Schedule, buffer: str) -> bool:
    return sch.program.is_temporary(buffer) and not any(
        one.reducer for one in find(sch.program.body, Block) if one.target.buffer == buffer
    )


def _fuse_prologue(sch: Schedule, buffer: str, copy: str) -> None:
    """An operand that only the packing reads is computed there."""
    for producer in sch.get_producers(copy):
        if sch.get(producer).target.buffer == buffer and [
            one.name for one in sch.get_consumers(producer)
        ] == [copy]:
            with sch.attempt():
                sch.compute_inline(producer)


class _Cut(NamedTuple):
    """The loops of one dimension: those over the threads, over blocks that fit a cache, inside a
    block, and inside a tile.
    """

    threads: list[LoopHandle]
    outer: list[LoopHandle]
    inner: list[LoopHandle]
    tile: LoopHandle


def _cut(job: Job, role: int, most: int, tile: int, threads: int) -> _Cut:
    """A block has about `most` iterations.

    Threads take turns at tiles of i or blocks of j, which is even at any size.
    """
    sch, loop, (others, reserved) = (
        job.matmul.sch,
        job.matmul.loops[role],
        _by_contiguity(job, role),
    )
    extent, turns, shared = likely_extent(sch, loop), [threads] * (threads > 1), []
    if others and turns:
        first, rest = sch.split(
            others[0], [None, even_part(likely_extent(sch, others[0]), 2**30, groups=threads)]
        )
        shared, others, turns, threads = [first], [rest, *others[1:]], [], 1
    if role == 0:
        size = even_part(extent, most // reserved * threads, tile * threads) // threads
        blocks, tiles, *own, last = sch.split(loop, [None, size // tile, *turns, tile])
    else:
        size = even_part(extent, most // reserved, tile, threads)
        blocks, *own, tiles, last = sch.split(loop, [None, *turns, size // tile, tile])
    outer, inner = _filled(sch, others, max(most // size, reserved))
    return _Cut(shared + own, [*outer, blocks], [*inner, tiles], last)


def _by_contiguity(job: Job, role: int) -> tuple[list[LoopHandle], int]:
    """A role's other loops, with one that an operand runs along last, and how much of that a block
    needs to use whole lines.
    """
    sch, others = job.matmul.sch, job.matmul.others[role]
    sources = accesses(sch.get(job.matmul.block))[1:]
    along = [loop for loop in others if any(runs_along(load, loop.name) for load in sources)][-1:]
    return [*(loop for loop in others if loop not in along), *along], min(
        likely_extent(sch, *along), 64 // job.itemsize
    )


def _filled(
    sch: Schedule, loops: list[LoopHandle], room: int
) -> tuple[list[LoopHandle], list[LoopHandle]]:
    """The loops outside a block, and the last ones, which fit into it `room` iterations in all."""
    for at in reversed(range(len(loops))):
        if (extent := likely_extent(sch, loops[at])) > room:
            parts = (
                sch.split(loops[at], [None, even_part(extent, room)]) if room > 1 else [loops[at]]
            )
            return [*loops[:at], parts[0]], [*parts[1:], *loops[at + 1 :]]
        room //= extent
    return [], loops


def packed(job: Job) -> list[LoopHandle]:
    """The pad copies are the packing: the right operand as panels in the level-2 cache, the left as
    rows that stay in level 1.
    """
    matmul, (l1, l2, _), (height, width) = job.matmul, job.cpu.cache_bytes, register_tile(job)
    sch, k, (rows, columns, depth) = matmul.sch, matmul.loops[2], matmul.totals
    grids = [
        (down, job.threads // down) for down in range(job.threads, 0, -1) if job.threads % down == 0
    ]
    down, across = min(
        grids, key=lambda grid: rows / grid[0] + columns / grid[1]
    )  # each thread packs what it uses
    if len(grids) > 1:
        down, across = matmul.choose("thread_grid", grids, (down, across))
    most = l1 * 3 // 64 // job.itemsize
    most *= (
        2 if matmul.others[2] and depth <= 2 * most else 1
    )  # short axes have no even parts, so one part is better
    terms, _ = _by_contiguity(job, 2)
    depths = {even_part(job.extents[2], most * thirds // 3) for thirds in (1, 2, 3, 4, 6, 9)}
    kc = matmul.choose("k_block", sorted(depths), even_part(job.extents[2], most))
    kc += 4 * (
        kc < job.extents[2] and kc * job.itemsize % 256 == 0
    )  # rows this far apart would contend for the same cache sets

    is_narrow = has_narrow_edge(job, width)
    padded, crop = matmul.pad(height, job.lanes if is_narrow else width, 1)
    roles = matmul.current_roles()
    k_outer, k_inner = _filled(sch, terms, most // kc)
    ko, ki = sch.split(k, [None, kc])
    # The loops over blocks of k become one, which is affine only if no extent but the first is
    # symbolic.
    symbolic = [loop for loop in (ko, *k_outer) if not isinstance(sch.get(loop).extent, int)]
    k_outer, k_inner = (
        [*symbolic[:1], *(loop for loop in (*k_outer, ko) if loop not in symbolic)],
        [*symbolic[1:], *k_inner],
    )
    block_depth = kc * likely_extent(sch, *k_inner)
    heights = [size for size in (64, 128, 256, 512, 2048) if size < rows]
    m = _cut(
        job, 0, matmul.choose("row_block", sorted([*heights, MOST_ROWS]), MOST_ROWS), height, down
    )
    eighths = matmul.choose(
        "l2_eighths", [1, 2, 3, 4, 6], 3
    )  # of that cache, for a block of the right operand
    n = _cut(job, 1, l2 * eighths // 8 // (block_depth * job.itemsize), width, across)
    outside = [*matmul.batch, *m.threads, *n.threads, *m.outer, *k_outer, *n.outer]
    tiles = [*m.inner, *n.inner]
    if depth <= FEW_TERMS:  # the stores set the pace, so they go in order
        place = {
            name: at
            for at, index in enumerate(accesses(sch.get(matmul.block))[0].indices)
            for name in variables(index)
        }
        tiles.sort(key=lambda loop: place[loop.name])
    sch.reorder(*outside, *tiles, *k_inner, ki, m.tile, n.tile)
    ko = functools.reduce(sch.fuse, k_outer)
    partial = accumulate_in_registers(job, ko, tiles[-1], m.tile, n.tile, crop)
    if matmul.choose(
        "prefetch_result",
        [False, True],
        rows * columns * job.itemsize > l2 // 2 and depth > FEW_TERMS,
    ):
        sch.prefetch(tiles[-1], sch.get(matmul.block).target.buffer, 0)

    def packed_at(load: Load, original: Load, loop: LoopHandle) -> tuple[str, list[LoopHandle]]:
        copy = (
            load.buffer
            if load.buffer in padded
            else sch.cache_read(partial, load.buffer, "local").name
        )
        _fuse_prologue(sch, original.buffer, copy)
        sch.compute_at(copy, loop, preserve_unit_loops=True)
        return copy, inner_loops(sch, copy, len(load.indices))

    for load, original in zip(roles.right_operands, matmul.roles.right_operands, strict=False):
        with sch.attempt():
            is_ready = load.buffer not in padded and runs_along(load, matmul.axes[1])
            if is_ready and not matmul.choose("pack_right", [False, True], True):
                continue
            copy, own = packed_at(load, original, n.outer[-1])
            panel = _as_panels(job, copy, own, load, matmul.axes[1], width, 1)
            is_plain = len(own) == 2 and original.buffer in sch.program.buffers
            if is_plain and matmul.choose(
                "prefetch_right", [False, True], depth * columns * job.itemsize > l2
            ):
                sch.prefetch(
                    *(
                        (own[0], original.buffer, 8)
                        if runs_along(load, matmul.axes[1])
                        else (panel, original.buffer, 1)
                    )
                )
    for load, original in zip(roles.left_operands, matmul.roles.left_operands, strict=False):
        with sch.attempt():
            is_ready = (
                runs_along(load, matmul.axes[2])
                and not k_inner
                and not _is_computed_elementwise(sch, original.buffer)
            )
            if is_ready and not matmul.choose(
                "pack_left", [False, True], columns // across > FEW_COLUMNS
            ):
                if load.buffer in padded:
                    sch.compute_inline(load.buffer)
                continue
            copy, own = packed_at(load, original, ko)
            _as_panels(
                job,
                copy,
                own,
                load,
                matmul.axes[0] or "",
                height,
                1 if matmul.others[0] else down,
                as_rows=True,
            )
    if is_narrow:
        sch.unroll(n.inner[-1])
    return [*m.threads, *n.threads]


def _as_panels(
    job: Job,
    copy: str,
    loops: list[LoopHandle],
    load: Load,
    axis: str,
    size: int,
    threads: int,
    as_rows: bool = False,
) -> LoopHandle:
    """Lays a copy out in the order in which tiles of `size` along `axis` read it, each thread's
    side by side.

    With `as_rows`, a source that runs along k keeps doing so. Gives the loop over the panels.
    """
    sch, roles, k = job.matmul.sch, job.matmul.roles, Var(job.matmul.axes[2])
    if (
        Var(axis) not in load.indices
    ):  # a convolution's window: the tiles overlap, so it stays as it is
        sch.vectorize(loops[-1])
        return loops[-1]
    at, keeps_rows = load.indices.index(Var(axis)), as_rows and load.indices[-1] == k
    terms = sorted(
        (n for n, one in enumerate(load.indices) if variables(one) & set(roles.contracting)),
        key=lambda n: load.indices[n] == k,
    )
    rest = [n for n in range(len(loops)) if n != at and n not in terms]

    def layout(*i: Expr) -> tuple[Expr, ...]:
        panel = (
            (i[at] // size % threads, i[at] // (size * threads))
            if threads > 1
            else (i[at] // size,)
        )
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
