"""Vectors for a result whose rows are a few values that alternate, as a pixel's channels do."""

import math

from tir.ir.arith import stride
from tir.ir.expr import Load, Op, Var
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import touched
from tir.schedule.estimates import vector_lanes
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.cpu.transposes import in_transposed_tiles, last_transposed
from tir.schedule.rules.cpu.vectors import FEW_TERMS, last_along, perfectly_nested, require_gain
from tir.schedule.rules.nests import handle, is_fixed, is_innermost, likely_extent
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses
from tir.targets.target import Target

MOST_CHANNELS = 4
LEAST_PIXELS = 32  # in a row


def mixes_channels(sch: Schedule, block: Block) -> bool:
    """Whether a reduction gives each of many pixels a few channels, from a few terms."""
    loops, result = sch.get_loops(block.name), accesses(block)[0]
    terms = [loop for loop in loops if loop.name not in variables(result)]
    channels = last_along(loops, [result])
    pixels = [loop for loop in loops if _is_pixel(result, loop)]
    if channels is None or not is_fixed(sch, channels, *terms):
        return False
    most = max(likely_extent(sch, channels), likely_extent(sch, *terms))
    return most <= MOST_CHANNELS and likely_extent(sch, *pixels) >= LEAST_PIXELS


def vectorize_across_channels(sch: Schedule, cpu: Target, name: str) -> None:
    block, loops = sch.get(name), sch.get_loops(name)
    result = accesses(block)[0]
    channels = last_along(loops, [result])
    if channels is None or any(sch.get(loop).kind == "vectorized" for loop in loops):
        return
    loop = sch.get(channels)
    window = [handle(one) for one in find(loop.body, For) if one.var not in variables(result)]
    if loop.kind != "serial" or not is_fixed(sch, *window):
        return
    if likely_extent(sch, *window) > FEW_TERMS:
        return
    loads = [load for one in find(loop, Block) for load in accesses(one)]
    period = _period(loads, channels.name)
    is_plain = is_innermost(loop) and not any(one.when or one.where for one in find(loop, Block))
    if 1 < period <= MOST_CHANNELS and is_plain and not touched([x.indices for x in loads]):
        # As in an upsampling, `x // 2` runs along memory if x takes two steps at a time.
        band = perfectly_nested(sch, loops)[:-1]
        columns, phases = sch.split(channels, [None, period], absolute=True)
        if rows := last_transposed(band, columns, accesses(sch.get(name))[1:]):
            lanes = vector_lanes(cpu, result.dtype)
            in_transposed_tiles(sch, name, [*band, columns], rows, columns, lanes)
            sch.unroll(phases)
        else:
            _vectorize(sch, columns)
        return
    if not is_fixed(sch, channels) or likely_extent(sch, channels) > MOST_CHANNELS:
        return
    spatial = [at for at, one in enumerate(loops) if one.name in variables(result)]
    band = perfectly_nested(sch, loops[: spatial[-1] + 1])
    found = [one for one in band if _is_pixel(result, one) and sch.get(one).kind == "serial"]
    if channels not in band or not found or likely_extent(sch, pixels := found[0]) < LEAST_PIXELS:
        return
    sch.reorder(*(one for one in band if one not in (pixels, channels)), pixels, channels)
    if all(_is_dense(sch, load, pixels, channels) for load in loads):
        pixels = sch.fuse(pixels, channels)
    else:
        require_gain(cpu, sch.get(pixels), vector_lanes(cpu, result.dtype))
    _vectorize(sch, pixels)


def _vectorize(sch: Schedule, loop: LoopHandle) -> None:
    for inner in find(sch.get(loop).body, For):
        sch.unroll(handle(inner))
    sch.vectorize(loop)


def _period(loads: list[Load], var: str) -> int:
    """After how many steps of a variable each quotient in the indices has grown by a constant."""
    divisors = [
        node.args[1]
        for node in find([load.indices for load in loads], Op)
        if node.name == "//" and stride(node.args[0], var)
    ]
    return math.lcm(*(one for one in divisors if isinstance(one, int)))


def _is_pixel(result: Load, loop: LoopHandle) -> bool:
    return len(result.indices) > 1 and stride(result.indices[-2], loop.name) == 1


def _is_dense(sch: Schedule, load: Load, pixels: LoopHandle, channels: LoopHandle) -> bool:
    """Whether an access stands still, or runs through all the channels of successive pixels."""
    if not variables(load) & {pixels.name, channels.name}:
        return True
    count = sch.program.buffers[load.buffer].shape[-1]
    has_all = load.indices[-1] == Var(channels.name) and count == sch.get(channels).extent
    is_alone = not variables(load.indices[:-2]) & {pixels.name, channels.name}
    return has_all and is_alone and _is_pixel(load, pixels)
