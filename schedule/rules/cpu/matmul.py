"""The rule for contractions on a CPU, and its forms that pack nothing. docs/performance.md gives
its reasons.
"""

import math

from tir.analysis.sums import LONG_PRODUCT
from tir.codegen.c.host import host
from tir.ir.expr import Op
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.cpu.packing import packed
from tir.schedule.rules.cpu.tiles import Job, accumulate_in_registers
from tir.schedule.rules.matmul import FEW_ROWS, Matmul
from tir.schedule.rules.steps import even_part, likely_extent, runs_along
from tir.schedule.schedule import Schedule

WORK_PER_THREAD = 2**18  # multiply-adds; less does not repay waking a thread
TINY = 24  # rows and columns, up to which every tile is written out


def schedule(matmul: Matmul) -> None:
    """Tiles a contraction for the registers, the caches and the threads."""
    sch, (rows, columns, depth), (_, n, k) = matmul.sch, matmul.totals, matmul.axes
    cpu, right = host(), matmul.roles.right_operands[0]
    work = _likely_batch(sch, matmul.batch) * max(rows, 4) * columns * depth
    threads = max(min(cpu.threads, work // WORK_PER_THREAD), 1)
    if cpu.threads > 1 and WORK_PER_THREAD // 8 <= work <= 8 * WORK_PER_THREAD * cpu.threads:
        threads = matmul.choose("threads", sorted({1, threads, cpu.threads}), threads)
    is_fixed = all(isinstance(sch.get(loop).extent, int) for loop in matmul.loops)
    is_tiny = is_fixed and max(rows, columns) <= TINY and depth <= 4 * TINY and runs_along(right, n)
    in_place = "dot products" if runs_along(right, k) and not runs_along(right, n) else "streamed"
    form = "tiny" if is_tiny else "packed" if rows > FEW_ROWS else in_place
    if not is_tiny and FEW_ROWS // 4 <= rows <= 4 * FEW_ROWS:
        form = matmul.choose("form", ["packed", in_place], form)
    rule = {"tiny": _tiny, "packed": packed, "dot products": _dot_products, "streamed": _streamed}[
        form
    ]
    shared = matmul.batch if rule is packed else matmul.outer
    by_batch = (batch := _likely_batch(sch, shared)) % threads == 0 or batch >= 4 * threads
    tasks = rule(
        Job(
            matmul,
            matmul.extents,
            max(sch.get(matmul.block).target.dtype.bytes, 4),
            cpu,
            1 if by_batch else threads,
        )
    )
    for loop in (shared if by_batch else tasks) if threads > 1 else ():
        with sch.attempt():
            sch.parallel(loop)


def _likely_batch(sch: Schedule, loops: list[LoopHandle]) -> int:
    """A loop over the blocks of a symbolic depth most likely runs once, and so has nothing for the
    threads to share.
    """

    def counts_blocks(loop: LoopHandle) -> bool:
        extent = sch.get(loop).extent
        return isinstance(extent, Op) and extent.name == "//" and extent.args[1] == LONG_PRODUCT

    return likely_extent(sch, *(loop for loop in loops if not counts_blocks(loop)))


def _height(job: Job, most: int) -> int:
    """The rows of a tile, by default `most` or a little less."""
    heights = {even_part(job.extents[0], size) for size in (2, 4, 6, 8, most)}
    return job.matmul.choose("rows", sorted(heights), even_part(job.extents[0], most))


def _tiny(job: Job) -> list[LoopHandle]:
    """All fits in the level-1 cache, so nothing is packed.

    With the tiles written out, each edge has just the code it needs.
    """
    sch, (i, j, k), columns = job.matmul.sch, job.matmul.loops, job.extents[1]
    vectors = math.ceil(even_part(columns, 3 * job.lanes, job.lanes) / job.lanes)
    height, width = _height(job, (job.cpu.vector_registers - 2) // vectors - 1), vectors * job.lanes
    padded, crop = job.matmul.pad(1, job.lanes, 1)
    for copy in sorted(padded):
        sch.compute_inline(copy)
    (io, ii), (jo, ji) = sch.split(i, [None, height]), sch.split(j, [None, width])
    ko, ki = sch.split(k, [1, None])
    sch.reorder(*job.matmul.outer, ko, io, jo, *job.matmul.others[2], ki, ii, ji)
    accumulate_in_registers(job, ko, jo, ii, ji, crop)
    sch.unroll(io)
    sch.unroll(jo)
    return []


def _streamed(job: Job) -> list[LoopHandle]:
    """Few rows: the large operand is read once and in place, a few of its rows side by side."""
    sch, (i, j, k), (rows, columns, _) = job.matmul.sch, job.matmul.loops, job.extents
    height = _height(job, job.cpu.vector_registers // 2)
    fitting = [
        count
        for count in (2, 3, 4, 8)
        if count * height < job.cpu.vector_registers and count * job.lanes <= columns
    ]
    width = job.lanes * job.matmul.choose(
        "vectors", [1, *fitting], max(min(8 // height, 4, columns // job.lanes), 1)
    )
    part = job.matmul.choose(
        "l2_part", [2, 4, 16, 64], 4
    )  # of that cache, for the results that are being summed
    span = even_part(
        columns, job.cpu.cache_bytes[1] // part // (rows * job.itemsize), width, job.threads
    )
    io, ii = sch.split(i, [None, height])
    no, jo, ji = sch.split(j, [None, span // width, width])
    ko, ki = sch.split(k, [None, job.matmul.choose("k_step", [4, 8, 16, 32], 8)])
    sch.reorder(*job.matmul.outer, no, ko, jo, io, *job.matmul.others[2], ki, ii, ji)
    accumulate_in_registers(job, ko, io if job.matmul.axes[0] else jo, ii, ji, None)
    sch.unroll(ki)
    return [no]


def _dot_products(job: Job) -> list[LoopHandle]:
    """Few rows, and the large operand runs along k: so do the vectors."""
    sch, (i, j, k), height = job.matmul.sch, job.matmul.loops, _height(job, 4)
    most = max((job.cpu.vector_registers - 1 - height) // height, 1)
    width = job.matmul.choose(
        "columns", [min(size, most) for size in (2, 4, 6, 8, 12)], min(most, 8)
    )
    io, ii = sch.split(i, [None, height])
    jo, ji = sch.split(j, [None, width])
    sch.reorder(*job.matmul.outer, jo, io, *job.matmul.others[2], k, ji, ii)
    sch.vectorize(k)
    sch.unroll(ji)
    sch.unroll(ii)
    return [jo]
