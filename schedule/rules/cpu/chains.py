"""Layers on large images, computed strip by strip, so that what passes between them stays cached.

It is an image pipeline of which some stages are products with frozen weights. Each strip computes
again the few rows that it shares with its neighbour, so threads can share the strips.
"""

import itertools
import math
from dataclasses import replace

from tir.analysis.contraction import contraction_of
from tir.errors import ScheduleError
from tir.ir.arith import stride
from tir.ir.expr import Load, Op
from tir.ir.stmt import Block
from tir.ir.traversal import find, size_names, variables
from tir.ir.tree import reads, touched
from tir.schedule.estimates import likely_work, vector_lanes
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.cpu.channels import mixes_channels
from tir.schedule.rules.cpu.loops import vectorize_blocks
from tir.schedule.rules.cpu.pipelines import inline_sums, is_stage, stages_of
from tir.schedule.rules.cpu.prepacked import has_frozen_columns, prepacked
from tir.schedule.rules.matmul import Dimension, Matmul, as_matmul, elementwise_consumer
from tir.schedule.rules.nests import (
    blocks_in,
    is_unscheduled,
    likely_extent,
    loops_inside,
    one_proof_budget,
    own_loops,
)
from tir.schedule.rules.tile_sizes import even_part, tile_count
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses, first_stride
from tir.targets.target import Target

STRIP_EIGHTHS = 6  # of the level-2 cache; its stages are not all in use at once
MOST_PRODUCTS = 2  # in a chain; with more, the proofs take long and the strips get thin
LEAST_PIXELS = 96  # in a strip; each strip reads all the weights again
LEAST_ROWS = 6  # if fewer fit, computing the shared ones again costs more than a slower cache
LEVEL_3_PARTS = 8  # a strip then takes one of these
STRIPS_PER_THREAD = 4  # at least, of such tall ones, so that a fast thread can help a slow one
SHARED_ROWS = 0.3  # about what a strip computes again, as rows of the last stage
CYCLES_PER_BYTE = 0.4  # to store it beyond the level-2 cache, and to fetch it from there


def schedule(sch: Schedule, cpu: Target, last: Block) -> None:
    if not sch._frozen or size_names(sch.program.params) or _as_layer(sch, cpu, last.name):
        return
    products: dict[str, Matmul] = {}

    def may_join(sch: Schedule, name: str) -> bool:
        if matmul := _as_layer(sch, cpu, name):
            if len(products) < MOST_PRODUCTS:
                products[name] = matmul
            return name in products
        return is_stage(sch, name) and not _has_quotients([sch.get(name).target])

    stages = stages_of(sch, last, may_join)
    buffers = [stage.target.buffer for stage in stages]
    if not products or _bytes(sch, buffers) < _room(cpu):
        return
    if len(stages) == 1 and elementwise_consumer(sch, stages[0].name):
        return  # the contraction rule does that tile by tile
    for reader in [last, *stages]:
        from_stages = [load for load in reads(reader) if load.buffer in buffers]
        if reader.name not in products and _has_quotients(from_stages):
            raise ScheduleError(f"the quotients in {reader.name} make strips too hard to prove")
    inline_sums(sch, [stage for stage in stages if stage.name not in products])
    last = sch.get(last.name)
    with one_proof_budget(sch.get(sch.get_loops(last.name)[0])):
        _in_strips(sch, cpu, last, stages_of(sch, last, may_join), products)


def _in_strips(
    sch: Schedule, cpu: Target, last: Block, stages: list[Block], products: dict[str, Matmul]
) -> None:
    tasks, share = _cut_into_strips(sch, cpu, last, stages, products)
    inside = [last.name]
    for stage in stages:
        if {one.name for one in sch.get_consumers(stage.name)} <= set(inside):
            with sch.attempt("a stage in the strips", stage.name):
                _join(sch, cpu, stage, tasks[-1], share)
                inside.append(stage.name)
    if not products.keys() & inside:
        raise ScheduleError("no product gains from being computed in strips")
    for name in inside:
        if name in products:
            prepacked(_in_strip(sch, products[name], tasks[-1]), threads=1)
    vectorize_blocks(sch, cpu, [name for name in inside if name not in products])
    for loop in tasks if cpu.threads > 1 else ():
        sch.parallel(loop)


def _has_quotients(loads: list[Load]) -> bool:
    return any(node.name in ("//", "%") for node in find([one.indices for one in loads], Op))


def _room(cpu: Target) -> int:
    """The bytes that stay cached beside all else."""
    return cpu.cache_bytes[1] // 2


def _bytes(sch: Schedule, names: list[str]) -> int:
    buffers = [sch.program.buffers[name] for name in names]
    return sum(math.prod(map(int, one.shape)) * one.dtype.bytes for one in buffers)


def _as_layer(sch: Schedule, cpu: Target, name: str) -> Matmul | None:
    """A product of a row for each pixel and frozen weights that stay cached. It takes no step."""
    block, loops = sch.get(name), sch.get_loops(name)
    if not block.over or not contraction_of(block) or not is_unscheduled(sch, name):
        return None
    is_alone = blocks_in(sch.get(loops[0])) == [name]
    if not is_alone or not block.target.dtype.is_float or mixes_channels(sch, block):
        return None
    trial = sch.copy()
    with trial.attempt():
        matmul = as_matmul(trial, cpu, name)
        if matmul and matmul.i.axis and not matmul.outer and has_frozen_columns(matmul):
            return matmul if _weight_bytes(matmul) <= _room(cpu) else None
    return None


def _weight_bytes(matmul: Matmul) -> int:
    return _bytes(matmul.sch, sorted(touched(matmul.roles.right_operands)))


def _cut_into_strips(
    sch: Schedule, cpu: Target, last: Block, stages: list[Block], products: dict[str, Matmul]
) -> tuple[list[LoopHandle], float]:
    """Gives the loops over the strips, now the last stage's outermost, and one strip's share."""
    buffers = [stage.target.buffer for stage in stages]
    loops = _in_order_of_memory(sch, last, buffers)
    eighths = sch.sample_categorical([2, 3, 4, 6], default=STRIP_EIGHTHS, name=f"{last.name}.room")
    most = cpu.cache_bytes[1] * eighths / 8 / _bytes(sch, buffers)
    at, rows = _fitting_rows(sch, loops, most)
    if rows < LEAST_ROWS and any(_has_window(one, buffers) for one in (last, *stages)):
        in_level_3 = cpu.cache_bytes[-1] / LEVEL_3_PARTS / _bytes(sch, buffers)
        if cpu.threads > 1:
            in_level_3 = min(in_level_3, 1 / (STRIPS_PER_THREAD * cpu.threads))
        rows = max(rows, int(in_level_3 * likely_extent(sch, *loops[: at + 1])))
    outer, extent = loops[:at], likely_extent(sch, loops[at])
    images = likely_extent(sch, *outer)
    groups = cpu.threads // math.gcd(cpu.threads, images)
    height = _height(extent, rows, groups)
    share = height / (images * extent)
    pixels = int(share * min(matmul.i.total for matmul in products.values()))
    if pixels < LEAST_PIXELS:
        raise ScheduleError(f"a strip that fits in the cache would have only {pixels} pixels")
    strips, _ = sch.split(loops[at], [None, height])
    tasks = [*outer, strips]
    sch.reorder(*tasks, *(loop for loop in sch.get_loops(last.name) if loop not in tasks))
    return tasks, share


def _fitting_rows(sch: Schedule, loops: list[LoopHandle], share: float) -> tuple[int, int]:
    """The first loop with whole iterations in this share of a nest, and how many those are."""
    for at in range(len(loops)):
        if rows := int(share * likely_extent(sch, *loops[: at + 1])):
            break
    return at, rows


def _has_window(block: Block, buffers: list[str]) -> bool:
    """Whether neighbouring results read the same elements of a stage."""
    loads = {load for load in reads(block) if load.buffer in buffers}
    indices = [variables(index) for load in loads for index in load.indices]
    slides = any(used & set(block.over) and used - set(block.over) for used in indices)
    return slides or len(loads) > len({load.buffer for load in loads})


def _height(extent: int, most: int, threads: int) -> int:
    """Of strips, so that the thread with the first of them is done soonest."""

    def time(height: int) -> float:
        strips = tile_count(tile_count(extent, height), threads)
        return min(strips * height, extent) + strips * SHARED_ROWS

    tallest = even_part(extent, most, 1, threads)
    return min(range(tallest, tallest * 2 // 3, -1), key=time) if threads > 1 else tallest


def _in_order_of_memory(sch: Schedule, last: Block, buffers: list[str]) -> list[LoopHandle]:
    """A block's loops over images, rows and so on, as they lie in the stage that it reads.

    A loop over all the pixels is first split into those.
    """
    result = accesses(last)[0]
    for loop in own_loops(sch, last.name):
        quotients = [node.args for node in find(result.indices, Op) if node.name == "//"]
        lengths = sorted({1, *(int(b) for a, b in quotients if stride(a, loop.name))}, reverse=True)
        if len(lengths) > 1:
            sch.split(loop, [None, *(a // b for a, b in itertools.pairwise(lengths))])
    result, *sources = accesses(sch.get(last.name))
    source = next(load for load in sources if load.buffer in buffers)
    buffer = sch.program.buffers[source.buffer]
    kept = [loop for loop in sch.get_loops(last.name) if loop.name in variables(result)]
    return sorted(kept, key=lambda loop: -abs(int(first_stride(buffer, source, loop.name))))


def _join(sch: Schedule, cpu: Target, stage: Block, strips: LoopHandle, share: float) -> None:
    """Refuses a stage if the rows that it would compute twice cost more than storing it whole."""
    before = likely_work(sch.get(sch.get_loops(stage.name)[0]))
    sch.compute_at(stage.name, strips, preserve_unit_loops=True)
    in_strip = likely_extent(sch, *loops_inside(sch, stage.name, strips))
    extra = (in_strip - share * before) * (1 / share - 1)  # the first strip repeats nothing
    cycles = extra / (2 * vector_lanes(cpu, stage.target.dtype))
    if cycles > CYCLES_PER_BYTE * _bytes(sch, [stage.target.buffer]):
        raise ScheduleError(f"the strips would compute {extra / before:.0%} more of {stage.name}")


def _in_strip(sch: Schedule, whole: Matmul, strips: LoopHandle) -> Matmul:
    """The same product, with the loops that `compute_at` has given it."""
    block = sch.get(whole.block)
    axes = [*(axis for axis in block.bindings if axis not in block.over), *block.over]
    loops = dict(zip(axes, loops_inside(sch, whole.block, strips), strict=True))

    def part(dimension: Dimension, group: tuple[str, ...]) -> Dimension:
        loop = loops[str(dimension.axis)]
        others = [loops[axis] for axis in group if axis != dimension.axis]
        extent, total = likely_extent(sch, loop), likely_extent(sch, loop, *others)
        return dimension._replace(loop=loop, others=others, extent=extent, total=total)

    i, j, k = part(whole.i, ()), part(whole.j, ()), part(whole.k, block.over)
    return replace(whole, sch=sch, i=i, j=j, k=k)
