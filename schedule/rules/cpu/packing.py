"""Contractions on a CPU that are large enough to repay packing their operands.

The result is cut into cache tiles, and those into register tiles. The copies that pad the operands
are the packing: the right one as panels in the level-2 cache, the left as rows in level 1.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from tir.analysis.fills import writers
from tir.analysis.frozen import depends_only_on
from tir.ir.expr import Expr, Load, Var
from tir.ir.traversal import variables
from tir.schedule.estimates import lane_bytes
from tir.schedule.handles import BlockHandle, LoopHandle
from tir.schedule.rules.cpu.tiles import (
    accumulate_in_registers,
    has_narrow_edge,
    lanes_of,
    prefetch_results,
    register_tile,
)
from tir.schedule.rules.matmul import Dimension, Matmul
from tir.schedule.rules.nests import inner_loops, is_fixed, likely_extent
from tir.schedule.rules.tile_sizes import even_part, tile_count
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses, runs_along

FEW_COLUMNS = 256  # up to here, packing the left operand costs more than it saves
FEW_TERMS = 32  # up to here, storing a result costs more than computing it
MOST_ROWS = 1024  # that a thread packs at once
TRANSPOSED_ROWS = 8
LINE_BYTES = 64  # of a cache
CONFLICTING_PITCH = 256  # rows that lie a multiple of these bytes apart contend for cache sets


class _Cut(NamedTuple):
    """The loops that i or j is cut into."""

    threads: list[LoopHandle]
    outer: list[LoopHandle]  # over the cache tiles
    inner: list[LoopHandle]  # over the register tiles in one
    tile: LoopHandle  # inside a register tile


def packed(matmul: Matmul, threads: int) -> list[LoopHandle]:
    sch, item_bytes = matmul.sch, lane_bytes(matmul.dtype)
    level_2 = matmul.target.cache_bytes[1]
    height, width = register_tile(matmul)
    threads_down, threads_across = _thread_grid(matmul, threads)
    other_terms, _ = _by_contiguity(matmul, matmul.k)
    panel_bytes = level_2 * matmul.choose("l2_eighths", [1, 2, 3, 4, 6], 3) // 8
    most_terms = _most_terms(matmul, panel_bytes // (width * item_bytes))
    k_size = _k_size(matmul, most_terms)
    is_narrow = has_narrow_edge(matmul, width)
    pads, crop = matmul.pad(height, lanes_of(matmul) if is_narrow else width, 1)
    roles = matmul.current_roles()

    k_outer, k_inner, ki = _cut_terms(matmul, other_terms, k_size, most_terms)
    heights = [size for size in (64, 128, 256, 512, 2048) if size < matmul.i.total]
    most_rows = matmul.choose("row_block", sorted([*heights, MOST_ROWS]), MOST_ROWS)
    rows = _cut(matmul, matmul.i, most_rows, height, threads_down)
    column_bytes = k_size * likely_extent(sch, *k_inner) * item_bytes
    columns = _cut(matmul, matmul.j, panel_bytes // column_bytes, width, threads_across)

    shared = [*rows.threads, *columns.threads]
    cache_tiles = [*rows.outer, *k_outer, *columns.outer]
    tiles = _tile_order(matmul, [*rows.inner, *columns.inner])
    sch.reorder(*matmul.batch, *shared, *cache_tiles, *tiles, *k_inner, ki, rows.tile, columns.tile)
    ko = functools.reduce(sch.fuse, k_outer)
    product = accumulate_in_registers(matmul, ko, tiles[-1], rows.tile, columns.tile, crop)
    prefetch_results(matmul, tiles[-1], may_pay=matmul.k.total > FEW_TERMS)

    for load, original in zip(roles.right_operands, matmul.roles.right_operands, strict=False):
        operand = Operand(matmul, product, load, original.buffer, load.buffer in pads)
        with sch.attempt("right operand"):
            _pack_right(operand, columns.outer[-1], width)
    for load, original in zip(roles.left_operands, matmul.roles.left_operands, strict=False):
        operand = Operand(matmul, product, load, original.buffer, load.buffer in pads)
        with sch.attempt("left operand"):
            if k_inner or operand.is_frozen or _repays_packing_left(operand, threads_across):
                _pack_left(operand, ko, height, 1 if matmul.i.others else threads_down)
            elif operand.is_padded:
                sch.compute_inline(load.buffer)
    if is_narrow:
        sch.unroll(columns.inner[-1])
    return shared


def _thread_grid(matmul: Matmul, threads: int) -> tuple[int, int]:
    """How many threads share the rows, and how many the columns."""

    def packing_per_thread(grid: tuple[int, int]) -> float:
        return matmul.i.total / grid[0] + matmul.j.total / grid[1]

    grids = [(down, threads // down) for down in range(threads, 0, -1) if threads % down == 0]
    best = min(grids, key=packing_per_thread)
    return matmul.choose("thread_grid", grids, best) if len(grids) > 1 else best


def _most_terms(matmul: Matmul, panel_rows: int) -> int:
    """In a cache tile, so that a register tile's rows of the left operand stay in level 1.

    A panel has room for so many rows of a register tile's width. To use whole cache lines, it may
    need several of those for each term.
    """
    most = matmul.target.cache_bytes[0] * 3 // 64 // lane_bytes(matmul.dtype)
    if matmul.k.others and not matmul.i.others and matmul.k.total <= 2 * most:
        most *= 2  # short axes have no even parts, so one part is better
    _, line = _by_contiguity(matmul, matmul.j)
    return most if line == 1 else max(min(most, panel_rows // line), 1)


def _k_size(matmul: Matmul, most: int) -> int:
    """The iterations of k in a cache tile."""
    depth = matmul.k.extent
    sizes = {even_part(depth, most * thirds // 3) for thirds in (1, 2, 3, 4, 6, 9)}
    size = matmul.choose("k_block", sorted(sizes), even_part(depth, most))
    if size < depth and size * lane_bytes(matmul.dtype) % CONFLICTING_PITCH == 0:
        return size + 4
    return size


def _cut_terms(
    matmul: Matmul, others: list[LoopHandle], size: int, most: int
) -> tuple[list[LoopHandle], list[LoopHandle], LoopHandle]:
    """The reduction's loops: those over the cache tiles, those inside one, and k's inner part."""
    sch = matmul.sch
    outer, inner = fill(sch, others, most // size)
    ko, ki = sch.split(matmul.k.loop, [None, size])
    # The outer loops will be fused, which is affine only if no extent but the first is symbolic.
    symbolic = [loop for loop in (ko, *outer) if not is_fixed(sch, loop)]
    fixed = [loop for loop in (*outer, ko) if loop not in symbolic]
    return [*symbolic[:1], *fixed], [*symbolic[1:], *inner], ki


def _cut(matmul: Matmul, dimension: Dimension, most: int, tile: int, threads: int) -> _Cut:
    """Cuts i or j, with its other loops, into cache tiles of about `most` iterations.

    Threads take turns at the register tiles of i, or at the cache tiles of j, which is even at any
    size. If there are other loops, the threads share the first of those instead.
    """
    sch, loop = matmul.sch, dimension.loop
    others, line = _by_contiguity(matmul, dimension)
    shared = []
    if others and threads > 1:
        part = tile_count(likely_extent(sch, others[0]), threads)
        first, rest = sch.split(others[0], [None, part])
        shared, others, threads = [first], [rest, *others[1:]], 1

    extent = likely_extent(sch, loop)
    thread_factor = [threads] if threads > 1 else []
    if dimension is matmul.i:
        size = even_part(extent, most // line * threads, tile * threads) // threads
        parts, tiles, *turns, last = sch.split(loop, [None, size // tile, *thread_factor, tile])
    else:
        size = even_part(extent, most // line, tile, threads)
        parts, *turns, tiles, last = sch.split(loop, [None, *thread_factor, size // tile, tile])
    outer, inner = fill(sch, others, max(most // size, line))
    return _Cut([*shared, *turns], [*outer, parts], [*inner, tiles], last)


def _by_contiguity(matmul: Matmul, dimension: Dimension) -> tuple[list[LoopHandle], int]:
    """A dimension's other loops, with one that an operand runs along last.

    Also gives the iterations of that loop that a cache tile needs, to use whole cache lines.
    """
    sch, others = matmul.sch, dimension.others
    _, *sources = accesses(sch.get(matmul.block))
    along = [loop for loop in others if any(runs_along(load, loop.name) for load in sources)]
    if not along:
        return others, 1
    last = along[-1]
    line = min(likely_extent(sch, last), LINE_BYTES // lane_bytes(matmul.dtype))
    return [*(loop for loop in others if loop != last), last], line


def fill(
    sch: Schedule, loops: list[LoopHandle], room: int
) -> tuple[list[LoopHandle], list[LoopHandle]]:
    """Parts loops into the first ones and the last, which have at most `room` iterations in all."""
    for at in reversed(range(len(loops))):
        extent = likely_extent(sch, loops[at])
        if extent <= room:
            room //= extent
        elif room <= 1:
            return loops[: at + 1], loops[at + 1 :]
        else:
            outer, inner = sch.split(loops[at], [None, even_part(extent, room)])
            return [*loops[:at], outer], [inner, *loops[at + 1 :]]
    return [], loops


def _tile_order(matmul: Matmul, tiles: list[LoopHandle]) -> list[LoopHandle]:
    """With few terms the stores set the pace, so the tiles then go in the order of memory."""
    if matmul.k.total > FEW_TERMS:
        return tiles
    result = accesses(matmul.sch.get(matmul.block))[0]
    place = {var: at for at, index in enumerate(result.indices) for var in variables(index)}
    return sorted(tiles, key=lambda loop: place.get(loop.name, 0))


@dataclass(frozen=True)
class Operand:
    matmul: Matmul
    product: BlockHandle  # the block that reads it
    load: Load
    source: str  # the buffer that it was in before padding
    is_padded: bool

    @property
    def is_frozen(self) -> bool:
        """Whether it is the same in every call, so that a copy of it costs a call nothing."""
        return depends_only_on(self.matmul.sch.program, self.source, self.matmul.sch._frozen)

    def whole_copy(self) -> tuple[str, list[LoopHandle]]:
        """A copy in a nest of its own, and its loops."""
        sch, copy = self.matmul.sch, self.load.buffer
        if not self.is_padded:
            copy = sch.cache_read(self.product, copy, "global").name
        return copy, sch.get_loops(copy)

    def copy_at(self, loop: LoopHandle) -> tuple[str, list[LoopHandle]]:
        """Copies the part that an iteration of a loop reads. Gives the copy and its loops."""
        sch, copy = self.matmul.sch, self.load.buffer
        if not self.is_padded:
            copy = sch.cache_read(self.product, copy, "local").name
        # An operand that only the copy reads is computed there.
        for producer in sch.get_producers(copy):
            if sch.get(producer).target.buffer != self.source or sch.get(producer).reducer:
                continue
            if [consumer.name for consumer in sch.get_consumers(producer)] == [copy]:
                with sch.attempt("prologue"):
                    sch.compute_inline(producer)
        sch.compute_at(copy, loop, preserve_unit_loops=True)
        return copy, inner_loops(sch, copy, len(self.load.indices))


def _pack_right(operand: Operand, loop: LoopHandle, width: int) -> None:
    matmul, sch = operand.matmul, operand.matmul.sch
    if operand.is_frozen:
        as_panels(operand, *operand.whole_copy(), matmul.j, width)
        return
    runs_along_columns = runs_along(operand.load, matmul.j.axis)
    is_usable_in_place = runs_along_columns and not operand.is_padded
    if is_usable_in_place and not matmul.choose("pack_right", [False, True], True):
        return
    copy, loops = operand.copy_at(loop)
    panels = as_panels(operand, copy, loops, matmul.j, width)
    if len(loops) != 2 or operand.source not in sch.program.buffers:
        return
    source_bytes = matmul.k.total * matmul.j.total * lane_bytes(matmul.dtype)
    if matmul.choose("prefetch_right", [False, True], source_bytes > matmul.target.cache_bytes[1]):
        if runs_along_columns:
            sch.prefetch(loops[0], operand.source, 8)
        else:
            sch.prefetch(panels, operand.source, 1)


def _repays_packing_left(operand: Operand, threads_across: int) -> bool:
    matmul, program = operand.matmul, operand.matmul.sch.program
    if not runs_along(operand.load, matmul.k.axis):
        return True
    if program.is_temporary(operand.source):
        if not any(writer.reducer for writer in writers(program, operand.source)):
            return True  # it can be computed in the copy
    has_many_columns = matmul.j.total // threads_across > FEW_COLUMNS
    return matmul.choose("pack_left", [False, True], has_many_columns)


def _pack_left(operand: Operand, loop: LoopHandle, height: int, threads: int) -> None:
    """A source whose rows run along k keeps them so. Each thread's rows lie side by side."""
    matmul = operand.matmul
    if operand.is_frozen:
        as_panels(operand, *operand.whole_copy(), matmul.i, height)
        return
    copy, loops = operand.copy_at(loop)
    keeps_rows = str(operand.load.indices[-1]) == matmul.k.axis
    as_panels(operand, copy, loops, matmul.i, height, threads, keeps_rows)


def as_panels(
    operand: Operand,
    copy: str,
    loops: list[LoopHandle],
    dimension: Dimension,
    size: int,
    threads: int = 1,
    keeps_rows: bool = False,
) -> LoopHandle:
    """Lays a copy out in the order in which register tiles of `size` along i or j read it.

    Gives the loop over the panels.
    """
    matmul, sch, indices = operand.matmul, operand.matmul.sch, operand.load.indices
    if dimension.axis is None or Var(dimension.axis) not in indices:
        # A convolution's window: the tiles overlap, so it gets no panels.
        along = [at for at, index in enumerate(indices) if dimension.axis in variables(index)]
        if dimension is matmul.j and along and along[-1] < len(loops) - 1:
            order = sorted(range(len(loops)), key=lambda at: at == along[-1])
            sch.transform_layout(copy, lambda *point: tuple(point[at] for at in order))
            loops = [loops[at] for at in order]
            sch.reorder(*loops)
        sch.vectorize(loops[-1])
        return loops[-1]
    tiled = indices.index(Var(dimension.axis))
    contracting = set(matmul.roles.contracting)
    terms = [at for at, index in enumerate(indices) if variables(index) & contracting]
    terms.sort(key=lambda at: str(indices[at]) == matmul.k.axis)  # k goes last
    rest = [at for at in range(len(loops)) if at != tiled and at not in terms]

    def layout(*point: Expr) -> tuple[Expr, ...]:
        panel = [point[tiled] // size]
        if threads > 1:
            panel = [point[tiled] // size % threads, point[tiled] // (size * threads)]
        inside = [point[at] for at in terms]
        inside.insert(-1 if keeps_rows else len(inside), point[tiled] % size)
        return *(point[at] for at in rest), *panel, *inside

    if not keeps_rows or threads > 1 or len(loops) > 2:
        sch.transform_layout(copy, layout)
    if keeps_rows:
        sch.vectorize(loops[-1])
        return loops[tiled]
    parts: list[LoopHandle] = sch.split(loops[tiled], [None, size])
    panels, lanes = parts
    if inner := loops[tiled + 1 :]:
        sch.reorder(*inner, lanes)
        is_long = is_fixed(sch, inner[-1]) and likely_extent(sch, inner[-1]) >= TRANSPOSED_ROWS
        if is_long and size % lanes_of(matmul) == 0 and not operand.is_frozen:
            # The source runs along another loop. Lowering transposes these rows in registers.
            steps, rows = sch.split(inner[-1], [None, TRANSPOSED_ROWS])
            vectors, lanes = sch.split(lanes, [None, lanes_of(matmul)])
            sch.reorder(vectors, steps, rows)
            sch.unroll(rows)
    sch.vectorize(lanes)
    return panels
