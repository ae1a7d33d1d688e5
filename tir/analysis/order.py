"""The order proof. Two executions conflict if they touch one element and one of them writes it.

No two that conflict may change their order, or run at the same time.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeAlias

from tir.analysis.dataflow import is_private
from tir.analysis.formula import IN, OUT, Relation, all_hold, equal, isl, relation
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
from tir.ir.arith import in_range
from tir.ir.expr import Expr, Var
from tir.ir.program import Program
from tir.ir.stmt import Block, For
from tir.ir.traversal import variables
from tir.ir.tree import Path

AccessPair: TypeAlias = tuple[Site, Access, Site, Access]


def access_pairs(among: Sequence[Site], updates_commute: bool) -> Iterator[AccessPair]:
    """The ordered pairs of accesses to one buffer whose order can matter."""
    changed = {site.model.block.target.buffer for site in among}
    for buffer in sorted(changed):
        uses = [(site, access) for site in among for access in site.accesses(buffer)]
        # Writes come first, so that of several faults, a flow of data is the one reported.
        uses.sort(key=lambda use: use[1].kind == "read")
        for (first, a), (second, b) in itertools.product(uses, uses):
            if a.kind == b.kind == "read":
                continue
            have_one_reducer = first.model.block.reducer == second.model.block.reducer
            if updates_commute and a.kind == b.kind == "update" and have_one_reducer:
                continue
            yield first, a, second, b


def _dependence(pairs: Relation, earlier: Access, later: Access) -> str:
    """One of some pairs of conflicting executions, in words."""
    return Witness.of_pair(pairs, earlier.model, later.model).dependence(earlier, later)


def changed_order(pairings: Sequence[Pairing], is_excused: Callable[[str], bool]) -> str | None:
    """Two conflicting executions whose new ones run in the other order, in words.

    `is_excused` is asked about a buffer only once such a pair is found for it.
    """
    parts: dict[Site, list[Pairing]] = {}  # the new blocks that each old one became
    for pairing in sorted(pairings, key=lambda one: one.old.position):
        parts.setdefault(pairing.old, []).append(pairing)
    is_kept = functools.cache(keeps_order)
    excused: set[str] = set()
    for first, a, second, b in access_pairs(list(parts), updates_commute=True):
        for one, other in itertools.product(parts[first], parts[second]):
            if a.buffer in excused or is_kept(one, other):
                continue
            # The pairs of old executions in which the second now comes first.
            flipped = runs_before(other.new, one.new).reverse()
            flipped = flipped.apply_domain(_to_old(one, parts[first]))
            flipped = flipped.apply_range(_to_old(other, parts[second]))
            broken = conflicts(a, b).intersect(runs_before(first, second)).intersect(flipped)
            if broken.is_empty():
                continue
            if not is_excused(a.buffer):
                return f"{_dependence(broken, a, b)}; it would now run first.{caveat(a, b)}"
            excused.add(a.buffer)
    return None


def _to_old(part: Pairing, parts: Sequence[Pairing]) -> Relation:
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
    """Whether all executions of two blocks plainly keep their order, whatever they touch."""
    if (one.old.position < other.old.position) != (one.new.position < other.new.position):
        return False
    if (one.old is other.old) != (one.new is other.new):
        return False

    # The order is that of the loops around both. `times` are the old ones, written in the new.
    old_vars = tuple(map(Var, one.old.model.vars[: one.old.shared_loops(other.old)]))
    loops = one.new.model.ranges[: one.new.shared_loops(other.new)]
    times = one.in_new_loops(old_vars)
    if times != other.in_new_loops(old_vars):
        return False
    if not variables(times) <= {loop.var for loop in loops}:
        return False

    # Outer and inner loops that are as they were need no proof.
    while times and loops and times[0] == Var(loops[0].var):
        times, loops = times[1:], loops[1:]
    while times and loops and times[-1] == Var(loops[-1].var):
        if loops[-1].var in variables(times[:-1]):
            break
        times, loops = times[:-1], loops[:-1]
    if len(times) == len(loops) and all(isinstance(time, Var) for time in times):
        return not times  # any that are left are permuted
    return _is_increasing(times, loops)


@functools.lru_cache(maxsize=1024)
def _is_increasing(times: tuple[Expr, ...], loops: tuple[Range, ...]) -> bool:
    """Whether a later iteration of some loops always has a later time."""
    time_vars = [f"%{at}" for at in range(len(times))]
    bounds = [test for var, start, stop in loops for test in in_range(Var(var), start, stop)]
    formula = all_hold((*bounds, *equal(time_vars, times)))
    timing = relation(formula, [loop.var for loop in loops], time_vars)
    earlier = isl.Map.lex_lt(timing.get_space().domain())
    return bool(timing.lex_ge_map(timing).intersect(earlier).is_empty())


@functools.lru_cache(maxsize=4096)
def _carried(first: Access, second: Access, depth: int) -> Relation | None:
    """The conflicts between an earlier and a later iteration of the loop at `depth`, if any."""
    pairs = same_iteration(conflicts(first, second), depth).order_lt(IN, depth, OUT, depth)
    return None if pairs.is_empty() else pairs


def iterations_meet(program: Program, loop: For, buffer: str) -> bool:
    """Whether an iteration of a loop may store to an element that another one touches."""
    inside = [site for site in sites(program, loop.id) if site.depth_of(loop.id) is not None]
    return any(
        a.buffer == buffer and _carried(a, b, first.depth_of(loop.id)) is not None
        for first, a, _, b in access_pairs(inside, updates_commute=False)
    )


def race(
    program: Program, loop: For, updates_commute: bool, private: set[str] | None = None
) -> str | None:
    """Two iterations of a loop that may not run at the same time, in words, or None.

    `private` collects the temporaries that are no race only because each iteration can have its
    own.
    """
    inside = [site for site in sites(program, loop.id) if site.depth_of(loop.id) is not None]
    private = set() if private is None else private
    for first, a, _, b in access_pairs(inside, updates_commute):
        depth = first.depth_of(loop.id)
        assert depth is not None
        if a.buffer in private or (racing := _carried(a, b, depth)) is None:
            continue
        if is_private(program, a.buffer, loop.id):
            private.add(a.buffer)
            continue
        when = f"the two would run at the same time in loop {loop.var}"
        fault = f"{_dependence(racing, a, b)}; {when}.{caveat(a, b)}"
        if a.kind == b.kind == "update":
            fault += " To run a reduction on threads, rfactor its loop first."
        return fault
    return None


def staging_depth(
    program: Program, block: Block, path: Path, loads: Collection[str], stores: bool, own: bool
) -> tuple[int, str]:
    """How many of a block's loops must stay around copies that stand in for its accesses.

    The copies read the buffers in `loads` early and, if `stores`, write the block's result late.
    With `own`, the block's dependences on itself count too. The text gives the dependence that
    forbids one loop fewer.
    """
    hazards = list(_staging_hazards(program, block, loads, stores, own))
    reason = ""
    for kept in range(len(path)):
        if kept and is_piece(path[kept - 1]):
            continue  # no copy can stand between the pieces of a fused loop
        found = _dependence_within(hazards, len(visible_vars(path[:kept])))
        if found is None:
            return kept, reason
        reason = found
    return len(path), reason


def _staging_hazards(
    program: Program, block: Block, loads: Collection[str], stores: bool, own: bool
) -> Iterator[AccessPair]:
    """The pairs of accesses whose order an early read or a late write would change."""
    in_nest = sites(program, block.name)
    mine = [site for site in in_nest if site.belongs_to(block.name)]
    for site, other in itertools.product(mine, in_nest):
        is_itself = other in mine
        if (is_itself and not own) or not site.shared_loops(other):
            continue
        my_store, their_store = site.model.accesses[-1], other.model.accesses[-1]
        if their_store.buffer in loads:
            for access in site.accesses(their_store.buffer):
                if access.kind == "read" or not is_itself:
                    yield other, their_store, site, access
        if stores:
            for access in other.accesses(my_store.buffer):
                if access.kind == "read" or not is_itself:
                    yield site, my_store, other, access


def _dependence_within(hazards: Sequence[AccessPair], depth: int) -> str | None:
    """One that lies inside a single iteration of the outermost `depth` loops, in words."""
    for first, a, second, b in hazards:
        if first.shared_loops(second) > depth:
            pairs = same_iteration(conflicts(a, b).intersect(runs_before(first, second)), depth)
            if not pairs.is_empty():
                return f"{_dependence(pairs, a, b)}.{caveat(a, b)}"
    return None


def early_read(program: Program, block: str, buffers: Collection[str]) -> str | None:
    """A block's read of an element of these buffers that is written again later, in words."""
    reader = site_of(program, block)
    for buffer in sorted(buffers):
        reads = [access for access in reader.accesses(buffer) if access.kind == "read"]
        for writer, read in itertools.product(sites(program, buffer), reads):
            write = writer.model.accesses[-1]
            if write.buffer != buffer:
                continue
            pairs = conflicts(read, write).intersect(runs_before(reader, writer))
            if not pairs.is_empty():
                return f"{_dependence(pairs, read, write)} first.{caveat(read, write)}"
    return None
