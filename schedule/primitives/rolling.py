"""The primitive that keeps just a sliding window of a temporary."""

from dataclasses import replace
from typing import NamedTuple

from tir.analysis.fills import writers
from tir.analysis.regions import first_runs, footprint
from tir.analysis.sites import element_vars, sites
from tir.analysis.unravel import is_piece
from tir.errors import ScheduleError
from tir.ir.expr import Expr, Var
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block
from tir.ir.traversal import rewrite, variables
from tir.ir.tree import path_to
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.nests import read_by_bounds
from tir.schedule.primitives.reuse import rehousing
from tir.schedule.proposals import Rehoused


class _Window(NamedTuple):
    """The part of a buffer that one iteration of a loop uses, along the axis on which it slides."""

    axis: int
    extent: int
    guards: dict[str, tuple[Expr, ...]]  # leave out what each writer did in earlier iterations


@primitive(Rehoused)
def rolling_buffer(program: Program, buffer: Buffer) -> Proposing[None]:
    """After `compute_at`, computes overlapping elements once, and keeps just the window in use.

    The buffer must be a temporary with no layout. The window rolls along the innermost loop whose
    iterations overlap, and must have a constant extent. That loop then carries a dependence, so it
    can no longer be parallel.

        for j in range(8):                    for j in range(8):
            for i in range(2):                    for i in range(2):
                T[j + i] = A[j + i]     =>            if i == 1 or j == 0:
            B[j] = T[j] + T[j + 1]                        T[(j + i) % 2] = A[j + i]
                                                  B[j] = T[j % 2] + T[(j + 1) % 2]
    """
    name = buffer.name
    if not program.is_temporary(name) or buffer.layout:
        raise ScheduleError(f"{name} must be a temporary with no layout")
    axis, extent, guards = _sliding_window(program, name)

    def guarded(block: Block) -> Block:
        return replace(block, where=(*block.where, *guards.get(block.name, ())))

    indices: list[Expr] = list(map(Var, element_vars(len(buffer.shape))))
    indices[axis] %= extent
    shape = (*buffer.shape[:axis], extent, *buffer.shape[axis + 1 :])
    program = replace(program, body=rewrite(program.body, guarded, Block))
    yield rehousing(program, buffer, shape, tuple(indices))


def _sliding_window(program: Program, name: str) -> _Window:
    users = [site for site in sites(program, name) if site.accesses(name)]
    accesses = [access for site in users for access in site.accesses(name)]
    producers = writers(program, name)
    are_exact = all(access.exact for access in accesses)
    if not producers or not are_exact or name in read_by_bounds(program.body):
        raise ScheduleError(
            f"which elements of {name} are used depends on data, so this assumes the worst"
        )
    if any(map(is_piece, path_to(program, producers[0]))):
        raise ScheduleError("a loop around it is part of a split or fusion of symbolic extents")

    shared_loops = min(users[0].shared_loops(site) for site in users)
    for depth in reversed(range(shared_loops)):
        outer = users[0].model.vars[: depth + 1]
        region = footprint(accesses, outer)
        guards = {block.name: first_runs(program, block.name, depth) for block in producers}
        if not any(guards.values()):
            continue  # this loop's iterations do not overlap
        for axis, (start, extent) in enumerate(map(region.window, region.names)):
            if outer[-1] in variables(start) and isinstance(extent, int):
                return _Window(axis, extent, guards)
    raise ScheduleError(
        f"no loop's iterations compute overlapping windows of {name} of constant extent; use"
        " compute_at first"
    )
