"""Sliding windows."""

from dataclasses import replace

from tir.analysis.regions import first_runs, footprint
from tir.analysis.sites import sites
from tir.analysis.unravel import is_piece
from tir.errors import ScheduleError
from tir.ir.arith import simplify
from tir.ir.expr import Load
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, rewrite, variables
from tir.ir.tree import path_to, touched
from tir.schedule.gate import Proposing, primitive
from tir.schedule.proposals import Rolled


@primitive(Rolled)
def rolling_buffer(program: Program, buffer: Buffer) -> Proposing[None]:
    """After `compute_at`, computes each element once where iterations overlapped, and keeps just
    the window in use.

    The window rolls along the innermost loop whose iterations overlap; its index is taken modulo
    the window's extent. That loop then carries a dependence, so it can no longer be parallel.
    """
    name = buffer.name
    if not program.is_temporary(name) or buffer.layout:
        raise ScheduleError(f"{name} must be a temporary with no layout")
    users = [site for site in sites(program, name) if site.accesses(name)]
    writers = [block for block in find(program.body, Block) if block.target.buffer == name]
    accesses = [access for site in users for access in site.accesses(name)]
    if (
        not writers
        or not all(access.exact for access in accesses)
        or name in touched([(one.start, one.stop) for one in find(program.body, For)])
    ):
        raise ScheduleError(
            f"which elements of {name} are used depends on data, so this assumes the worst"
        )
    if any(map(is_piece, path_to(program, writers[0]))):
        raise ScheduleError("a loop around it is part of a split or fusion of symbolic extents")
    for depth in reversed(range(min(users[0].shared_loops(site) for site in users))):
        outer = users[0].model.vars[: depth + 1]
        region = footprint(accesses, outer)
        windows = list(map(region.window, region.names))
        moving = [
            axis
            for axis, (start, extent) in enumerate(windows)
            if outer[-1] in variables(start) and isinstance(extent, int)
        ]
        guards = {block.name: first_runs(program, block.name, depth) for block in writers}
        if moving and any(guards.values()):
            break
    else:
        raise ScheduleError(
            f"no loop's iterations compute overlapping windows of {name} of constant extent; use"
            " compute_at first"
        )
    axis, extent = moving[0], windows[moving[0]][1]

    def wrapped(load: Load) -> Load:
        return replace(
            load,
            indices=tuple(
                simplify(one % extent) if at == axis else one for at, one in enumerate(load.indices)
            ),
        )

    rolled = rewrite(
        program,
        lambda block: replace(block, where=(*block.where, *guards.get(block.name, ()))),
        Block,
    )
    rolled = rewrite(rolled, lambda load: wrapped(load) if load.buffer == name else None, Load)
    shrunk = replace(
        buffer,
        real=(),
        shape=tuple(extent if at == axis else one for at, one in enumerate(buffer.shape)),
    )
    yield Rolled(
        rewrite(rolled, lambda one: shrunk if one.name == name else None, Buffer),
        name,
        axis,
        int(extent),
    )
