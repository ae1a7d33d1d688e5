"""Attention's tiles on a GPU: scores and sums in registers, and Q, K and V in shared memory."""

from dataclasses import dataclass
from typing import NamedTuple

from tir.analysis.facts import Facts
from tir.errors import ScheduleError
from tir.ir.arith import stride
from tir.ir.expr import Load, Var, op
from tir.ir.traversal import variables
from tir.ir.tree import holding, reads, substitute, touched, written
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.attention import Chain
from tir.schedule.rules.gpu.hardware import ASYNC_BYTES
from tir.schedule.rules.nests import own_loops
from tir.schedule.schedule import Schedule


class SharedTile(NamedTuple):
    """A tile of an operand in shared memory."""

    copy: str  # the block that fills it, and its buffer
    axes: tuple[str, str]  # the product's axes that run down and across it
    dimensions: tuple[int, int]  # where its buffer has those
    is_aligned: bool  # whether an asynchronous copy can read its rows


class Product(NamedTuple):
    """`C[i, j] += left[i, k] * right[k, j]`, where i is the query."""

    block: str
    i: str
    j: str
    k: str
    left: SharedTile | None  # None for the weights, which are in registers
    right: SharedTile
    is_result_transposed: bool

    def order(self, in_registers: str) -> str:
        """As in the intrinsics' names. `in_registers` is the letter for the weights."""
        left = in_registers
        if self.left:
            left = "n" if self.left.axes[0] == self.i else "t"
        right = "n" if self.right.axes[0] == self.k else "t"
        return f"{left}{right}t" if self.is_result_transposed else f"{left}{right}"


@dataclass(frozen=True)
class Tiles:
    batch: list[LoopHandle]
    query_tiles: LoopHandle
    key_tiles: LoopHandle
    products: tuple[Product, ...] = ()


def head_size(chain: Chain, product: str) -> int:
    return chain.extent(product, chain.axes[product].head[0])


def loop_along(sch: Schedule, block: str, axis: str) -> LoopHandle:
    """The innermost loop along an axis of a block."""
    moving = variables(sch.get(block).bindings[axis])
    loops = [loop for loop in own_loops(sch, block) if loop.name in moving]
    if not loops:
        raise ScheduleError(f"block {block} has no loop of its own along {axis}")
    return loops[-1]


def copy_loops(sch: Schedule, tile: SharedTile) -> list[LoopHandle]:
    """Those that run down and across a tile."""
    indices = sch.get(tile.copy).target.indices
    return [loop_along(sch, tile.copy, str(indices[at])) for at in tile.dimensions]


def fuse_all(chain: Chain, key_tiles: LoopHandle, rows: LoopHandle) -> None:
    """The scores are computed in `key_tiles`, and the results in `rows`, which is around that."""
    for name in chain.fuse(key_tiles, base_two=True):
        chain.sch.compute_at(name, key_tiles, whole_tiles=True)
    chain.finish(rows)


def in_groups(chain: Chain, axis: str, groups: int, rows: int, keys: int, depth: int) -> Tiles:
    """Each of a block's groups of threads, which are bound to `axis`, has `rows` queries to itself.

    A step takes `keys` keys, and a head is padded to a multiple of `depth`.
    """
    sch = chain.sch
    separated = _separate_operands(chain, depth)
    unpadded = set(sch.program.buffers)
    chain.pad(groups * rows, keys, depth)
    origins = _Origins(set(sch.program.buffers) - unpadded, separated)

    tiling = chain.tile(groups * rows, keys)
    group = sch.split(tiling.queries, [None, rows])[0] if rows > 1 else tiling.queries
    sch.reorder(group, tiling.key_tiles)
    fuse_all(chain, tiling.key_tiles, group)
    for buffer in sorted(written(sch.get(group))):
        if sch.program.is_temporary(buffer) and len(holding(sch.program, buffer)) == 1:
            sch.set_scope(buffer, "local")
    products = tuple(_product(chain, name, origins) for name in (*chain.products, chain.output))
    sch.bind(group, axis)

    # An inner loop of one iteration holds all the work, so that every copy lands before it.
    key_tiles, _ = sch.split(tiling.key_tiles, [None, 1])
    for product in products:
        sch.compute_at(product.right.copy, key_tiles, whole_tiles=True)
        if product.left:
            sch.compute_at(product.left.copy, tiling.query_tiles, whole_tiles=True)
    return Tiles(tiling.batch, tiling.query_tiles, key_tiles, products)


class _Origins(NamedTuple):
    """The buffers that earlier steps have made."""

    pads: set[str]
    separated: set[str]


def _separate_operands(chain: Chain, depth: int) -> set[str]:
    """Copies operands that are slices of one buffer, or whose heads have no room for padding."""
    copies: set[str] = set()
    for name in (*chain.products, chain.output):
        loads, axes = list(set(reads(chain.sch.get(name)))), chain.axes[name]
        head = axes.head[0]
        indices = [index for load in loads for index in load.indices if head in variables(index)]
        are_heads_adjacent = any(index != Var(head) for index in indices)
        share_a_buffer = len(touched(loads)) < len(loads)
        if share_a_buffer or (are_heads_adjacent and head_size(chain, name) % depth):
            stages = chain.sch.reindex(name, [[axes.key], axes.head])
            copies.update(stage.name for stage in stages.reads)
    return copies


def _product(chain: Chain, name: str, origins: _Origins) -> Product:
    sch, block = chain.sch, chain.sch.get(name)
    if name == chain.output:  # fusion has given it the leader's axes
        axes = chain.axes[chain.leader]
        i, j, k = axes.query or "", block.axes[-1].name, axes.key
    else:
        axes = chain.axes[name]
        i, j, k = axes.query or "", axes.key, axes.head[0]
    loads = list(dict.fromkeys(reads(block)))
    lefts = [load for load in loads if i in variables(load)]
    rights = [load for load in loads if j in variables(load)]
    if len(lefts) != 1 or len(rights) != 1:
        raise ScheduleError(f"block {name} is no product of two operands")

    left = None if name == chain.output else _shared_tile(sch, name, lefts[0], (i, k), origins)
    right = _shared_tile(sch, name, rights[0], (k, j), origins)
    is_transposed = _dimensions_of(block.target, i)[0] > _dimensions_of(block.target, j)[0]
    return Product(name, i, j, k, left, right, is_transposed)


def _dimensions_of(load: Load, axis: str) -> list[int]:
    return [at for at, index in enumerate(load.indices) if axis in variables(index)]


def _shared_tile(
    sch: Schedule, product: str, load: Load, axes: tuple[str, str], origins: _Origins
) -> SharedTile:
    first, second = (_dimensions_of(load, axis) for axis in axes)
    if len(first) != 1 or len(second) != 1 or first == second:
        raise ScheduleError(f"the part of {load.buffer} that a tile reads is no matrix")
    down, across = sorted(first + second)
    if down != first[0]:
        axes = axes[1], axes[0]

    copy = load.buffer
    if copy not in origins.pads:
        copy = sch.cache_read(product, copy, "shared").name
    sch.set_scope(copy, "shared")
    source, buffers = reads(sch.get(copy))[0].buffer, sch.program.buffers
    if source in origins.separated and buffers[source].shape[-1] == buffers[copy].shape[-1]:
        sch.compute_inline(source)  # no row grew, so the operand can be read where it is
    block = sch.get(copy)
    is_aligned = _has_aligned_runs(sch, reads(block)[0], str(block.target.indices[across]))
    return SharedTile(copy, axes, (down, across), is_aligned)


def _has_aligned_runs(sch: Schedule, load: Load, axis: str) -> bool:
    """Whether the runs along an axis are contiguous, and start where asynchronous copies can."""
    buffer, last = sch.program.buffers[load.buffer], load.indices[-1]
    if buffer.layout or stride(last, axis) != 1:
        return False
    facts, multiple = Facts.of(sch.program), ASYNC_BYTES // load.dtype.bytes
    offsets = (buffer.shape[-1], substitute(last, {axis: 0}))
    return all(facts.proves(op("==", offset % multiple, 0)) for offset in offsets)
