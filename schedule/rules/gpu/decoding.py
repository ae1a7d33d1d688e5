"""Attention with few queries and many keys, as in decoding.

Fused, it would have a block for each head, and leave most of a card idle. Its scores are far
smaller than its keys, so they are stored, and each product gets a kernel whose blocks share the
keys. This rule takes the first product. The softmax and the second go to the general rules.
"""

import math

from tir.analysis.facts import Facts
from tir.ir.expr import Load, op
from tir.ir.traversal import variables
from tir.ir.tree import reads
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.attention import Chain
from tir.schedule.rules.attention_search import AttentionBlocks
from tir.schedule.rules.gpu.hardware import WARP, bind_grid
from tir.schedule.rules.gpu.loops import THREADS, by_threads
from tir.schedule.rules.nests import is_unscheduled, likely_extent, loops_by_axis, loops_inside
from tir.schedule.schedule import Schedule
from tir.schedule.strides import runs_along
from tir.targets.target import Target

FEW_ROWS = 4  # queries or keys; up to here, a tile of them would be mostly padding
MANY_KEYS = 1024  # with fewer, the further launches would cost more than they gain
MOST_QUERIES = 16  # whose scores are still small beside the keys


def is_faster_apart(chain: Chain, gpu: Target) -> bool:
    """Whether an attention has few queries and many keys, which fused blocks would read slowly."""
    if chain.query_count > MOST_QUERIES or chain.key_count < MANY_KEYS:
        return False
    heads = math.prod(chain.extent(chain.leader, axis) for axis in chain.axes[chain.leader].batch)
    if chain.query_count > FEW_ROWS:
        return heads <= gpu.multiprocessors // 2
    # Threads along the head read the keys again for each query, and have few loads in flight.
    return chain.query_count > 1 or heads < 4 * gpu.multiprocessors


def schedule(sch: Schedule, gpu: Target, blocks: AttentionBlocks) -> None:
    if is_unscheduled(sch, blocks[0].name) and _concerns(sch.copy(), gpu, blocks):
        chain = Chain(sch, blocks)
        for name in chain.products:
            _dot_products(chain, gpu, name)


def _concerns(trial: Schedule, gpu: Target, blocks: AttentionBlocks) -> bool:
    """The rule for attention has explained a near miss. More queries than a few are a matmul."""
    with trial.attempt():
        chain = Chain(trial, blocks)
        return chain.query_count <= FEW_ROWS and is_faster_apart(chain, gpu)
    return False


def _dot_products(chain: Chain, gpu: Target, name: str) -> None:
    """A few neighbouring threads read each key once, in vectors, and combine by shuffles.

    Keys that are stored by columns are left to the rule for few results.
    """
    sch, axes, block = chain.sch, chain.axes[name], chain.sch.get(name)
    loops = loops_by_axis(sch, name)
    keys = [load for load in reads(block) if axes.key in variables(load)]
    if len(keys) != 1 or len(axes.head) != 1 or not runs_along(keys[0], axes.head[0]):
        return
    key, head = loops.pop(axes.key), loops.pop(axes.head[0])
    rows = [loop for axis, loop in loops.items() if axis not in variables(keys[0])]
    rows.sort(key=lambda loop: likely_extent(sch, loop))
    while likely_extent(sch, *rows) > MOST_QUERIES:
        rows.pop(0)
    batch = [loop for loop in loops.values() if loop not in rows]

    lanes = _lanes(sch, gpu, keys[0], head)
    vectors = math.ceil(likely_extent(sch, head) / lanes)
    across = min(1 << (vectors - 1).bit_length(), WARP)
    steps = sch.sample_categorical([4, 2, 8], name="key_steps")
    tiles, step, down = sch.split(key, [None, steps, THREADS // across])
    turns, thread, lane = sch.split(head, [None, across, lanes])
    sch.reorder(*batch, tiles, step, down, turns, thread, *rows, lane)

    store = sch.cache_write(name, block.target.buffer, "shared").name
    sch.reverse_compute_at(store, tiles)
    if rows:
        copy = sch.cache_read(name, keys[0].buffer, "local").name
        sch.compute_at(copy, thread, preserve_unit_loops=True)
        sch.vectorize(loops_inside(sch, copy, thread)[-1])
    for loop in (step, *rows):
        sch.unroll(loop)
    sch.vectorize(lane)
    sch.bind(down, "threadIdx.y")
    sch.bind(thread, "threadIdx.x")

    by_threads(sch, loops_inside(sch, store, tiles), THREADS // across, across)
    bind_grid(sch, [tiles], batch[-1:], batch[:-1])


def _lanes(sch: Schedule, gpu: Target, keys: Load, head: LoopHandle) -> int:
    """The elements in the widest vector for which the keys' rows are aligned."""
    facts, lanes = Facts.of(sch.program), gpu.vector_bytes // keys.dtype.bytes
    lengths = sch.program.buffers[keys.buffer].shape[-1], sch.get(head).extent
    while not all(facts.proves(op("==", length % lanes, 0)) for length in lengths):
        lanes //= 2
    return lanes
