"""The stages of an image pipeline, computed tile by tile, so that no whole image is stored."""

from collections.abc import Callable, Iterator

from tir.analysis.frozen import depends_only_on
from tir.ir.expr import Load
from tir.ir.stmt import Block
from tir.ir.traversal import find, variables
from tir.ir.tree import holding, reads, touched
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.cpu.rows import JAMMED
from tir.schedule.rules.cpu.vectors import FEW_TERMS
from tir.schedule.rules.nests import (
    blocks_in,
    is_fixed,
    is_unscheduled,
    is_unscheduled_nest,
    likely_extent,
    one_proof_budget,
)
from tir.schedule.rules.tile_sizes import even_part
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses
from tir.targets.target import Target

ROWS = 4 * JAMMED  # of a tile; its stages compute a few more, which the next computes again
LEAST_SIDE = 16


def each_last_stage(sch: Schedule) -> Iterator[Block]:
    """From the end, so that a pipeline is met at its result."""
    for name in reversed(blocks_in(sch.program.body)):
        if is_unscheduled(sch, name) and is_stage(sch, name):
            yield sch.get(name)


def is_stage(sch: Schedule, name: str) -> bool:
    """Whether a block is alone in its nest, and computes each element from a few others."""
    loops = sch.get_loops(name)
    if len(loops) < 2 or blocks_in(nest := sch.get(loops[0])) != [name]:
        return False
    block = sch.get(name)
    summed = [loop for loop in loops if loop.name not in variables(accesses(block)[0])]
    is_short = is_fixed(sch, *summed) and likely_extent(sch, *summed) <= FEW_TERMS
    is_direct = not touched([load.indices for load in accesses(block)])
    is_plain = is_direct and block.target.buffer not in touched(reads(block))
    return is_short and is_plain and is_unscheduled_nest(nest) and bool(block.over) == bool(summed)


def schedule(sch: Schedule, cpu: Target, last: Block) -> None:
    """It leaves the threads and the vectors to the rule for loops."""
    stages = stages_of(sch, last)
    loops = sch.get_loops(last.name)
    kept = variables(accesses(last)[0])
    long = [x for x in loops if x.name in kept and likely_extent(sch, x) >= LEAST_SIDE]
    if len(long) < 2 or not _has_window([last, *stages], {one.target.buffer for one in stages}):
        return
    rows, columns = long[-2:]
    inline_sums(sch, stages, into=last.name)
    stages = stages_of(sch, sch.get(last.name))
    height = sch.sample_categorical([12, ROWS, 48, 96], default=ROWS, name=f"{last.name}.strip")
    point_bytes = sum(stage.target.dtype.bytes for stage in stages)
    room = cpu.cache_bytes[1] // 2 // (height * point_bytes)
    with one_proof_budget(sch.get(loops[0])):
        outer, inner = _around_and_inside(sch, last, stages, loops[: loops.index(rows)])
        strips, rows = sch.split(rows, [None, height])
        tiles = [strips]
        if likely_extent(sch, columns) > room or not is_fixed(sch, columns):
            extent = sch.get(columns).extent
            width = even_part(extent, room, 32) if isinstance(extent, int) else room // 32 * 32
            if width % 256 == 0:  # the rows of a stage would share a few sets of the cache
                width += 32
            tiles.append(sch.split(columns, [None, width])[0])
        sch.reorder(*outer, *tiles, *inner, rows)
        for stage in stages:
            sch.compute_at(stage.name, tiles[-1], preserve_unit_loops=True)


def inline_sums(sch: Schedule, stages: list[Block], into: str | None = None) -> None:
    """Joins each short sum to its one reader, if that only works on the result."""
    for stage in stages:
        names = [one.name for one in sch.get_consumers(stage.name)]
        if not stage.over or len(names) != 1:
            continue
        reader = sch.get(names[0])
        uses = {load for load in reads(reader) if load.buffer == stage.target.buffer}
        is_turned = any(load.indices[-1] != reader.target.indices[-1] for load in uses)
        if len(uses) == 1 and not reader.over and (reader.name == into if into else not is_turned):
            if sch.sample_categorical([True, False], name=f"{stage.name}.inline"):
                sch.compute_inline(stage.name)


def stages_of(
    sch: Schedule, last: Block, may_join: Callable[[Schedule, str], bool] = is_stage
) -> list[Block]:
    """The producers of temporaries that nothing outside the pipeline reads, consumers first.

    What is computed from frozen arguments alone stays outside, where it runs only once.
    """
    program, members = sch.program, [last]
    for member in members:  # it grows as they are found
        for buffer in filter(program.is_temporary, sorted(touched(reads(member)))):
            users = [one for one in find(holding(program, buffer), Block) if buffer in touched(one)]
            producer, *readers = users
            is_inside = all(one in members and one.target.buffer != buffer for one in readers)
            is_frozen = depends_only_on(program, buffer, sch._frozen)
            if producer not in members and is_inside and not is_frozen:
                if may_join(sch, producer.name):
                    members.append(producer)
    return members[1:]


def _has_window(blocks: list[Block], buffers: set[str]) -> bool:
    """Whether some block reads several elements of one of these for each of its own."""
    for block in blocks:
        result, *sources = accesses(block)
        loads: list[Load] = [load for load in dict.fromkeys(sources) if load.buffer in buffers]
        if len(loads) > len(touched(loads)) or variables(loads) - variables(result):
            return True
    return False


def _around_and_inside(
    sch: Schedule, last: Block, stages: list[Block], leading: list[LoopHandle]
) -> tuple[list[LoopHandle], list[LoopHandle]]:
    """A leading loop that no stage follows, such as one over channels, shares a tile's stages."""
    buffers = {stage.target.buffer for stage in stages}
    followed = variables([load for load in accesses(last) if load.buffer in buffers])
    outer = [loop for loop in leading if loop.name in followed]
    return outer, [loop for loop in leading if loop not in outer]
