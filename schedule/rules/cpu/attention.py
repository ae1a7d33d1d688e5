"""Attention on a CPU. docs/performance.md gives the reasons for its form."""

import math

from tir.errors import ScheduleError
from tir.ir.expr import Var
from tir.ir.traversal import variables
from tir.ir.tree import reads
from tir.schedule.estimates import lane_bytes, vector_lanes
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.attention import Chain
from tir.schedule.rules.attention_search import AttentionBlocks
from tir.schedule.rules.cpu.vectors import vectorize_block
from tir.schedule.rules.nests import blocks_in, likely_extent, loops_inside, own_loops
from tir.schedule.rules.tile_sizes import even_part
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses
from tir.targets.target import Target

LONG_CACHE = 256  # keys, from which it repays to test whether a tile of them is filled


def schedule(sch: Schedule, cpu: Target, blocks: AttentionBlocks, skip_neutral: bool) -> None:
    chain = Chain(sch, blocks)
    lanes = vector_lanes(cpu, sch.get(chain.output).target.dtype)
    form = _for_few_queries if chain.query_count <= lanes // 2 else _in_panels
    tasks = form(chain, cpu, skip_neutral)
    if cpu.threads > 1:
        for loop in tasks:
            with sch.attempt("threads"):
                sch.parallel(loop)


def _skip_masked(chain: Chain, key_tiles: LoopHandle, **options: bool) -> None:
    with chain.sch.attempt("skipped tiles"):
        chain.sch.skip_neutral(key_tiles, assume_finite=chain.values, **options)


def _vectorize_each(sch: Schedule, cpu: Target, names: list[str]) -> None:
    for name in names:
        with sch.attempt("vectors"):
            vectorize_block(sch, cpu, name)


def _for_few_queries(chain: Chain, cpu: Target, skip_neutral: bool) -> list[LoopHandle]:
    """K and V are read once, and the vectors run along their rows. Gives the loops for threads."""
    sch = chain.sch
    tiling = chain.tile(chain.query_count, sch.sample_categorical([64, 32, 128], name="keys"))
    for name in chain.fuse(tiling.key_tiles):
        sch.compute_at(name, tiling.key_tiles)
    chain.finish(tiling.query_tiles)
    names = blocks_in(sch.get(tiling.query_tiles))
    _vectorize_each(sch, cpu, names)
    with sch.attempt("shared values"):
        _share_values(chain, cpu, tiling.key_tiles)
    if skip_neutral:
        _skip_masked(chain, tiling.key_tiles, by_data=chain.key_count >= LONG_CACHE)
        tests = [name for name in blocks_in(sch.get(tiling.key_tiles)) if name not in names]
        _vectorize_each(sch, cpu, tests)
    return [*tiling.batch, tiling.query_tiles]


def _share_values(chain: Chain, cpu: Target, key_tiles: LoopHandle) -> None:
    """All queries take each row of V at once, if their results fit in the registers."""
    sch = chain.sch
    loops = loops_inside(sch, chain.output, key_tiles)
    if [sch.get(loop).kind for loop in loops] == ["serial", "serial", "unrolled", "vectorized"]:
        queries, keys, vectors, _ = loops
        if likely_extent(sch, vectors) * (chain.query_count + 1) < cpu.vector_registers:
            sch.reorder(keys, queries)
            sch.unroll(queries)


def _in_panels(chain: Chain, cpu: Target, skip_neutral: bool) -> list[LoopHandle]:
    """The vectors run along a panel of queries. Gives the loops for threads.

    So the softmax needs no sum across lanes, and K and V need no packing.
    """
    sch, dtype = chain.sch, chain.sch.get(chain.output).target.dtype
    lanes, unpadded = vector_lanes(cpu, dtype), set(sch.program.buffers)
    head = math.prod(chain.extent(chain.output, axis) for axis in chain.axes[chain.output].head)
    tiles = [(cpu.vector_registers // 4, 3), (cpu.vector_registers * 3 // 8, 2)]
    height, vectors = sch.sample_categorical(tiles, name="register_tile")
    most_keys = sch.sample_categorical([128, 32, 64, 256], name="keys")
    panel_width = even_part(chain.query_count, vectors * lanes, lanes)

    chain.pad(lanes)
    tiling = chain.tile(panel_width, even_part(chain.key_count, most_keys, height))
    panels, key_tiles = tiling.query_tiles, tiling.key_tiles
    sch.reorder(tiling.keys, tiling.queries)
    score_blocks = chain.fuse(key_tiles)
    epilogues = chain.finish(panels)
    tests_at_run_time = skip_neutral and _skip_what_is_proved(chain, key_tiles)
    # For each block, the name of its axis along the queries.
    query_axes = dict.fromkeys(blocks_in(sch.get(panels)), chain.axes[chain.leader].query or "")
    _sum_weights_as_made(chain)

    # A few keys at a time: their scores stay in registers until they are masked.
    few_keys, _ = sch.split(tiling.keys, [None, height])
    for name in score_blocks:
        query_axes[name] = _axis_behind(sch, name, query_axes)
        sch.compute_at(name, few_keys, preserve_unit_loops=True, whole_tiles=name in chain.products)
    _pack_queries(chain, panels, query_axes, unpadded)
    for name in blocks_in(sch.get(panels)):
        if name in epilogues:
            with sch.attempt("vectors"):
                vectorize_block(sch, cpu, name)
        else:
            rows = height if name == chain.output else None
            _vectorize_along_queries(sch, name, query_axes[name], few_keys, rows)
    # The running maxima would take registers from the tile.
    sch.fission(few_keys, after=score_blocks[0])

    if tests_at_run_time:
        _skip_masked(chain, key_tiles)
        return [*tiling.batch, panels]
    # Several panels take each tile of K and V in turn, unless those stay in the cache anyway.
    outgrow_cache = 2 * chain.key_count * head * lane_bytes(dtype) > cpu.cache_bytes[1] // 2
    has_many_panels = likely_extent(sch, *tiling.batch, panels) >= 16 * cpu.threads
    default = 4 if outgrow_cache and has_many_panels else 1
    group_size = sch.sample_categorical([1, 2, 4, 8], default=default, name="panels")
    if group_size > 1:
        panels, in_group = sch.split(panels, [None, group_size])
        sch.reorder(key_tiles, in_group)
    return [*tiling.batch, panels]


def _skip_what_is_proved(chain: Chain, key_tiles: LoopHandle) -> bool:
    """Skips whole tiles, and the rest of one that a mask cuts, where indices decide that.

    Gives True, and takes no step, if it needs a test at run time. Such a test is a new loop, which
    would stand in the way of the later steps.
    """
    sch = chain.sch
    depth = len(sch.get_loops(chain.leader))
    needs_test = False
    with sch.attempt("skipped tiles"):
        sch.skip_neutral(key_tiles, assume_finite=chain.values)
        needs_test = len(sch.get_loops(chain.leader)) > depth
        if needs_test:
            raise ScheduleError("the indices do not decide which are masked, so each is tested")
    if needs_test:
        return True
    for name in (*chain.normalisers[1:], chain.output):
        depth = len(sch.get_loops(name))
        with sch.attempt("skipped keys"):
            sch.skip_neutral(loops_inside(sch, name, key_tiles)[0], assume_finite=chain.values)
            if len(sch.get_loops(name)) > depth:
                raise ScheduleError("a test for each key would cost more than it saves")
    return False


def _sum_weights_as_made(chain: Chain) -> None:
    sch, key = chain.sch, chain.axes[chain.leader].key
    for name in chain.normalisers[1:]:
        weights = [block for block in sch.get_producers(name) if key in sch.get(block).bindings]
        if weights:
            with sch.attempt("weights summed as made"):
                sch.compute_at(weights[0], sch.get_loops(name)[-2])


def _pack_queries(
    chain: Chain, panels: LoopHandle, query_axes: dict[str, str], unpadded: set[str]
) -> None:
    """Copies each panel's queries, unless padding has, and adds the copies to `query_axes`."""
    sch = chain.sch
    for name in chain.products:
        for load in dict.fromkeys(reads(sch.get(name))):
            if Var(query_axes[name]) not in load.indices:
                continue
            copy = load.buffer
            if copy in unpadded:
                copy = sch.cache_read(name, copy, "local").name
            query_axes[copy] = _axis_behind(sch, copy, query_axes)
            sch.compute_at(copy, panels, preserve_unit_loops=True)


def _axis_behind(sch: Schedule, producer: str, axes: dict[str, str]) -> str:
    """The axis of a block that one of these axes of its readers runs along."""
    result = sch.get(producer).target
    for name, axis in axes.items():
        for load in reads(sch.get(name)):
            if load.buffer == result.buffer and Var(axis) in load.indices:
                return str(result.indices[load.indices.index(Var(axis))])
    raise ScheduleError(f"block {producer} is not indexed plainly by the queries")


def _vectorize_along_queries(
    sch: Schedule, name: str, axis: str, few_keys: LoopHandle, height: int | None
) -> None:
    """Vectorizes a block along an axis, and stores its result with that axis last.

    Some rows are unrolled, to share their loads: `height` of them, or those in `few_keys`.
    """
    block, own = sch.get(name), own_loops(sch, name)
    along = [loop for loop in own if loop.name in variables(block.bindings.get(axis, ()))]
    if len(along) != 1 or Var(axis) not in block.target.indices:
        raise ScheduleError(f"no one loop of block {name} runs along the queries")
    queries, kept = along[0], variables(accesses(block)[0])
    spatial = [loop for loop in own if loop != queries and loop.name in kept]
    terms = [loop for loop in own if loop != queries and loop.name not in kept]

    if height and spatial:
        tiles, rows = sch.split(spatial[-1], [None, height])
        outer, unrolled = [*spatial[:-1], tiles, *terms], [rows]
    elif few_keys not in sch.get_loops(name):
        outer, unrolled = [*spatial, *terms], []
    elif spatial:
        outer, unrolled = terms, spatial
    else:
        outer, unrolled = [], terms
    sch.reorder(*outer, *unrolled, queries)
    for loop in unrolled:
        sch.unroll(loop)
    sch.vectorize(queries)

    result = block.target
    at = result.indices.index(Var(axis))
    if at < len(result.indices) - 1 and not sch.program.buffers[result.buffer].layout:
        sch.transform_layout(result.buffer, lambda *i: (*i[:at], *i[at + 1 :], i[at]))
