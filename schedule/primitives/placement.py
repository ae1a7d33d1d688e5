"""Primitives that move a block into another's loops."""

from dataclasses import replace

from tir.analysis.regions import Region, instances_named, instances_needed, instances_ready
from tir.analysis.sites import Site, site_of, sites
from tir.analysis.unravel import is_piece
from tir.errors import ScheduleError
from tir.ir.inits import init_name
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import THREAD_AXES, Axis, Block, For, Unravel
from tir.ir.traversal import find, variables
from tir.ir.tree import Path, holding, nest, path_to, paths, reads, swap
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.nests import Cover
from tir.schedule.proposals import Recomputed


@primitive(Recomputed)
def compute_at(
    program: Program,
    block: Block,
    loop: For,
    preserve_unit_loops: bool = False,
    *,
    whole_tiles: bool = False,
) -> Proposing[None]:
    """Moves a producer into a loop of its consumers.

    Each iteration computes just the elements that it reads, again if an earlier one did too. The
    block's loops must be affine, and are replaced by one for each axis; those of extent 1 are left
    out unless `preserve_unit_loops` is set. A "shared" buffer covers what all threads of a block
    read. With `whole_tiles`, an element in the arm of a conditional counts as read even where a
    mask or padding takes the other. Refused if any read, or the caller, would get another value.

        for i in range(8):                  for io in range(2):
            T[i] = A[i] * 2                     for i in range(4):
        for io, ii in tir.grid(2, 4):   =>          T[io * 4 + i] = A[io * 4 + i] * 2
            ...                                 for ii in range(4): ...
    """
    path = _path_into(program, block, loop)
    regions = instances_needed(program, block, path)
    if whole_tiles and not regions[block.name].is_empty():
        regions = {
            name: instances_named(program, name, path, region) for name, region in regions.items()
        }
    if program.buffers[block.target.buffer].scope == "shared":
        threads = [one.var for one in path if isinstance(one, For) and one.axis in THREAD_AXES]
        regions = {name: region.over_all(threads) for name, region in regions.items()}
    consumers = [
        site.name
        for site in sites(program, block.name, loop.id)
        if site.depth_of(path[-1].id) is not None and _consumes(site, block)
    ]
    if not consumers:
        raise ScheduleError(
            f"no other block in loop {loop.var} reads {block.target.buffer}; to move a consumer,"
            " use reverse_compute_at"
        )
    spatial = regions.get(init_name(block.name), regions[block.name])
    moved = _covering(program, block, path, spatial, regions[block.name], [], preserve_unit_loops)
    yield Recomputed(_inserted(program, block, moved, path, consumers, after=False))


def _consumes(site: Site, producer: Block) -> bool:
    if site.belongs_to(producer.name):
        return False
    return any(access.kind == "read" for access in site.accesses(producer.target.buffer))


@primitive(Recomputed)
def reverse_compute_at(
    program: Program, block: Block, loop: For, preserve_unit_loops: bool = False
) -> Proposing[None]:
    """Moves a consumer into a loop of its producers.

    Each of its instances runs in the iteration that finishes its inputs. A reduction may move under
    one of its own reduction loops. Refused if any read, or the caller, would get another value.

        for io, ii in tir.grid(2, 4):          for io in range(2):
            T[io * 4 + ii] = ...         =>        for ii in range(4): T[io * 4 + ii] = ...
        for j in range(8):                         for j in range(4):
            B[j] = T[j] + 1                            B[io * 4 + j] = T[io * 4 + j] + 1
    """
    path = _path_into(program, block, loop)
    inputs = {load.buffer for load in reads(block)} - {block.target.buffer}
    producers = [other.name for other in find(loop, Block) if other.target.buffer in inputs]
    if not producers:
        raise ScheduleError(
            f"no block in loop {loop.var} writes what block {block.name} reads; to move a producer,"
            " use compute_at"
        )
    region = instances_ready(program, block, path)
    moved = _covering(program, block, path, region, region, list(region.outer), preserve_unit_loops)
    yield Recomputed(_inserted(program, block, moved, path, producers, after=True))


def _path_into(program: Program, block: Block, loop: For) -> Path:
    """The loops that will be around a block once it has moved into this one."""
    if not site_of(program, block.name).model.exact:
        raise ScheduleError(
            f"the loops of block {block.name} depend on data or are not affine, so they cannot be"
            " derived anew"
        )
    path = (*path_to(program, loop), loop)
    if not is_piece(loop):
        return path
    if not isinstance(loop.body[0], Unravel):
        raise ScheduleError(
            f"what an iteration of loop {loop.var} covers is not affine, as its parts have symbolic"
            " extents; split by a constant"
        )
    return (*path, loop.body[0])


def _covering(
    program: Program,
    block: Block,
    path: Path,
    spatial: Region,
    whole: Region,
    reducing: list[str],
    keep_unit_loops: bool,
) -> Stmt:
    """The block in new loops, which run through the `whole` region of its instances.

    `spatial` is the region of a reduction's init, which runs even where there is no term. The axes
    that the block reduces over may follow the outer loops named in `reducing`.
    """
    region_var = {axis: f"#{axis}" for axis in block.bindings}
    cover = Cover(program, path, keep_unit_loops)
    for axis, var in region_var.items():
        if axis not in block.over:
            cover.add(var, axis, spatial.window(var))
    if spatial is not whole:
        cover.restrict(spatial)

    # A loop that selects elements of the result cannot be a reduction loop too.
    selecting = variables(list(cover.values.values()))
    reducing = [var for var in reducing if var not in selecting]
    for axis in block.over:
        # With no outer reduction loop, even a unit loop must stay, to give the init its place.
        var = region_var[axis]
        cover.add(var, axis, whole.window(var, reducing), keep=not reducing)
    cover.restrict(whole)
    axes = tuple(Axis(axis, cover.values[var]) for axis, var in region_var.items())
    return nest(cover.loops, (replace(block, axes=axes, where=tuple(cover.guards)),))[0]


def _inserted(
    program: Program, block: Block, moved: Stmt, path: Path, neighbours: list[str], after: bool
) -> Program:
    """The program without `block`, and with `moved` in the innermost loop of `path`.

    It goes just before the first of the `neighbours`, or just `after` the last.
    """
    program = swap(program, block, ())
    host_id = path[-1].id
    host = next(
        stmt
        for stmt, _ in paths(holding(program, host_id))
        if isinstance(stmt, For | Unravel) and stmt.id == host_id
    )
    positions = [
        at
        for at, stmt in enumerate(host.body)
        if any(one.name in neighbours for one in find(stmt, Block))
    ]
    at = positions[-1] + 1 if after else positions[0]
    return swap(program, host, replace(host, body=(*host.body[:at], moved, *host.body[at:])))
