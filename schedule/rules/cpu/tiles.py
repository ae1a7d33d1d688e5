"""A contraction's register tile on a CPU: its size, and how its results reach memory."""

import math
from dataclasses import dataclass

from tir.codegen.c.host import Host
from tir.ir.expr import Var
from tir.ir.tree import reads
from tir.schedule.handles import BlockHandle, LoopHandle
from tir.schedule.rules.matmul import Matmul
from tir.schedule.rules.steps import blocks_in, isolate, rounded_up, untouched_nests
from tir.schedule.schedule import Schedule


@dataclass(frozen=True)
class Job:
    matmul: Matmul
    extents: tuple[int, int, int]
    itemsize: int
    cpu: Host
    threads: int  # for one matmul of the batch

    @property
    def lanes(self) -> int:
        return self.cpu.vector_bytes // self.itemsize


def register_tile(job: Job) -> tuple[int, int]:
    """The rows and columns that do the padded work in the fewest cycles, with two multiply-adds and
    two loads in each.
    """
    rows, columns, _ = job.extents

    def cycles(tile: tuple[int, int]) -> float:
        height, vectors = tile
        whole, rest = divmod(math.ceil(columns / job.lanes), vectors)
        widths = [vectors] * whole + [
            rest if has_narrow_edge(job, vectors * job.lanes) else vectors
        ] * bool(rest)
        steps = (
            max(height * width, 1.3 * (height + width), 11) + (height + width) / 4
            for width in widths
        )  # fewer stall on the latency
        return rounded_up(rows, height) / height * sum(steps)

    tiles = [(height, vectors) for height in range(1, 15) for vectors in (1, 2, 3, 4)]
    ranked = sorted(
        (tile for tile in tiles if tile[0] * tile[1] + tile[1] + 2 <= job.cpu.vector_registers),
        key=cycles,
    )
    height, vectors = job.matmul.choose("tile", ranked[:12], ranked[0])
    return height, vectors * job.lanes


def has_narrow_edge(job: Job, width: int) -> bool:
    """Whether a row is so few tiles that they are written out, and the last can have fewer
    vectors.
    """
    columns = job.matmul.sch.get(job.matmul.loops[1]).extent
    return (
        isinstance(columns, int)
        and width < rounded_up(columns, job.lanes) < rounded_up(columns, width) <= 4 * width
    )


def accumulate_in_registers(
    job: Job, ko: LoopHandle, tile: LoopHandle, ii: LoopHandle, ji: LoopHandle, crop: str | None
) -> BlockHandle:
    """Each iteration of `tile` sums its part of k in registers, and adds that to the result in
    place.
    """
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
    with sch.attempt():
        _fuse_epilogue(sch, job.matmul.block, tile)
    return partial


def _fuse_epilogue(sch: Schedule, block: str, tile: LoopHandle) -> None:
    """An elementwise consumer takes each tile as soon as it is finished."""
    consumers, result = (
        [sch.get(one) for one in sch.get_consumers(block)],
        sch.get(block).target.buffer,
    )
    if (
        len(consumers) != 1
        or consumers[0].reducer
        or consumers[0].name not in blocks_in(untouched_nests(sch))
    ):
        return
    name, (load, *others) = (
        consumers[0].name,
        {load for load in reads(consumers[0]) if load.buffer == result},
    )
    if (
        not others
        and load.indices[-1:] == tuple(map(Var, consumers[0].bindings))[-1:]
        and set(load.indices) == set(map(Var, consumers[0].bindings))
    ):
        isolate(sch, name)
        sch.reverse_compute_at(name, tile, preserve_unit_loops=True)
        sch.vectorize(sch.get_loops(name)[-1])
