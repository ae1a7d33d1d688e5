"""Attention on a CPU. The vectors run along the queries, so the softmax needs no sum across lanes, and K and V no packing."""

from functools import partial

from tir.codegen.c.host import host
from tir.expr import Var
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.attention import Chain
from tir.schedule.rules.cpu_loops import vectorize_block
from tir.schedule.rules.steps import attempt, blocks_in, even_part, succeeds
from tir.schedule.schedule import Schedule
from tir.tree import reads, variables


def schedule(chain: Chain, skips: bool) -> None:
    sch, cpu, axes = chain.sch, host(), chain.axes[chain.leader]
    lanes = cpu.vector_bytes // max(sch.get(chain.output).target.dtype.bytes, 4)
    has_few_queries = chain.extent(chain.leader, axes.query) <= lanes // 2
    batch, queries, keys = _for_few_queries(chain) if has_few_queries else _in_panels(chain, lanes, cpu.vector_registers)
    for loop in (*batch, queries) if cpu.threads > 1 else ():
        with attempt(sch):
            sch.parallel(loop)
    if skips:
        with attempt(sch):
            sch.skip_neutral(keys, assume_finite=chain.values)


def _for_few_queries(chain: Chain) -> tuple[list[LoopHandle], LoopHandle, LoopHandle]:
    """K and V are read once, and the vectors run along their rows."""
    sch, axes = chain.sch, chain.axes[chain.leader]
    batch, (io, ko), _ = chain.tiled(chain.extent(chain.leader, axes.query), sch.sample_categorical([64, 32, 128], name="keys"))
    masked = chain.fuse(ko)
    for name in dict.fromkeys((masked, chain.scores)):
        sch.compute_at(name, ko)
    chain.finish(io)
    for name in blocks_in(sch.get(io)):
        succeeds(sch, partial(vectorize_block, sch, name))
    return batch, io, ko


def _in_panels(chain: Chain, lanes: int, registers: int) -> tuple[list[LoopHandle], LoopHandle, LoopHandle]:
    sch, axes = chain.sch, chain.axes[chain.leader]
    height, vectors = sch.sample_categorical([(registers // 4, 3), (registers * 3 // 8, 2)], name="register_tile")
    width = even_part(chain.extent(chain.leader, axes.query), vectors * lanes, lanes)
    length = even_part(chain.extent(chain.leader, axes.key), sch.sample_categorical([64, 32, 48, 128, 256], name="keys"), height)
    chain.pad(lanes)
    batch, (io, ko), (ii, ki) = chain.tiled(width, length)
    sch.reorder(ki, ii)
    masked = chain.fuse(ko)
    results = chain.finish(io)

    # A few keys at a time: their scores stay in registers until they are masked, and the maximum is taken at once.
    few, _ = sch.split(ki, [None, height])
    for name in dict.fromkeys((masked, chain.scores)):
        sch.compute_at(name, few, preserve_unit_loops=True, whole_tiles=name == chain.scores)
    for load in reads(sch.get(chain.scores)):
        if Var(chain.axes[chain.scores].query or "") in load.indices:
            is_padded = load.buffer.endswith("_pad") and sch.program.is_temporary(load.buffer)
            sch.compute_at(load.buffer if is_padded else sch.cache_read(chain.scores, load.buffer, "local"), io, True)

    for name in blocks_in(sch.get(io)):
        if name not in results:
            _along_queries(sch, name, io, few, height, is_output=name == chain.output)
    for name in results:
        succeeds(sch, partial(vectorize_block, sch, name))
    return batch, io, ko


def _along_queries(sch: Schedule, name: str, queries: LoopHandle, few: LoopHandle, height: int, is_output: bool) -> None:
    """Vectorizes a block along the queries, and stores its result with them last."""
    block, loops = sch.get(name), sch.get_loops(name)
    own = [loop for at, loop in enumerate(loops) if all(blocks_in(sch.get(one)) == [name] for one in loops[at:])]
    (axis,) = [axis for axis in block.axes if queries.name in variables(axis.value)]
    (along,) = [loop for loop in own if loop.name in variables(axis.value)]
    target = [
        loop
        for loop in own
        if loop != along and any(loop.name in variables(block.bindings[var]) for var in variables(block.target))
    ]
    terms, rows = [loop for loop in own if loop not in (along, *target)], []
    if is_output and target:
        target[-1], *rows = sch.split(target[-1], [None, height])
    elif few in loops:
        target, rows = [], target or terms
        terms = [loop for loop in terms if loop not in rows]
    sch.reorder(*target, *terms, *rows, along)
    for loop in rows:
        sch.unroll(loop)
    sch.vectorize(along)
    at = block.target.indices.index(Var(axis.name))
    if at < len(block.target.indices) - 1 and not sch.program.buffers[block.target.buffer].layout:
        sch.transform_layout(block.target.buffer, lambda *i: (*i[:at], *i[at + 1 :], i[at]))
