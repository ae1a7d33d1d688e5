"""Where each read gets its value: from the last plain write of its element, and from all the
updates since.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tir.analysis.facts import context
from tir.analysis.formula import IN, OUT, Relation, all_hold, equal, isl, relation
from tir.analysis.sites import (
    Access,
    Model,
    Site,
    box,
    conflicts,
    element_vars,
    runs_before,
    same_iteration,
    sites,
)
from tir.ir.arith import is_affine
from tir.ir.expr import Expr, Var
from tir.ir.program import Program

# The caller counts as two statements with an instance per element: one writes it first, one reads
# it last.
ENTRY, EXIT = "(entry)", "(exit)"
Users = tuple[tuple[Model, tuple[int, ...]], ...]  # each with its position
Found = tuple[str, str, Relation]  # a reader, a writer, and the pairs


@dataclass(frozen=True, eq=False)
class Flow:
    """`pairs` maps executions of `reader` to the executions of `writer` whose values they see.

    None is the caller.
    """

    buffer: str
    reader: Site | None
    writer: Site | None
    pairs: Relation
    spans: dict[int, bool]  # what `stays_within` has found, for as long as the pairs are cached

    def stays_within(self, depth: int) -> bool:
        """Whether each value is read in the iteration of the outermost `depth` loops that
        wrote it.
        """
        if depth not in self.spans:
            self.spans[depth] = bool(
                self.pairs.is_subset(
                    same_iteration(isl.Map.universe(self.pairs.get_space()), depth)
                )
            )
        return self.spans[depth]


def flows(
    program: Program, buffer: str, is_observed: bool = False, updates_commute: bool = False
) -> list[Flow]:
    """The caller reads each argument at the end, and a temporary too if it `is_observed`.

    Where updates have different reducers, each counts as a read and a plain write. With
    `updates_commute` they count as updates all the same, which tells what can influence a read but
    not in which order.
    """
    users = {site.name: site for site in sites(program, buffer) if buffer in site.model.shapes}
    placed = tuple(
        (site.model, position)
        for site, position in zip(
            users.values(), _ranks([s.position for s in users.values()]), strict=True
        )
    )
    reducers = {
        site.model.block.reducer
        for site in users.values()
        if site.model.block.target.buffer == buffer
    } - {None}
    is_argument, is_mixed = (
        is_observed or not program.is_temporary(buffer),
        len(reducers) > 1 and not updates_commute,
    )
    found = _flows(
        buffer, program.buffers[buffer].shape, context(program), is_argument, is_mixed, placed
    )
    return [
        Flow(buffer, users.get(reader), users.get(writer), pairs, spans)
        for reader, writer, pairs, spans in found
    ]


def _ranks(positions: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Positions among these statements alone, so that the cache outlives changes to others."""
    siblings: dict[tuple[int, ...], dict[int, int]] = {}  # by parent: the rank of each place
    for position in sorted(positions):
        for depth, place in enumerate(position):
            ranks = siblings.setdefault(position[:depth], {})
            ranks.setdefault(place, len(ranks))
    return [
        tuple(siblings[position[:depth]][place] for depth, place in enumerate(position))
        for position in positions
    ]


@functools.lru_cache(maxsize=512)
def _flows(
    buffer: str,
    shape: tuple[Expr, ...],
    known: tuple[Expr, ...],
    is_argument: bool,
    is_mixed: bool,
    users: Users,
) -> list[tuple[str, str, Relation, dict[int, bool]]]:
    # Where data decides which iterations of a loop run, each runs whole. That settles the flows
    # that stay inside one.
    if not is_argument and (depth := _depth_on_data(users)):
        whole_iterations = tuple(
            (model.taking_as_given(depth), position) for model, position in users
        )
        inner = _all_flows(buffer, shape, known, False, is_mixed, whole_iterations)
        if all(
            writer != ENTRY and pairs.is_subset(same_iteration(pairs, depth))
            for _, writer, pairs, _ in inner
        ):
            return inner
    return _all_flows(buffer, shape, known, is_argument, is_mixed, users)


def _depth_on_data(users: Users) -> int:
    """The depth inside the innermost loop that is around all these blocks, and whose bounds are not
    affine.
    """
    placed = [Site(model, (), position) for model, position in users]
    shared = users[0][0].ranges[: min(map(placed[0].shared_loops, placed))] if users else ()
    return max(
        (depth for depth, (_, *bounds) in enumerate(shared, 1) if not all(map(is_affine, bounds))),
        default=0,
    )


def _all_flows(
    buffer: str,
    shape: tuple[Expr, ...],
    known: tuple[Expr, ...],
    is_argument: bool,
    is_mixed: bool,
    users: Users,
) -> list[tuple[str, str, Relation, dict[int, bool]]]:
    names, own = element_vars(len(shape)), [f"#{at}" for at in range(len(shape))]
    whole = relation(
        all_hold([*known, *box(names, shape), *equal(own, map(Var, names))]), own, names
    )
    uses = [
        (site, access)
        for model, position in users
        for site in [Site(model, (), position)]
        for access in site.accesses(buffer)
    ]
    found = None if is_mixed else _written_once(uses, whole, is_argument)
    joined: dict[tuple[str, str], Relation] = {}
    for reader, writer, pairs in (
        _any_writes(uses, whole, is_argument, is_mixed) if found is None else found
    ):
        if not pairs.is_empty():
            joined[reader, writer] = (
                joined[reader, writer].union(pairs) if (reader, writer) in joined else pairs
            )
    return [(*key, joined[key].coalesce(), {}) for key in sorted(joined)]


def _written_once(
    uses: list[tuple[Site, Access]], whole: Relation, is_argument: bool
) -> list[Found] | None:
    """The usual case, ten times faster: an element gets one plain write at most, then its updates,
    then its reads.
    """
    writes, updates, reads = (
        [use for use in uses if use[1].kind == kind] for kind in ("write", "update", "read")
    )
    if len(writes) > 1:
        return None
    if any(not access.exact or not access.elements.is_injective() for _, access in writes):
        return None
    found: list[Found] = []
    for writer, write in (*writes, *updates):
        for reader, read in reads + updates * (write.kind == "write"):
            if not (pairs := conflicts(read, write)).is_subset(
                runs_before(writer, reader).reverse()
            ):
                return None
            found += [(reader.name, writer.name, pairs)] * (read.kind == "read")
        found += [(EXIT, writer.name, whole.apply_range(write.elements.reverse()))] * is_argument
    for name, elements in [(site.name, access.elements) for site, access in reads] + [
        (EXIT, whole)
    ] * is_argument:
        found.append(
            (
                name,
                ENTRY,
                elements.subtract_range(writes[0][1].elements.range()) if writes else elements,
            )
        )
    return found


def _any_writes(
    uses: list[tuple[Site, Access]], whole: Relation, is_argument: bool, is_mixed: bool
) -> list[Found]:
    reads, writes, updates = (
        [whole.set_tuple_name(IN, EXIT)] * is_argument,
        [whole.set_tuple_name(IN, ENTRY)],
        [],
    )
    for site, access in uses:
        # Left to find the equalities itself, isl's search for the last write can miss one, or fail.
        elements = access.elements.detect_equalities().set_tuple_name(IN, site.name)
        if access.kind == "update" and not is_mixed:
            updates.append(elements)
        # a write that may not happen is a read of the old value and a write of that or of the new
        # one
        else:
            reads += [elements] if access.kind != "write" or not access.exact else []
            writes += [elements] if access.kind != "read" else []
    length = 2 * max((len(site.position) for site, _ in uses), default=1)
    times = [
        _time(ENTRY, whole.dim(IN), [-1], length),
        _time(EXIT, whole.dim(IN), [len(uses) + 2**30], length),
    ]
    for site in dict.fromkeys(site for site, _ in uses):
        steps = [step for at, place in enumerate(site.position) for step in (place, f"x{at}")][:-1]
        times.append(_time(site.name, len(site.model.vars), steps, length))
    must, may, schedule = _union(writes), _union(updates), _union(times)
    found: list[Relation] = []
    # One read at a time: given the union of a block's reads, with remainders in them, isl can lose
    # the source of one.
    for read in reads:
        info = (
            isl.UnionAccessInfo.from_sink(_union([read])).set_must_source(must).set_may_source(may)
        )
        info.set_schedule_map(schedule).compute_flow().get_may_dependence().foreach_map(
            found.append
        )
    return [
        (one.get_tuple_name(OUT), one.get_tuple_name(IN), _bare(one).reverse()) for one in found
    ]


def _time(name: str, rank: int, steps: Sequence[object], length: int) -> Relation:
    own, padded = (
        ", ".join(f"x{at}" for at in range(rank)),
        ", ".join(map(str, (*steps, *[0] * length)[:length])),
    )
    return isl.Map(f"{{ [{own}] -> [{padded}] }}").set_tuple_name(IN, name)


def _union(parts: Iterable[Relation]) -> Any:
    return functools.reduce(
        lambda union, part: union.union(isl.UnionMap.from_map(part)), parts, isl.UnionMap("{}")
    )


def _bare(pairs: Relation) -> Relation:
    return pairs.reset_tuple_id(IN).reset_tuple_id(OUT)
