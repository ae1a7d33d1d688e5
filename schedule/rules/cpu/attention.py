"""Attention on a CPU. docs/performance.md gives the reasons for its form."""

import math
from functools import partial

from tir.codegen.c.host import host
from tir.errors import ScheduleError
from tir.ir.expr import Var
from tir.ir.traversal import variables
from tir.ir.tree import reads
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.attention import Chain
from tir.schedule.rules.cpu.loops import vectorize_block
from tir.schedule.rules.steps import accesses, blocks_in, even_part, likely_extent, succeeds
from tir.schedule.schedule import Schedule

Loops = tuple[list[LoopHandle], LoopHandle]  # over the batch, and over the tiles of queries


def schedule(chain: Chain, skips: bool) -> None:
    sch, cpu = chain.sch, host()
    itemsize = max(sch.get(chain.output).target.dtype.bytes, 4)
    has_few_queries = (
        chain.extent(chain.leader, chain.axes[chain.leader].query)
        <= cpu.vector_bytes // itemsize // 2
    )
    batch, queries = (
        _for_few_queries(chain, skips) if has_few_queries else _in_panels(chain, skips, itemsize)
    )
    for loop in (*batch, queries) if cpu.threads > 1 else ():
        with sch.attempt():
            sch.parallel(loop)


def _skips(chain: Chain, loop: LoopHandle) -> bool:
    return succeeds(chain.sch, partial(chain.sch.skip_neutral, loop, assume_finite=chain.values))


def _for_few_queries(chain: Chain, skips: bool) -> Loops:
    """K and V are read once, and the vectors run along their rows."""
    sch, axes = chain.sch, chain.axes[chain.leader]
    batch, (io, ko), _ = chain.tiled(
        chain.extent(chain.leader, axes.query), sch.sample_categorical([64, 32, 128], name="keys")
    )
    for name in dict.fromkeys((chain.fuse(ko), *chain.products)):
        sch.compute_at(name, ko)
    chain.finish(io)
    for name in blocks_in(sch.get(io)):
        succeeds(sch, partial(vectorize_block, sch, name))
    if skips:
        _skips(chain, ko)
    return batch, io


def _in_panels(chain: Chain, skips: bool, itemsize: int) -> Loops:
    """The vectors run along a panel of queries, so the softmax needs no sum across lanes, and K and
    V no packing.
    """
    sch, axes, cpu = chain.sch, chain.axes[chain.leader], host()
    lanes, keys, stored = (
        cpu.vector_bytes // itemsize,
        chain.extent(chain.leader, axes.key),
        set(sch.program.buffers),
    )
    head = math.prod(chain.extent(chain.output, axis) for axis in chain.axes[chain.output].own)
    tiles = [(cpu.vector_registers // 4, 3), (cpu.vector_registers * 3 // 8, 2)]
    height, vectors = sch.sample_categorical(tiles, name="register_tile")
    width = even_part(chain.extent(chain.leader, axes.query), vectors * lanes, lanes)
    length = even_part(keys, sch.sample_categorical([128, 32, 64, 256], name="keys"), height)

    chain.pad(lanes)
    batch, (io, ko), (ii, ki) = chain.tiled(width, length)
    sch.reorder(ki, ii)
    masked = chain.fuse(ko)
    results = chain.finish(io)
    is_tested = skips and _skip_what_is_proved(chain, ko)
    queries = dict.fromkeys(
        blocks_in(sch.get(io)), axes.query or ""
    )  # the name of that axis in each block
    for name in chain.normalisers[1:]:  # the weights are summed as they are made
        for weights in [
            one for one in sch.get_producers(name) if axes.key in sch.get(one).bindings
        ][:1]:
            succeeds(sch, partial(sch.compute_at, weights, sch.get_loops(name)[-2]))

    # A few keys at a time: their scores stay in registers until they are masked.
    few, _ = sch.split(ki, [None, height])
    for name in dict.fromkeys((masked, *chain.products)):
        queries[name] = _axis_behind(sch, name, queries)
        sch.compute_at(name, few, preserve_unit_loops=True, whole_tiles=name in chain.products)
    for name in chain.products:
        for load in (
            load
            for load in dict.fromkeys(reads(sch.get(name)))
            if Var(queries[name]) in load.indices
        ):
            copy = (
                load.buffer
                if load.buffer not in stored
                else sch.cache_read(name, load.buffer, "local").name
            )
            queries[copy] = _axis_behind(sch, copy, queries)
            sch.compute_at(copy, io, preserve_unit_loops=True)
    for name in blocks_in(sch.get(io)):
        if name in results:
            succeeds(sch, partial(vectorize_block, sch, name))
        else:
            _along_queries(sch, name, queries[name], few, height * (name == chain.output))
    sch.fission(few, after=masked)  # the running maxima would take registers from the tile

    # Several panels take each tile of K and V in turn, unless all of those stay in the cache
    # anyway.
    is_long = (
        2 * keys * head * itemsize > cpu.cache_bytes[1] // 2
        and likely_extent(sch, *batch, io) >= 16 * cpu.threads
    )
    if is_tested:
        _skips(chain, ko)
    elif (
        panels := sch.sample_categorical([1, 2, 4, 8], default=4 if is_long else 1, name="panels")
    ) > 1:
        io, panel = sch.split(io, [None, panels])
        sch.reorder(ko, panel)
    return batch, io


def _skip_what_is_proved(chain: Chain, tiles: LoopHandle) -> bool:
    """Skips whole tiles, and the rest of one that a mask cuts.

    Says whether that takes a test at run time, and so must wait.
    """
    sch, trial = chain.sch, chain.sch.copy()
    with trial.attempt():
        trial.skip_neutral(tiles, assume_finite=chain.values)
    if len(trial.get_loops(chain.leader)) > len(sch.get_loops(chain.leader)):
        return True
    vars(sch).update(vars(trial))
    for name in (*chain.normalisers[1:], chain.output):
        loops = sch.get_loops(name)
        with sch.attempt():
            sch.skip_neutral(loops[loops.index(tiles) + 1], assume_finite=chain.values)
            if len(sch.get_loops(name)) > len(loops):
                raise ScheduleError("a test for each key would cost more than it saves")
    return False


def _axis_behind(sch: Schedule, producer: str, axes: dict[str, str]) -> str:
    """The axis of a block that one of these axes of its readers runs along."""
    target = sch.get(producer).target
    for name, axis in axes.items():
        for load in reads(sch.get(name)):
            if load.buffer == target.buffer and Var(axis) in load.indices:
                return str(target.indices[load.indices.index(Var(axis))])
    raise ScheduleError(f"block {producer} is not indexed plainly by the queries")


def _along_queries(sch: Schedule, name: str, axis: str, few: LoopHandle, height: int) -> None:
    """Vectorizes a block along an axis, and stores its result with that last.

    `height` rows of it may share the loads.
    """
    block, loops = sch.get(name), sch.get_loops(name)
    own = [
        loop
        for at, loop in enumerate(loops)
        if all(blocks_in(sch.get(one)) == [name] for one in loops[at:])
    ]
    along = [loop for loop in own if loop.name in variables(block.bindings.get(axis, ()))]
    if len(along) != 1 or Var(axis) not in block.target.indices:
        raise ScheduleError(f"no one loop of block {name} runs along the queries")
    spatial = variables(accesses(block)[0])
    outer, terms = (
        [loop for loop in own if loop not in along and (loop.name in spatial) == side]
        for side in (True, False)
    )
    rows: list[LoopHandle] = []
    if height and outer:
        outer[-1], *rows = sch.split(outer[-1], [None, height])
    elif few in loops:
        outer, terms, rows = ([], terms, outer) if outer else ([], [], terms)
    sch.reorder(*outer, *terms, *rows, *along)
    for loop in rows:
        sch.unroll(loop)
    sch.vectorize(along[0])
    at = block.target.indices.index(Var(axis))
    if at < len(block.target.indices) - 1 and not sch.program.buffers[block.target.buffer].layout:
        sch.transform_layout(block.target.buffer, lambda *i: (*i[:at], *i[at + 1 :], i[at]))
