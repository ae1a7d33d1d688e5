"""The order proof: no two executions that touch one element, one of them writing, change order or race."""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from tir.analysis.dataflow import changed_dataflow, is_private
from tir.analysis.formula import IN, OUT, Relation, all_hold, equal, named, relation
from tir.analysis.sites import Access, Site, conflicts, runs_before, same_iteration, site_of, sites
from tir.analysis.unravel import is_piece, visible_vars
from tir.analysis.witness import Witness, caveat
from tir.expr import Expr, Var
from tir.stmt import Block, For, Program
from tir.tree import Path


def _access_pairs(among: Sequence[Site], updates_commute: bool) -> Iterator[tuple[Site, Access, Site, Access]]:
    """The ordered pairs of accesses to one buffer whose order can matter."""
    changed = {site.model.block.target.buffer for site in among}
    for buffer in sorted(changed):
        # Writes come first, so that of several faults, a flow of data is the one reported.
        uses = sorted(
            ((site, access) for site in among for access in site.accesses(buffer)), key=lambda use: use[1].kind == "read"
        )
        for (first, a), (second, b) in itertools.product(uses, uses):
            commute = a.kind == b.kind == "update" and first.model.block.reducer == second.model.block.reducer
            if not a.kind == b.kind == "read" and not (commute and updates_commute):
                yield first, a, second, b


def changed_order(before: Program, after: Program, blocks: Collection[str], moved: Mapping[str, Expr] = {}) -> str | None:
    """A dependence among `blocks` that a rearrangement of their loops would break, in words, or None.

    An execution keeps the values of its loops' variables, but for those whose new values `moved` gives.
    """
    old = [site for site in sites(before, *blocks) if any(map(site.belongs_to, blocks))]
    new = {site.name: site for site in sites(after, *blocks)}
    becomes: dict[str, Relation] = {}
    for site in old:
        model, other = site.model, new[site.name].model
        primed = [f"{var}'" for var in other.vars]
        pairs = relation(all_hold(equal(primed, [moved.get(var, Var(var)) for var in other.vars])), model.vars, primed)
        becomes[site.name] = pairs
        if not (lost := model.instances.subtract(pairs.apply_range(other.instances))).is_empty():
            witness = Witness(named(lost, model.vars, model.axis_vars))
            return f"{witness.sizes()}{witness.execution(model)} would no longer run.{caveat(model.accesses[-1])}"

    excused: set[str] = set()
    for first, a, second, b in _access_pairs(old, updates_commute=True):
        if a.buffer in excused:
            continue
        flipped = runs_before(new[second.name], new[first.name]).reverse()
        flipped = becomes[first.name].apply_range(flipped).apply_range(becomes[second.name].reverse())
        broken = conflicts(a, b).intersect(runs_before(first, second)).intersect(flipped)
        if not broken.is_empty():
            # A temporary's storage may be reused in another order, as long as each read still gets the same value.
            if before.is_temporary(a.buffer) and changed_dataflow(before, after, [a.buffer]) is None:
                excused.add(a.buffer)
                continue
            return f"{Witness.of_pair(broken, first.model, second.model).dependence(a, b)}; it would now run first.{caveat(a, b)}"
    return None


@functools.lru_cache(maxsize=4096)
def _carried(first: Access, second: Access, depth: int) -> Relation | None:
    """The pairs of executions that touch one element in an earlier and a later iteration of the loop at `depth`."""
    pairs = same_iteration(conflicts(first, second), depth).order_lt(IN, depth, OUT, depth)
    return None if pairs.is_empty() else pairs


def race(program: Program, loop: For, updates_commute: bool, private: set[str] | None = None) -> str | None:
    """Two iterations of a loop that may not run at the same time, in words, or None.

    `private` collects the temporaries that are no race only because each iteration can have its own.
    """
    inside = [site for site in sites(program, loop.id) if site.depth_of(loop.id) is not None]
    private = set() if private is None else private
    for first, a, second, b in _access_pairs(inside, updates_commute):
        depth = first.depth_of(loop.id)
        assert depth is not None
        if a.buffer in private or (racing := _carried(a, b, depth)) is None:
            continue
        if is_private(program, a.buffer, loop.id):
            private.add(a.buffer)
            continue
        advice = " To run a reduction on threads, rfactor its loop first." if a.kind == b.kind == "update" else ""
        words = Witness.of_pair(racing, first.model, second.model).dependence(a, b)
        return f"{words}; the two would run at the same time in loop {loop.var}.{caveat(a, b)}{advice}"
    return None


def staging_depth(program: Program, block: Block, path: Path, loads: Collection[str], stores: bool, own: bool) -> tuple[int, str]:
    """How many of a block's loops must stay around copies that read `loads` early and, if `stores`, write its result late.

    With `own`, the block's dependences on itself count too. The text gives the dependence that forbids one loop fewer.
    """
    mine = [site for site in sites(program, block.name) if site.belongs_to(block.name)]
    found: list[tuple[Site, Access, Site, Access]] = []
    for site, other in itertools.product(mine, sites(program, block.name)):
        if (own or other not in mine) and site.shared_loops(other):
            write, theirs = site.model.accesses[-1], other.model.accesses[-1]
            itself = other in mine
            if theirs.buffer in loads:
                found += [
                    (other, theirs, site, access)
                    for access in site.accesses(theirs.buffer)
                    if not itself or access.kind == "read"
                ]
            if stores:
                found += [
                    (site, write, other, access) for access in other.accesses(write.buffer) if not itself or access.kind == "read"
                ]
    reason = ""
    for kept in range(len(path)):
        if kept and is_piece(path[kept - 1]):
            continue  # between the pieces of a fused loop
        depth = len(visible_vars(path[:kept]))
        for first, a, second, b in found:
            pairs = conflicts(a, b).intersect(runs_before(first, second))
            if first.shared_loops(second) > depth and not (pairs := same_iteration(pairs, depth)).is_empty():
                reason = f"{Witness.of_pair(pairs, first.model, second.model).dependence(a, b)}.{caveat(a, b)}"
                break
        else:
            return kept, reason
    return len(path), reason


def early_read(program: Program, block: str, buffers: Collection[str]) -> str | None:
    """A read by a block of an element of one of these buffers that is written again later, in words."""
    reader = site_of(program, block)
    for buffer in sorted(buffers):
        for writer in sites(program, buffer):
            write = writer.model.accesses[-1]
            for read in reader.accesses(buffer) if write.buffer == buffer else ():
                if (
                    read.kind == "read"
                    and not (pairs := conflicts(read, write).intersect(runs_before(reader, writer))).is_empty()
                ):
                    words = Witness.of_pair(pairs, reader.model, writer.model).dependence(read, write)
                    return f"{words} first.{caveat(read, write)}"
    return None
