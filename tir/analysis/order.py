"""The order proof: no two executions that touch one element, one of them writing, change order or
race.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

from tir.analysis.dataflow import is_private
from tir.analysis.formula import IN, OUT, Relation, all_hold, equal, in_range, isl, relation
from tir.analysis.origins import Pairing
from tir.analysis.sites import (
    Access,
    Range,
    Site,
    conflicts,
    runs_before,
    same_iteration,
    site_of,
    sites,
)
from tir.analysis.unravel import is_piece, visible_vars
from tir.analysis.witness import Witness, caveat
from tir.ir.expr import Expr, Var
from tir.ir.program import Program
from tir.ir.stmt import Block, For
from tir.ir.traversal import variables
from tir.ir.tree import Path


def _access_pairs(
    among: Sequence[Site], updates_commute: bool
) -> Iterator[tuple[Site, Access, Site, Access]]:
    """The ordered pairs of accesses to one buffer whose order can matter."""
    changed = {site.model.block.target.buffer for site in among}
    for buffer in sorted(changed):
        # Writes come first, so that of several faults, a flow of data is the one reported.
        uses = sorted(
            ((site, access) for site in among for access in site.accesses(buffer)),
            key=lambda use: use[1].kind == "read",
        )
        for (first, a), (second, b) in itertools.product(uses, uses):
            commute = (
                a.kind == b.kind == "update"
                and first.model.block.reducer == second.model.block.reducer
            )
            if not a.kind == b.kind == "read" and not (commute and updates_commute):
                yield first, a, second, b


def changed_order(pairings: Sequence[Pairing], is_excused: Callable[[str], bool]) -> str | None:
    """A dependence between old executions whose new ones run in the other order, in words, or
    None.
    """
    parts: dict[Site, list[Pairing]] = {}
    for pairing in sorted(pairings, key=lambda one: one.old.position):
        parts.setdefault(pairing.old, []).append(pairing)
    is_kept = functools.cache(keeps_order)
    excused: set[str] = set()
    for first, a, second, b in _access_pairs(list(parts), updates_commute=True):
        for one, other in itertools.product(parts[first], parts[second]):
            if a.buffer in excused or is_kept(one, other):
                continue
            flipped = runs_before(other.new, one.new).reverse()
            flipped = flipped.apply_domain(_renaming(one, parts[first])).apply_range(
                _renaming(other, parts[second])
            )
            broken = conflicts(a, b).intersect(runs_before(first, second)).intersect(flipped)
            if broken.is_empty():
                continue
            if not is_excused(a.buffer):
                words = Witness.of_pair(broken, first.model, second.model).dependence(a, b)
                return f"{words}; it would now run first.{caveat(a, b)}"
            excused.add(a.buffer)
    return None


def _renaming(part: Pairing, parts: Sequence[Pairing]) -> Relation:
    """From new executions to old ones.

    Where the loops are only permuted, isl is faster without their bounds.
    """
    old, new = part.old.model.vars, part.new.model.vars
    if part.loops or len(parts) > 1 or set(old) != set(new):
        return part.to_old
    return _permutation(tuple(new), tuple(old))


@functools.lru_cache(maxsize=1024)
def _permutation(source: tuple[str, ...], target: tuple[str, ...]) -> Relation:
    primed = [f"{var}'" for var in target]
    return relation(all_hold(equal(primed, map(Var, target))), source, primed)


def keeps_order(one: Pairing, other: Pairing) -> bool:
    """Whether all executions of two blocks plainly keep their order, so that it does not matter
    what they touch.
    """
    if (one.old.position < other.old.position) != (one.new.position < other.new.position):
        return False
    if (one.old is other.old) != (one.new is other.new):
        return False
    old = one.old.model.vars[: one.old.shared_loops(other.old)]
    new = one.new.model.ranges[: one.new.shared_loops(other.new)]
    times = one.in_new_loops(tuple(map(Var, old)))
    if times != other.in_new_loops(tuple(map(Var, old))) or not variables(times) <= {
        loop.var for loop in new
    }:
        return False
    while times and new and times[0] == Var(new[0].var):
        times, new = times[1:], new[1:]
    while (
        times and new and times[-1] == Var(new[-1].var) and new[-1].var not in variables(times[:-1])
    ):
        times, new = times[:-1], new[:-1]
    if all(isinstance(time, Var) for time in times) and len(times) == len(
        new
    ):  # if any are left, they are permuted
        return not times
    return _is_increasing(times, new)


@functools.lru_cache(maxsize=1024)
def _is_increasing(times: tuple[Expr, ...], loops: tuple[Range, ...]) -> bool:
    """Whether a later iteration of some loops always has a later time."""
    names = [f"%{at}" for at in range(len(times))]
    bounds = [test for var, start, stop in loops for test in in_range(Var(var), start, stop)]
    timing = relation(
        all_hold((*bounds, *equal(names, times))), [loop.var for loop in loops], names
    )
    earlier = isl.Map.lex_lt(timing.get_space().domain())
    return bool(timing.lex_ge_map(timing).intersect(earlier).is_empty())


@functools.lru_cache(maxsize=4096)
def _carried(first: Access, second: Access, depth: int) -> Relation | None:
    """The pairs of executions that touch one element in an earlier and a later iteration of the
    loop at `depth`.
    """
    pairs = same_iteration(conflicts(first, second), depth).order_lt(IN, depth, OUT, depth)
    return None if pairs.is_empty() else pairs


def race(
    program: Program, loop: For, updates_commute: bool, private: set[str] | None = None
) -> str | None:
    """Two iterations of a loop that may not run at the same time, in words, or None.

    `private` collects the temporaries that are no race only because each iteration can have its
    own.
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
        advice = (
            " To run a reduction on threads, rfactor its loop first."
            if a.kind == b.kind == "update"
            else ""
        )
        words = Witness.of_pair(racing, first.model, second.model).dependence(a, b)
        return (
            f"{words}; the two would run at the same time in loop {loop.var}.{caveat(a, b)}{advice}"
        )
    return None


def staging_depth(
    program: Program, block: Block, path: Path, loads: Collection[str], stores: bool, own: bool
) -> tuple[int, str]:
    """How many of a block's loops must stay around copies that read `loads` early and, if `stores`,
    write its result late.

    With `own`, the block's dependences on itself count too. The text gives the dependence that
    forbids one loop fewer.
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
                    (site, write, other, access)
                    for access in other.accesses(write.buffer)
                    if not itself or access.kind == "read"
                ]
    reason = ""
    for kept in range(len(path)):
        if kept and is_piece(path[kept - 1]):
            continue  # between the pieces of a fused loop
        depth = len(visible_vars(path[:kept]))
        for first, a, second, b in found:
            pairs = conflicts(a, b).intersect(runs_before(first, second))
            if (
                first.shared_loops(second) > depth
                and not (pairs := same_iteration(pairs, depth)).is_empty()
            ):
                reason = f"{Witness.of_pair(pairs, first.model, second.model).dependence(a, b)}.{caveat(a, b)}"
                break
        else:
            return kept, reason
    return len(path), reason


def early_read(program: Program, block: str, buffers: Collection[str]) -> str | None:
    """A read by a block of an element of one of these buffers that is written again later, in
    words.
    """
    reader = site_of(program, block)
    for buffer in sorted(buffers):
        for writer in sites(program, buffer):
            write = writer.model.accesses[-1]
            for read in reader.accesses(buffer) if write.buffer == buffer else ():
                if (
                    read.kind == "read"
                    and not (
                        pairs := conflicts(read, write).intersect(runs_before(reader, writer))
                    ).is_empty()
                ):
                    words = Witness.of_pair(pairs, reader.model, writer.model).dependence(
                        read, write
                    )
                    return f"{words} first.{caveat(read, write)}"
    return None
